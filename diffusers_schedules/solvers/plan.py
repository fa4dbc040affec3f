"""A sampling run, worked out in advance as a table of coefficients."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from diffusers_schedules.schedules.base import to_device
from diffusers_schedules.schedules.predictions import Prediction
from diffusers_schedules.solvers.clipping import Clip
from diffusers_schedules.solvers.limiter import Column, Limited, Limits


class Level(NamedTuple):
    """A noise level, at which the sample is a·x₀ + b·ε. At the clean end it is x₀ itself."""

    log_snr: float
    a: float
    b: float


class Step(NamedTuple):
    """What to do with one model call.

    The call adds `remember[0]`·x̂₀ + `remember[1]`·ε̂ to the front of the history. Then
    next sample = `sample`·sample + Σ `history[j]`·(history entry j) + `denoised`·x̂₀ + `noise`·(fresh noise).
    `limited` adds weights on the history that depend on the sample; only the first steps of a run may have it.
    """

    remember: tuple[float, float]
    sample: float
    history: Sequence[float]
    noise: float = 0.0
    denoised: float = 0.0
    limited: Limited | None = None


DENOISED, NOISE = (1.0, 0.0), (0.0, 1.0)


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


Factor = float | Tensor


class Row(NamedTuple):
    """A `Step` in terms of the raw model output, so that x̂₀ is never formed from huge terms.

    x̂₀ = `x0_sample`·sample + `x0_output`·output. With clipping, the clipped x̂₀ stands for the output from here on.
    history entry = `entry_sample`·sample + `entry_output`·output.
    next sample = `sample`·sample + `output`·output + Σ `history[j]`·(entry j) + `noise`·(fresh noise).
    `widest_noise` is the forward kernel's deviation, the upper end of DDPM's range of variances.
    """

    x0_sample: Factor
    x0_output: Factor
    entry_sample: Factor
    entry_output: Factor
    sample: Factor
    output: Factor
    noise: Factor
    widest_noise: Factor
    history: Sequence[Factor]


class Correction(Protocol):
    """What a tuned sampler adds to the steps of its table."""

    def __call__(
        self, plan: "Plan", index: int, memory: tuple[Tensor, ...], denoised: Tensor, sample: Tensor, stepped: Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        """The new memory, and what takes the place of the table's result `stepped`."""


@dataclass(frozen=True, eq=False)
class Plan:
    """`solver` over `log_snr`, the level of each call and then the final one, from call `first` on.

    `timesteps` is what the network is told at each call. `variance_type` is DDPM's.
    """

    solver: Solver
    prediction: Prediction
    log_snr: Tensor
    timesteps: Tensor
    device: torch.device
    clip: Clip | None = None
    variance_type: str = "fixed_small"
    correction: Correction | None = None
    first: int = 0

    levels: Sequence[Level] = field(init=False, repr=False)
    rows: Sequence[Row] = field(init=False, repr=False)
    table: Tensor = field(init=False, repr=False)
    limits: Limits | None = field(init=False, repr=False)
    stochastic: bool = field(init=False)

    def __post_init__(self) -> None:
        a, b = self.prediction.input_scales(self.log_snr)
        signal = a.masked_fill(self.log_snr == math.inf, 1)
        vars(self)["levels"] = list(map(Level, self.log_snr.tolist(), signal.tolist(), b.tolist()))
        # As with Python's floats, an overflow gives infinity without a warning.
        with np.errstate(all="ignore"):
            named, history, limited = _columns(self)
            table = np.hstack([named.T, history], dtype=np.float32)
        rows = list(map(Row, *named.tolist(), history.tolist()))
        vars(self).update(rows=rows, stochastic=any(row.noise for row in rows))
        with torch.inference_mode(False):
            vars(self).update(
                table=to_device(torch.from_numpy(table), self.device), limits=Limits.of(limited, self.device)
            )

    def row(self, index: int) -> Row:
        """Floats are fastest in eager mode, but `torch.compile` would bake them into its graph."""
        if not torch.compiler.is_compiling():
            return self.rows[index - self.first]
        factors, named = self.table[index - self.first].unbind(), len(Row._fields) - 1
        return Row(*factors[:named], factors[named:])  # type: ignore[call-arg, arg-type]

    def limit_column(self, index: int) -> Column | None:
        return None if self.limits is None else self.limits.column(index - self.first)

    @property
    def ends_clean(self) -> bool:
        return self.levels[-1].log_snr == math.inf

    @property
    def calls(self) -> int:
        return self.first + len(self.rows)


@lru_cache(64)
def starting_at(plan: Plan, first: int) -> Plan:
    """The same levels, with no history at call `first`."""
    return plan if first == plan.first else replace(plan, first=first)


def _padded(weights: Iterable[Sequence[float]], depth: int) -> np.ndarray:
    return np.array([(*row, *[0.0] * (depth - len(row))) for row in weights])


def _columns(plan: Plan) -> tuple[np.ndarray, np.ndarray, list[tuple[Sequence[float], Limited]]]:
    """Over all calls: each of `Row`'s factors in its order, the history's weights, and any that `Limits` needs."""
    log_snr, levels, prediction = plan.log_snr[plan.first :], plan.levels[plan.first :], plan.prediction
    scales, steps = prediction.scales(log_snr[:-1]), plan.solver.steps(levels, prediction)
    raw_x0 = scales.x0()
    seen = scales._replace(p=torch.ones_like(scales.a), q=torch.zeros_like(scales.a)) if plan.clip else scales
    conversions = torch.stack([*raw_x0, *(seen.x0() if plan.clip else raw_x0), *seen.noise()]).numpy(force=True)
    raw_sample, raw_output, x0_sample, x0_output, noise_sample, noise_output = conversions
    factors = np.array([(*step.remember, step.sample, step.noise, step.denoised) for step in steps])
    of_x0, of_noise, sample, noise, denoised = factors.T
    entry_sample, entry_output = (
        of_x0 * x0_sample + of_noise * noise_sample,
        of_x0 * x0_output + of_noise * noise_output,
    )
    # Entries are scaled so that their factor on the output is 1, which saves a pass over memory.
    size, depth = np.where(np.abs(entry_output) > 1e-12, entry_output, 1.0), max(len(step.history) for step in steps)
    made_at = np.arange(len(steps))[:, None] - np.arange(depth)
    sizes = np.where(made_at >= 0, size[made_at.clip(min=0)], 0.0)
    widest = [
        now.b * math.sqrt(-math.expm1(now.log_snr - then.log_snr)) if step.noise else 0.0
        for step, now, then in zip(steps, levels, levels[1:])
    ]
    noise = np.array(widest) if plan.variance_type.startswith("fixed_large") else noise
    entry, stepped = (entry_sample / size, entry_output / size), (sample + denoised * x0_sample, denoised * x0_output)
    history, limits = _padded((step.history for step in steps), depth) * sizes, []
    if steps[0].limited:
        parts = np.array([step.limited or [[0.0] * depth] * 3 for step in steps]) * sizes[:, None]
        limits = [*zip(history.tolist(), map(Limited._make, parts.tolist()))]
    return np.array([raw_sample, raw_output, *entry, *stepped, noise, widest]), history, limits
