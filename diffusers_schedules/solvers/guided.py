"""The default solver and grid of latent and flow models, which are nearly always sampled with guidance.

Guidance makes x̂₀ overshoot at high noise and then swing back, so a long step must not trust its trend in full.
The constants were fitted on three small guided models, and checked on two others; see docs/benchmarks.md.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import Tensor

from diffusers_schedules.checks import check_number
from diffusers_schedules.schedules.curves import FlowSchedule
from diffusers_schedules.schedules.predictions import Prediction
from diffusers_schedules.solvers.grids import AutoGrid, Grid, Span
from diffusers_schedules.solvers.limiter import Limited
from diffusers_schedules.solvers.multistep import QUADRATURE
from diffusers_schedules.solvers.plan import Level, Solver, Step
from diffusers_schedules.solvers.single_step import first_order_step

# The σ/α around which Stable Diffusion's images take shape. For a flow model it is the shift.
USUAL_SCALE = 3.2
# The polynomial's variable turns at these two values of σ/α, the first in units of the scale.
MIDDLE, FINEST = 1.45, 0.15
# Guidance swings the estimates early, and limiting them takes time, so only this many calls do.
LIMITED_CALLS = 12
# From this many steps over all noise levels, the very first trend is followed in full.
TRUSTED_COUNT = 20
# A model's estimates gain detail faster towards the clean end than their trend shows.
LAST_REACH = 1.7
# Moves a row of weights on to the next call, at which each estimate is one place older.
OLDER = np.array([2, 0, 1])


@dataclass(frozen=True)
class DampedAdams(Solver):
    """An Adams predictor-corrector on x̂₀, as a polynomial in a variable v that flattens at both ends as x̂₀ does.

    The predictor follows the line through the last two estimates. The next call corrects it, at no cost, with the
    parabola through the last three. At first both are limited, for each sample, where the estimates turn.
    """

    scale: float = USUAL_SCALE

    def __post_init__(self) -> None:
        check_number("scale", self.scale, above=0)

    def _variable(self, inverse_sigma: np.ndarray) -> np.ndarray:
        """1 − v falls like 1/σ at high noise, and v like σ² at low noise."""
        rounded = FINEST * inverse_sigma
        return 1 / (1 + MIDDLE * self.scale * inverse_sigma * (np.hypot(1, rounded) + rounded))

    def _moments(self, log_snr: np.ndarray) -> tuple[list[float], ...]:
        """v at each level, and the means of v and v² over each step, which weighs x̂₀ evenly in 1/σ."""
        ends = np.exp(log_snr.clip(-200, 200) / 4)
        roots = ends[:-1, None] + np.diff(ends)[:, None] * (QUADRATURE[0] + 1) / 2
        measure, v = roots * QUADRATURE[1], self._variable(roots**2)
        means = (np.average(v**power, axis=1, weights=measure) for power in (1, 2))
        return tuple(values.tolist() for values in (self._variable(ends**2), *means))

    def steps(self, levels: Sequence[Level], prediction: Prediction) -> list[Step]:
        v, means, mean_squares = self._moments(np.array([level.log_snr for level in levels]))
        count = (len(v) - 1) / (v[0] - v[-1])
        # Rows of weights on the last three estimates: the slope, and what the last step added to x̂₀, in the sample.
        steps, last_slope, last_trend, last_weight = [], np.zeros(3), np.zeros(3), 0.0
        for i, (now, then) in enumerate(pairwise(levels)):
            held = first_order_step(now, then)
            weight, carried = held.history[0], held.sample * last_weight
            slope = np.array([1.0, -1.0, 0.0]) / (v[i] - v[i - 1]) if i else np.zeros(3)
            trend = weight * (means[i] - v[i]) * slope * (LAST_REACH if then.b == 0 else 1)
            fixed = np.array([weight, 0, 0]) + carried * (means[i - 1] - v[i - 1]) * slope
            limited, taken_back = trend, -held.sample * last_trend
            if i > 1:
                bend = mean_squares[i - 1] - (v[i] + v[i - 1]) * means[i - 1] + v[i] * v[i - 1]
                limited = trend + carried * bend * (slope - last_slope) / (v[i] - v[i - 2])
            else:
                # No earlier slope can vouch for the first.
                trend = min(1.0, count / TRUSTED_COUNT) * trend
                fixed, limited = fixed + trend, 0 * trend
            if i < 3:
                fixed, taken_back = fixed + taken_back, 0 * taken_back
            if i >= LIMITED_CALLS:
                fixed, limited = fixed + limited, 0 * limited
            if i > LIMITED_CALLS:
                steps.append(held._replace(history=(fixed + taken_back).tolist()))
            else:
                parts = Limited(slope.tolist(), limited.tolist(), taken_back.tolist())
                steps.append(held._replace(history=fixed.tolist(), limited=parts))
            last_slope, last_trend, last_weight = slope[OLDER], trend[OLDER], weight
        return steps


@dataclass(frozen=True)
class GuidedGrid(Grid):
    """`AutoGrid` around σ/α = `scale`: five steps are nearly even in a flow's time, and more reach to both ends."""

    scale: float = USUAL_SCALE

    def __post_init__(self) -> None:
        check_number("scale", self.scale, above=0)

    def levels(self, count: int, span: Span) -> Tensor:
        doublings = min(max(math.log2(count / 5), 0.0), 3.0)
        # `scale` holds any shift already.
        unshifted = span._replace(schedule=FlowSchedule())
        return AutoGrid(self.scale, spread=1.12 + 0.3 * doublings, reach=0.62).levels(count, unshifted)
