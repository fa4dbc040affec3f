"""A sampling run as a table of coefficients, and the one pure function that carries a row out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.schedules.predictions import Prediction


class Level(NamedTuple):
    """A noise level, at which the sample is a·x₀ + b·ε. At the clean end it is x₀ itself."""

    log_snr: float
    a: float
    b: float


class Step(NamedTuple):
    """What to do with one model call.

    The call adds `remember[0]`·x̂₀ + `remember[1]`·ε̂ to the front of the history. Then
    next sample = `sample`·sample + Σ `history[j]`·(history entry j) + `denoised`·x̂₀ + `noise`·(fresh noise).
    """

    remember: tuple[float, float]
    sample: float
    history: Sequence[float]
    noise: float = 0.0
    denoised: float = 0.0


DENOISED, NOISE = (1.0, 0.0), (0.0, 1.0)
NOISE_COLUMN = 4


@dataclass(frozen=True)
class Solver(ABC):
    """Turns noise levels into `Step`s. A subclass is a frozen dataclass that defines `steps`."""

    calls_per_step = 1

    def calls(self, log_snr: Tensor) -> Tensor:
        """The level of each model call, then the final level, given a grid that also ends with the final level."""
        return log_snr

    @abstractmethod
    def steps(self, levels: Sequence[Level], prediction: Prediction) -> list[Step]:
        """One step for each of `levels` but the last, starting with no history."""


def levels_of(log_snr: Tensor, prediction: Prediction) -> list[Level]:
    a, b = prediction.input_scales(log_snr)
    return [Level(*row) for row in zip(log_snr.tolist(), a.masked_fill(log_snr == math.inf, 1).tolist(), b.tolist())]


def coefficient_table(steps: Sequence[Step], log_snr: Tensor, prediction: Prediction) -> Tensor:
    """Rewrite steps in terms of the raw model output, in float64, so that x̂₀ is never formed from huge terms.

    A row holds the factors on (output, sample) that make the history entry, then those on (sample, output, noise,
    history…) that make the next sample. Entries are scaled so that the first is 1, which saves a pass over memory.
    """
    depth = max(len(step.history) for step in steps)
    rows = [[*s.remember, s.sample, s.denoised, s.noise, *s.history, *[0.0] * (depth - len(s.history))] for s in steps]
    table = torch.tensor(rows, dtype=torch.float64)
    scales = prediction.scales(log_snr[: len(steps)])
    x0 = torch.stack(scales.x0())
    on_sample, on_output = table[:, 0] * x0 + table[:, 1] * torch.stack(scales.noise())
    size = torch.where(on_output.abs() > 1e-12, on_output, 1.0)
    table[:, 0], table[:, 1] = on_output / size, on_sample / size
    table[:, 2] += table[:, 3] * x0[0]
    table[:, 3] *= x0[1]
    for age in range(min(depth, len(steps))):
        table[age:, NOISE_COLUMN + 1 + age] *= size[: len(steps) - age]
    return table


def _add_scaled(total: Tensor, term: Tensor, factor: float | Tensor) -> None:
    if isinstance(factor, Tensor):
        total.addcmul_(term, factor)
    elif factor:
        total.add_(term, alpha=factor)


def advance(
    row: Sequence[float] | Tensor, history: tuple[Tensor, ...], sample: Tensor, output: Tensor, noise: Tensor | None
) -> tuple[tuple[Tensor, ...], Tensor]:
    """(history, sample, model output) → (history, next sample). No argument is modified or kept.

    `row` is floats in eager mode, where that is fastest, and a tensor under `torch.compile`, where floats would be
    baked into the graph.
    """
    on_output, on_sample, keep, direct, deviation, *weights = row
    if isinstance(on_output, Tensor) or on_output != 1:
        entry = on_output * output + on_sample * sample
    else:
        entry = torch.add(output, sample, alpha=float(on_sample))
    # Padding keeps the state's structure the same at every step; the padded entries have weight 0.
    entries = (entry, *history) if history else (entry,) * len(weights)
    result = sample * keep
    _add_scaled(result, output, direct)
    for term, weight in zip(entries, weights):
        _add_scaled(result, term, weight)
    if noise is not None:
        _add_scaled(result, noise, deviation)
    return entries[:-1], result
