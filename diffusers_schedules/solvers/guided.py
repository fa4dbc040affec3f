"""The default solver and grid of latent and flow models, which are nearly always sampled with guidance.

Guidance makes x̂₀ overshoot at high noise and then swing back, so a long step must not trust its trend in full.
The constants were fitted on two small guided models, and checked on two others; see docs/benchmarks.md.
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
from diffusers_schedules.solvers.multistep import QUADRATURE
from diffusers_schedules.solvers.plan import Level, Solver, Step
from diffusers_schedules.solvers.single_step import first_order_step

# The σ/α around which Stable Diffusion's images take shape. For a flow model it is the shift.
USUAL_SCALE = 3.2
# The step counts, over all noise levels, from which a trend is followed in full: any trend, and the very first.
TRUSTED_COUNT, FIRST_TRUSTED_COUNT = 15, 20


# The polynomial's variable turns at these two values of σ/α, in units of the scale and as they are.
MIDDLE, FINEST = 0.55, 0.15


@dataclass(frozen=True)
class DampedAdams(Solver):
    """An Adams predictor-corrector on x̂₀, as a polynomial in a variable v that flattens at both ends as x̂₀ does.

    The predictor follows the line through the last two estimates, the less so the longer the steps are. The next call
    corrects it, at no cost, with the parabola through the last three.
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
        trust, first_trust = min(1.0, count / TRUSTED_COUNT) ** 0.5, min(1.0, count / FIRST_TRUSTED_COUNT) ** 1.5
        steps: list[Step] = []
        # The last step's weight on x̂₀, and the multiple of the last change in x̂₀ that it added to that.
        last_weight = last_reach = 0.0
        for i, (now, then) in enumerate(pairwise(levels)):
            held = first_order_step(now, then)
            weight, on_change, on_last_change, reach = held.history[0], 0.0, 0.0, 0.0
            if i:
                width, mean, mean_square = v[i] - v[i - 1], means[i - 1], mean_squares[i - 1]
                on_change, on_last_change = (mean - v[i - 1]) / width, -last_reach
                if i > 1:
                    bend = trust * (mean_square - (v[i] + v[i - 1]) * mean + v[i] * v[i - 1]) / (v[i] - v[i - 2])
                    on_change, on_last_change = on_change + bend / width, on_last_change - bend / (v[i - 1] - v[i - 2])
                on_change, on_last_change = (held.sample * last_weight * part for part in (on_change, on_last_change))
                reach = (trust if i > 1 else first_trust) * (means[i] - v[i]) / width
                on_change += weight * reach
            steps.append(held._replace(history=[weight + on_change, on_last_change - on_change, -on_last_change]))
            last_weight, last_reach = weight, reach
        return steps


@dataclass(frozen=True)
class GuidedGrid(Grid):
    """`AutoGrid` around σ/α = `scale`. Five steps are even in a flow's time, and more reach towards both ends."""

    scale: float = USUAL_SCALE

    def __post_init__(self) -> None:
        check_number("scale", self.scale, above=0)

    def levels(self, count: int, span: Span) -> Tensor:
        doublings = min(max(math.log2(count / 5), 0.0), 3.0)
        middle = self.scale * (0.8 + 0.3 * min(doublings, 1.0))
        # `scale` holds any shift already.
        unshifted = span._replace(schedule=FlowSchedule())
        return AutoGrid(middle, spread=1 + 0.38 * doublings, reach=0.65).levels(count, unshifted)
