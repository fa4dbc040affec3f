"""An EMA whose length is chosen after training (Karras 2024).

Two averages are kept, which weigh step s by s^γ. Any other such average is nearly a linear mix of their snapshots.
A length is the weights' standard deviation over the run, as a share of it.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from diffusers_schedules.checks import check_number
from diffusers_schedules.training.checkpoints import STATE_FILE, step_of

LENGTHS = (0.05, 0.10)
SNAPSHOTS = "ema-snapshots"
# The length of a plain mean.
LONGEST = 12**-0.5
# The largest relative error in the weights of the steps that still counts as the wanted length.
TOLERANCE = 0.15


def exponent_of(length: float) -> float:
    """The γ for which length² = (γ + 1) / ((γ + 2)² (γ + 3))."""
    return float(np.roots([1, 7, 16 - length**-2, 12 - length**-2]).real.max())


class PowerAverages:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = [weight.detach() for weight in weights.values()]
        self.exponents = [exponent_of(length) for length in LENGTHS]
        self.averages = [{name: weight.detach().clone() for name, weight in weights.items()} for _ in LENGTHS]

    def update(self, step: int) -> None:
        """`step` counts from 1."""
        for average, exponent in zip(self.averages, self.exponents):
            torch._foreach_lerp_(list(average.values()), self.weights, 1 - (1 - 1 / step) ** (exponent + 1))

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{length}/{name}": value for length, each in zip(LENGTHS, self.averages) for name, value in each.items()
        }


def write_snapshot(folder: Path, step: int, tensors: Mapping[str, Tensor]) -> None:
    (folder / SNAPSHOTS).mkdir()
    plain = {name: value.cpu().contiguous() for name, value in tensors.items()}
    save_file(plain, folder / SNAPSHOTS / f"step-{step}.safetensors")


def snapshots_in(folder: Path) -> dict[int, Path]:
    found = {path.stem.removeprefix("step-"): path for path in folder.glob(f"{SNAPSHOTS}/step-*.safetensors")}
    return {int(step): path for step, path in found.items() if step.isdecimal()}


def _overlaps(profiles: np.ndarray) -> np.ndarray:
    """∫ p·q for each pair of rows (last step, γ), where p(s) = (γ + 1)·s^γ / last^(γ + 1)."""
    last, exponent = profiles.T[:, :, None]
    both = np.minimum(last, last.T)
    scale = (exponent + 1) * (both / last) ** (exponent + 1)
    return scale * scale.T / ((exponent + exponent.T + 1) * both)


def mixture(steps: list[int], length: float) -> np.ndarray:
    """The share of each snapshot's averages, (steps, LENGTHS), in the average of this length up to the last step."""
    kept = [(step, exponent_of(each)) for step in steps for each in LENGTHS]
    overlaps = _overlaps(np.array([*kept, (max(steps), exponent_of(length))]))
    # Leaving out faint directions keeps the shares small, so that they do not amplify rounding.
    shares = np.linalg.lstsq(overlaps[:-1, :-1], overlaps[:-1, -1], rcond=1e-7)[0]
    if 1 - shares @ overlaps[:-1, -1] / overlaps[-1, -1] > TOLERANCE**2:
        raise ValueError(
            f"The run's {len(steps)} snapshots cannot give an EMA of length {length}; choose one nearer to 0.05 … 0.1. "
            "More frequent checkpoints widen the choice."
        )
    return (shares / shares.sum()).reshape(len(steps), -1)


@torch.no_grad()
def load_ema(model: nn.Module, folder: str | Path, length: float) -> None:
    """Give `model` the average of its weights over a run with `post_hoc_ema`, or up to one of its checkpoints.

    `length` is the average's width as a share of the run, below 0.288; 0.05 to 0.15 is usual.
    """
    check_number("length", length, 1e-3, LONGEST)
    folder = Path(folder).expanduser()
    is_checkpoint = (folder / STATE_FILE).exists()
    files = snapshots_in(folder.resolve().parent if is_checkpoint else folder)
    steps = sorted(step for step in files if not is_checkpoint or step <= step_of(folder.resolve()))
    if not steps:
        raise ValueError(f"{folder} has no {SNAPSHOTS}; train with `--post_hoc_ema`.")
    weights, totals = dict(model.named_parameters()), dict[str, Tensor]()
    for step, shares in zip(steps, mixture(steps, length)):
        with safe_open(files[step], "pt") as file:
            for key in file.keys():  # noqa: SIM118
                kept, name = key.split("/", 1)
                totals[name] = file.get_tensor(key) * shares[LENGTHS.index(float(kept))] + totals.get(name, 0)
    for name, total in totals.items():
        if name not in weights or weights[name].shape != total.shape:
            raise ValueError(f"The model has no weight {name} of shape {tuple(total.shape)}; pass the run's network.")
    for name, total in totals.items():
        weights[name].copy_(total)
