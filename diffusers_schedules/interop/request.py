"""What `set_timesteps` was asked for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from diffusers_schedules.checks import check_count
from diffusers_schedules.interop.callers import Caller
from diffusers_schedules.schedules.base import as_float64

MAX_INFERENCE_STEPS = 100_000
Numbers = Sequence[float] | Tensor


@dataclass(frozen=True)
class Request:
    """`entry` is the step at which an img2img run starts. `eta` comes later, with the first call of `step`.

    One with no steps is for every training timestep. `consistency` holds the keywords that only LCM and TCD take.
    """

    num_inference_steps: int | None
    device: torch.device
    timesteps: tuple[float, ...] | None = None
    sigmas: tuple[float, ...] | None = None
    mu: float | None = None
    caller: Caller = Caller()  # noqa: RUF009
    consistency: tuple[tuple[str, float], ...] = ()
    entry: int = 0
    eta: float | None = None

    def __post_init__(self) -> None:
        given = {len(values) for values in (self.timesteps, self.sigmas) if values is not None}
        if self.num_inference_steps is not None:
            check_count("num_inference_steps", self.num_inference_steps, most=MAX_INFERENCE_STEPS)
        # `sigmas` may or may not end with the final level.
        if len(given) > 1 or (given and self.num_inference_steps not in (None, min(given), min(given) - 1)):
            raise ValueError("`num_inference_steps`, `timesteps` and `sigmas` disagree on the count; pass only one.")

    @property
    def count(self) -> int:
        if self.sigmas is not None:
            return max(len(self.sigmas) - (self.sigmas[-1] == 0), 1)
        return len(self.timesteps or ()) or self.num_inference_steps or 0

    @cached_property
    def dictates_steps(self) -> bool:
        """Flux and its kin pass the even ramp from 1 to 1/n on every call, which only states the count."""
        if self.timesteps is not None or self.sigmas is None:
            return self.timesteps is not None
        count = len(self.sigmas)
        return not all(math.isclose(sigma, 1 - i / count, abs_tol=1e-6) for i, sigma in enumerate(self.sigmas))

    @property
    def first_step(self) -> int:
        """Pipelines round `strength` to a step in two ways; this is the later one."""
        return self.entry or min(self.count - int(self.count * self.caller.strength), self.count - 1)


def numbers(name: str, values: Numbers | None) -> tuple[float, ...] | None:
    if values is None:
        return None
    tensor = as_float64(values)
    if tensor.ndim != 1 or not 0 < len(tensor) <= MAX_INFERENCE_STEPS or not tensor.isfinite().all():
        raise ValueError(f"`{name}` must be a list of 1 to {MAX_INFERENCE_STEPS:,} finite numbers.")
    return tuple(tensor.tolist())
