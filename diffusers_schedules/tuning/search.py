"""Where a fitted sampler's calls go."""

from collections.abc import Iterator

import numpy as np

from diffusers_schedules.schedulers.core import LogSNRScheduler
from diffusers_schedules.solvers.grids import KarrasGrid
from diffusers_schedules.tuning.fit import Fit, Fitter

SEARCH_SAMPLES = 32
# These three are in log-SNR.
MOVES = (0.8, 0.4, 0.2, 0.1)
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
    span = teacher.span()
    blind = levels[0] < NEARLY_BLIND + span.shift - 1
    if shape_can_change or not blind or untuned.init_noise_sigma != 1:
        return levels
    cleanest = teacher.grid.levels(len(levels) + 1, span)[-1].item()
    first = NEARLY_BLIND + span.shift - max(0, len(levels) - 5) ** 0.5 / 2
    return KarrasGrid().levels(len(levels), span._replace(noisy=max(first, levels[0]), clean=cleanest)).tolist()


def search_grid(fitter: Fitter, start: list[float], allowance: float) -> Fit:
    """A pattern search from `start` on a few trajectories, then a fit on all, in about `allowance` calls."""
    levels, pinned = np.array(start), int(fitter.starts_at_the_top(start))
    moving = len(start) - pinned
    few = fitter.on_first(SEARCH_SAMPLES)
    trials = int((allowance / max(1, moving) - len(fitter)) // len(few))
    if not moving or trials < 3:
        return fitter.fit(start)
    best, trials = few.fit(start).error, trials - 1

    def improves(change: np.ndarray) -> bool:
        nonlocal levels, best, trials
        trial = levels + np.pad(change, (pinned, 0))
        in_range = fitter.noisiest <= trial[0] and trial[-1] <= fitter.cleanest
        if not (trials and in_range and (np.diff(trial) >= SMALLEST_GAP).all()):
            return False
        trials -= 1
        if better := (error := few.fit(trial.tolist()).error) < best:
            levels, best = trial, error
        return better

    for move in MOVES:
        for direction in list(_directions(moving))[: max(3, trials // 4)]:
            change = next((sign * move * direction for sign in (1, -1) if improves(sign * move * direction)), None)
            while change is not None and improves(change):
                pass
    return fitter.fit(levels.tolist())
