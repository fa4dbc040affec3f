"""Dormand–Prince 5(4) with a cap on calls, and a step size for each sample so that none depends on its batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from diffusers_schedules.checks import check_count, check_number

NODES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1)
STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
FIRST_STEP = 1.0
# The error estimate means nothing for a step that jumps over the few units of log-SNR in which a feature forms.
LONGEST_STEP = 3.0


@dataclass(frozen=True)
class Report:
    """What an adaptive solve cost. `converged` is False if the cap on calls forced a step past the tolerance."""

    calls: int
    rejections: int
    converged: bool


def root_mean_square(values: Tensor) -> Tensor:
    return values.square().mean(1).sqrt()


def integrate(
    slope: Callable[[Tensor, Tensor], Tensor],
    state: Tensor,
    start: float,
    end: float,
    tolerance: float,
    max_calls: int,
    reserved: int = 0,
    norm: Callable[[Tensor], Tensor] = root_mean_square,
) -> tuple[Tensor, Report]:
    """Solve d state/d time = slope(state, time) for a float64 state of shape (samples, values).

    `reserved` of the `max_calls` are left for the caller.
    """
    check_number("tolerance", tolerance, above=0)
    check_count("max_calls", max_calls, least=1 + len(STAGES) + reserved)
    direction = 1.0 if end > start else -1.0
    left = state.new_full((len(state),), abs(end - start))
    size = torch.full_like(left, FIRST_STEP)
    first = slope(state, end - direction * left)
    calls, rejections, converged = 1, 0, True
    while (left > 0).any():
        attempts = (max_calls - reserved - calls) // len(STAGES)
        # Never so short that the calls run out first; the last few attempts share what is left evenly.
        shortest = left / attempts * min(1.0, max(0.05, 8 / attempts))
        size = size.clamp(max=LONGEST_STEP).maximum(shortest).minimum(left)
        step = (direction * size)[:, None]
        slopes = [first]
        for node, weights in zip(NODES, STAGES):
            trial = state + step * sum(weight * k for weight, k in zip(weights, slopes))
            slopes.append(slope(trial, end - direction * (left - node * size)))
        calls += len(STAGES)
        error = norm(step * sum(weight * k for weight, k in zip(ERROR, slopes))) / tolerance
        if not error.isfinite().all():
            raise FloatingPointError("The model gave a non-finite output; check its weights and its precision.")
        accepted = (error <= 1) | (size <= shortest)
        converged &= not (accepted & (error > 1)).any()
        rejections += int((~accepted).any())
        state = torch.where(accepted[:, None], trial, state)
        first = torch.where(accepted[:, None], slopes[-1], first)
        left = left - size * accepted
        size = size * (0.9 * error**-0.2).clamp(0.2, 5)
    return state, Report(calls, rejections, converged)
