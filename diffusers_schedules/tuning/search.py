"""Where a fitted sampler's calls go."""

from collections.abc import Iterator

import numpy as np

from diffusers_schedules.schedulers.core import LogSNRScheduler
from diffusers_schedules.solvers.grids import KarrasGrid
from diffusers_schedules.tuning.fit import Fit, Fitter

SEARCH_SAMPLES = 32
FIRST_MOVE = 0.8
SMALLEST_MOVE = 0.1
SMALLEST_GAP = 0.05
NEARLY_BLIND = -6.0


def _directions(count: int) -> Iterator[np.ndarray]:
    """Ways to move the levels, broadest first: the clean end, the noisy end, the middle, each alone."""
    if count > 2:
        ramp = np.linspace(0, 1, count)
        yield from (ramp, 1 - ramp, 4 * ramp * (1 - ramp) / 2)
    yield from np.eye(count) / (1 + (count > 2))


def starting_grid(untuned: LogSNRScheduler, teacher: LogSNRScheduler, shape_can_change: bool) -> list[float]:
    """The levels that `untuned` last ran on; or, if its first call is nearly blind, a grid from lower down.

    The first call always gets the raw noise, but may be told of less noise, and then shows far more of the image. That
    is not done where the user chooses the size, since an exact fallback for other sizes needs a true first call.
    """
    levels = untuned.log_snr(untuned.timesteps).tolist()
    if (
        shape_can_change
        or levels[0] > NEARLY_BLIND + teacher.schedule.log_snr_shift - 1
        or untuned.init_noise_sigma != 1
    ):
        return levels
    span = teacher.span()
    cleanest = teacher.grid.levels(len(levels) + 1, span)[-1].item()
    first = NEARLY_BLIND + span.shift - max(0, len(levels) - 5) ** 0.5 / 2
    return KarrasGrid().levels(len(levels), span._replace(noisy=max(first, levels[0]), clean=cleanest)).tolist()


def search_grid(fitter: Fitter, start: list[float], allowance: float) -> Fit:
    """A pattern search from `start` on a few trajectories, then a fit on all, in about `allowance` calls."""
    levels, pinned = np.array(start), int(start[0] <= fitter.noisiest + 1e-3)
    moving = len(start) - pinned
    few = fitter.on_first(SEARCH_SAMPLES)
    trials = int((allowance / max(1, moving) - len(fitter)) // len(few))
    if moving and trials >= 3:
        best, move, trials = few.fit(start).error, FIRST_MOVE, trials - 1
        directions = list(_directions(moving))
        while trials and move >= SMALLEST_MOVE:
            for direction in directions[: max(3, trials // 4)]:
                for sign in (1, -1):
                    improved = False
                    while trials:
                        trial = levels + np.pad(sign * move * direction, (pinned, 0))
                        if (
                            np.diff(trial).min() < SMALLEST_GAP
                            or trial[-1] > fitter.cleanest
                            or trial[0] < fitter.noisiest
                        ):
                            break
                        trials -= 1
                        if not (error := few.fit(trial.tolist()).error) < best:
                            break
                        levels, best, improved = trial, error, True
                    if improved:
                        break
            move /= 2
    return fitter.fit(levels.tolist())
