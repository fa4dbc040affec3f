"""Solvers that keep nothing from one step to the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from diffusers_schedules.checks import check_number
from diffusers_schedules.schedules.predictions import Prediction
from diffusers_schedules.solvers.plan import DENOISED, Level, Solver, Step

# The factor by which σ may fall, from above 1, in a step that Heun's method corrects.
LONGEST_CORRECTED = 5


def first_order_step(now: Level, then: Level, eta: float = 0.0) -> Step:
    """Hold x̂₀ fixed, and replace the share `eta` of what the posterior allows with fresh noise."""
    fresh = eta**2 * -math.expm1(now.log_snr - then.log_snr)
    keep = then.b / now.b * math.sqrt(1 - fresh)
    return Step(DENOISED, keep, [then.a - keep * now.a], then.b * math.sqrt(fresh))


@dataclass(frozen=True)
class Euler(Solver):
    """Euler's method in σ/α, or along a flow's straight path; both equal DDIM without noise."""

    def steps(self, levels: Sequence[Level], prediction: Prediction) -> list[Step]:
        return [first_order_step(now, then) for now, then in pairwise(levels)]


@dataclass(frozen=True)
class DDIM(Solver):
    """DDIM (Song 2021), from deterministic at `eta` = 0 to ancestral at 1."""

    eta: float = 0.0

    def __post_init__(self) -> None:
        check_number("eta", self.eta)
        if not 0 <= self.eta <= 1:
            raise ValueError(f"`eta` is {self.eta}; pass a number from 0 to 1.")

    def steps(self, levels: Sequence[Level], prediction: Prediction) -> list[Step]:
        return [first_order_step(now, then, self.eta) for now, then in pairwise(levels)]


@dataclass(frozen=True)
class DDPM(Solver):
    """Ancestral sampling (Ho 2020). The scheduler's `variance_type` chooses the variance."""

    def steps(self, levels: Sequence[Level], prediction: Prediction) -> list[Step]:
        return [first_order_step(now, then, eta=1.0) for now, then in pairwise(levels)]


def straight_line(level: Level, bend: float) -> tuple[float, float]:
    """(scale, time) such that y = sample/scale obeys dy/d(time) = ε̂ − bend·x̂₀.

    Bend 0 gives time σ/α, and bend 1 the time of flow matching, which stays finite at zero SNR.
    """
    scale = level.a + bend * level.b
    return scale, level.b / scale


@dataclass(frozen=True)
class Heun(Solver):
    """Heun's method (Karras 2022): two model calls a step, except on the way to the clean end.

    The second call is not used in a run of up to three steps, nor after a long leap from high noise: there it is far
    from the true path, and its error is multiplied by the whole leap.
    """

    calls_per_step = 2

    def calls(self, log_snr: Tensor) -> Tensor:
        doubled = log_snr.repeat_interleave(2)[1:]
        return doubled[:-1] if log_snr[-1] == math.inf else doubled

    def steps(self, levels: Sequence[Level], prediction: Prediction) -> list[Step]:
        bend = float(prediction.process == "flow" or levels[0].a == 0)
        steps, last_time, short = [], None, len(levels) <= 6
        for now, then in pairwise(levels):
            (scale, time), (next_scale, next_time) = straight_line(now, bend), straight_line(then, bend)
            if now != then:
                steps.append(Step((-bend, 1.0), next_scale / scale, [next_scale * (next_time - time)]))
            else:
                half = 0.0 if last_time is None or short else scale * (time - last_time) / 2
                half *= last_time is None or last_time < max(1, LONGEST_CORRECTED * time)
                steps.append(Step((-bend, 1.0), 1.0, [half, -half]))
            last_time = time
        return steps
