"""Pictures of schedules, and of the losses of runs."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image

from diffusers_schedules import plugins
from diffusers_schedules.evaluation.files import MARK, check_output
from diffusers_schedules.evaluation.loading import load_scheduler
from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.losses.callbacks import LossCallback
from diffusers_schedules.schedules.processes import unit_alpha_sigma
from diffusers_schedules.training.files import write_whole
from diffusers_schedules.training.history import QUANTILES, Curve, Entry, read_curves, read_history
from diffusers_schedules.training.images import Record, cropped, decode
from diffusers_schedules.training.run_folder import RunFolder

TIMES = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0)
MAX_SIDE = 2048
LOSS_POINTS = 100
# Of a run's length. A learned schedule moves most at the start.
CURVE_SHARES = (0, 1 / 32, 1 / 8, 1 / 4, 1 / 2, 1)
TIME_AXIS = "t (0 clean, 1 noisy)"


def _literal(label: str) -> str:
    """matplotlib reads text between dollar signs as a formula."""
    return label.replace("$", r"\$")


def _curves(
    figure: Any, schedulers: dict[str, LogSNRScheduler], callback: LossCallback, steps: int, order: list[str]
) -> None:
    """`order` gives each label its colour."""
    log_snr, alpha_bar, beta, density, weight, grid = figure.subplots(2, 3).flat
    for axes in figure.axes:
        axes.set_prop_cycle(color=[to_hex(f"C{order.index(label)}") for label in schedulers])
    t, lines = torch.linspace(0, 1, 1001, dtype=torch.float64), []
    for row, scheduler in enumerate(schedulers.values()):
        schedule, levels = scheduler.schedule, scheduler.schedule.log_snr(t)
        lines += log_snr.plot(t, levels)
        alpha_bar.plot(t, schedule.alpha_bar(t))
        betas = schedule.betas(len(scheduler))
        beta.semilogy(torch.linspace(0, 1, len(betas))[1:], betas[1:])
        density.plot(levels[1:-1], schedule.density(levels[1:-1]))
        weight.semilogy(t[:-1], callback.factor(levels[:-1], scheduler.prediction))
        sampler = copy.copy(scheduler)
        sampler.set_timesteps(steps, mu=1.0 if sampler.config.get("use_dynamic_shifting") else None)
        visited = sampler.log_snr(sampler.timesteps).clamp(min=-20)
        grid.plot(visited, [-row] * len(visited), "o")
    log_snr.set(title="log-SNR", xlabel=TIME_AXIS)
    alpha_bar.set(title="ᾱ, the signal's share of the variance", xlabel=TIME_AXIS)
    beta.set(title="β of each training step", xlabel=TIME_AXIS)
    density.set(title="Where training draws noise levels", xlabel="log-SNR")
    weight.set(title=f"Loss weight: {type(callback).__name__}", xlabel=TIME_AXIS, ylim=(1e-4, None))
    grid.set(title=f"Where {steps} sampling steps fall", xlabel="log-SNR", yticks=[], ylim=(-len(schedulers), 1))
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.legend(lines, map(_literal, schedulers), loc="outside upper center", ncols=min(4, len(lines)), frameon=False)


def _losses(figure: Any, histories: dict[str, list[Entry]]) -> None:
    training, validation = figure.subplots(1, 2)
    for number, (label, history) in enumerate(histories.items()):
        style = {"color": f"C{number}", "label": _literal(label)}
        if losses := [(entry.step, entry.loss) for entry in history if entry.loss is not None]:
            means = [part.mean(0) for part in np.array_split(np.array(losses), min(len(losses), LOSS_POINTS))]
            training.semilogy(*np.transpose(means), **style)
        if losses := [(entry.step, entry.validation_loss) for entry in history if entry.validation_loss is not None]:
            validation.semilogy(*np.transpose(losses), "o-", **style)
    training.set(title="Training loss, with each run's own weight", xlabel="step")
    validation.set(title="Validation loss, the same measure for every recipe", xlabel="step")
    for axes in (training, validation):
        axes.grid(alpha=0.3, which="both")
        if axes.lines:
            axes.legend(frameon=False)


def _learning(figure: Any, label: str, curves: list[Curve]) -> None:
    log_snr, density = figure.subplots(1, 2)
    steps = np.array([curve.step for curve in curves])
    shown = sorted({int(np.abs(steps - share * steps[-1]).argmin()) for share in CURVE_SHARES})
    for index, colour in zip(shown, colormaps["viridis"](np.linspace(0.9, 0, len(shown)))):
        levels = np.array(curves[index].log_snr)
        log_snr.plot(QUANTILES, levels, color=colour, label=f"step {steps[index]:,}")
        density.plot((levels[1:] + levels[:-1]) / 2, -np.diff(QUANTILES) / np.diff(levels), color=colour)
    figure.suptitle(f"The learned schedule of {_literal(label)} over training")
    log_snr.set(title="log-SNR", xlabel=TIME_AXIS)
    density.set(title="Where training draws noise levels", xlabel="log-SNR", ylim=(0, None))
    log_snr.legend(frameon=False)
    for axes in (log_snr, density):
        axes.grid(alpha=0.3)


def _noised(figure: Any, schedulers: dict[str, LogSNRScheduler], image: Image.Image | str | Path) -> None:
    picture = decode(Record(str(image), image.copy() if isinstance(image, Image.Image) else str(image)))
    side = min(*picture.size, MAX_SIDE)
    pixels = torch.tensor(cropped(picture, (side, side), 3)).permute(1, 2, 0)
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))
    rows = figure.subplots(len(schedulers), len(TIMES), squeeze=False)
    for row, (label, scheduler) in zip(rows, schedulers.items()):
        for axes, t in zip(row, TIMES):
            level = scheduler.schedule.log_snr(t)
            alpha, sigma = unit_alpha_sigma(level)
            axes.imshow(((alpha * pixels + sigma * noise) / 2 + 0.5).clamp(0, 1))
            axes.set(xticks=[], yticks=[])
            axes.set_title(f"t = {t:g}, log-SNR {level:.1f}", fontsize=8)
        row[0].set_ylabel(_literal(label).replace(":", "\n"), fontsize=8)


def _save(figure: Figure, path: Path) -> None:
    kind = path.suffix.lower()
    marks: dict[str, Any] = {"metadata": {"Creator": MARK}} if kind in (".png", ".svg", ".pdf", ".ps", ".eps") else {}
    marks |= {"pil_kwargs": {"comment": MARK}} if kind in (".jpg", ".jpeg") else {}
    write_whole(path.parent, lambda folder: figure.savefig(folder / path.name, dpi=100, **marks))


@torch.no_grad()
def plot(
    *schedules: Any,
    image: Image.Image | str | Path | None = None,
    callback: LossCallback | plugins.Spec = "min-snr",
    num_inference_steps: int = 10,
    labels: list[str] | None = None,
    output: str | Path | None = None,
    overwrite: bool = False,
) -> Figure:
    """Compare schedules or training runs, and return the matplotlib figure.

    Args:
        *schedules: Schedulers, schedules, configs, plugin names such as "shifted-cosine:resolution=256", folders or
            Hub ids. A run's folder also shows its losses, and how a learned schedule moved during training.
        image: Also show this image noised along each schedule, at its own resolution.
        callback: The loss weight to draw, on each scheduler's prediction type.
        output: Also save the figure here.
        overwrite: Replace `output` even if it is not a picture that this package drew.
    """
    if not schedules or (labels and len(labels) != len(schedules)):
        raise ValueError("Pass at least one schedule, and if you pass `labels`, one for each.")
    if output is not None:
        output = Path(output if Path(output).suffix or Path(output).is_dir() else f"{output}.png")
        check_output(output, [*schedules, image, getattr(image, "filename", None)], overwrite)
    schedulers: dict[str, LogSNRScheduler] = {}
    histories: dict[str, list[Entry]] = {}
    learned: dict[str, list[Curve]] = {}
    for index, what in enumerate(schedules):
        kind = what.get("_class_name", "config") if isinstance(what, Mapping) else type(what).__name__
        label = labels[index] if labels else str(what) if isinstance(what, str | Path) else kind
        label = f"{label} ({index + 1})" if label in histories else label
        histories[label] = read_history(Path(what)) if isinstance(what, str | Path) else []
        if isinstance(what, str | Path) and (curves := read_curves(Path(what))):
            learned[label] = curves
        # A run has losses before it has saved a scheduler.
        if (
            not (histories[label] or label in learned)
            or (RunFolder(Path(what)).newest_weights() / "scheduler").is_dir()
        ):
            schedulers[label] = load_scheduler(what)
    panels: list[tuple[int, Callable[[Any], None]]] = []
    if any(histories.values()):
        panels.append((4, lambda part: _losses(part, histories)))
    panels += [(4, partial(_learning, label=label, curves=curves)) for label, curves in learned.items()]
    if schedulers:
        weight = callback if isinstance(callback, LossCallback) else plugins.build("callback", callback)
        panels.append((7, lambda part: _curves(part, schedulers, weight, num_inference_steps, list(histories))))
    if schedulers and image is not None:
        panels.append((2 * len(schedulers), lambda part: _noised(part, schedulers, image)))
    heights = [height for height, _ in panels]
    figure = Figure(figsize=(13, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False).flat
    for part, (_, draw) in zip(parts, panels):
        draw(part)
    if output is not None:
        _save(figure, Path(output))
    return figure
