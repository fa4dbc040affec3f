"""A sampling run, worked out in advance as a table of coefficients."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import to_device
from diffusers_schedules.schedules.predictions import Prediction
from diffusers_schedules.solvers.clipping import Clip
from diffusers_schedules.solvers.limiter import Column, Limited, limit_table, split_column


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
    limits: Sequence[Column] = field(init=False, repr=False)
    limit_table: Tensor = field(init=False, repr=False)
    stochastic: bool = field(init=False)

    def __post_init__(self) -> None:
        a, b = self.prediction.input_scales(self.log_snr)
        signal = a.masked_fill(self.log_snr == math.inf, 1)
        vars(self)["levels"] = list(map(Level, self.log_snr.tolist(), signal.tolist(), b.tolist()))
        rows, limits = _rows(self)
        with torch.inference_mode(False):
            table = torch.tensor([(*row[:-1], *row.history) for row in rows], dtype=torch.float32)
            vars(self).update(rows=rows, table=to_device(table, self.device), stochastic=any(r.noise for r in rows))
            limited = sum(any(part.slope) for _, part in limits)
            table = to_device(limit_table(limits), self.device) if limited else table
            columns = [split_column(column) for column in table[: limited + 1]] if limited else []
            vars(self).update(limit_table=table, limits=columns)

    def row(self, index: int) -> Row:
        """Floats are fastest in eager mode, but `torch.compile` would bake them into its graph."""
        if not torch.compiler.is_compiling():
            return self.rows[index - self.first]
        factors, named = self.table[index - self.first].unbind(), len(Row._fields) - 1
        return Row(*factors[:named], factors[named:])  # type: ignore[call-arg, arg-type]

    def limit_column(self, index: int) -> Column | None:
        """None for a call that is not limited. A compiled step is the same for all calls, and limits each."""
        if self.limits and torch.compiler.is_compiling():
            return split_column(self.limit_table[index - self.first])
        return self.limits[index - self.first] if index - self.first < len(self.limits) else None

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


def _rows(plan: Plan) -> tuple[list[Row], list[tuple[Sequence[float], Limited]]]:
    """The rows, and with each its weights for `limit_table`, if the steps are limited."""
    log_snr, levels, prediction = plan.log_snr[plan.first :], plan.levels[plan.first :], plan.prediction
    scales, steps = prediction.scales(log_snr), plan.solver.steps(levels, prediction)
    seen = replace(prediction, prediction_type="sample").scales(log_snr) if plan.clip else scales
    conversions = torch.stack([*scales.x0(), *seen.x0(), *seen.noise()], dim=1).tolist()
    depth = max(len(step.history) for step in steps)
    # Entries are scaled so that their factor on the output is 1, which saves a pass over memory.
    sizes, rows = [0.0] * depth, []
    limits: list[tuple[Sequence[float], Limited]] = []
    for step, now, then, conversion in zip(steps, levels, levels[1:], conversions):
        *raw_x0, x0_sample, x0_output, noise_sample, noise_output = conversion
        entry_sample = step.remember[0] * x0_sample + step.remember[1] * noise_sample
        entry_output = step.remember[0] * x0_output + step.remember[1] * noise_output
        size = entry_output if abs(entry_output) > 1e-12 else 1.0
        sizes = [size, *sizes[:-1]]
        widest = now.b * math.sqrt(-math.expm1(now.log_snr - then.log_snr)) if step.noise else 0.0
        weights = [*step.history, *[0.0] * (depth - len(step.history))]
        rows.append(
            Row(
                x0_sample=raw_x0[0],
                x0_output=raw_x0[1],
                entry_sample=entry_sample / size,
                entry_output=entry_output / size,
                sample=step.sample + step.denoised * x0_sample,
                output=step.denoised * x0_output,
                noise=widest if plan.variance_type.startswith("fixed_large") else step.noise,
                widest_noise=widest,
                history=[weight * size for weight, size in zip(weights, sizes)],
            )
        )
        if steps[0].limited:
            parts = step.limited or [[0.0] * depth] * 3
            fixed, *limited = ([w * size for w, size in zip(part, sizes)] for part in (weights, *parts))
            limits.append((fixed, Limited(*limited)))
    return rows, limits
