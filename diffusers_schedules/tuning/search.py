"""Where a fitted sampler's calls go."""

from collections.abc import Iterator

import numpy as np

from diffusers_schedules.tuning.fit import Fit, Fitter

SEARCH_SAMPLES = 32
FIRST_MOVE = 0.8
SMALLEST_MOVE = 0.1
SMALLEST_GAP = 0.05


def _directions(count: int) -> Iterator[np.ndarray]:
    """Ways to move all levels but the first, broadest first: the clean end, the noisy end, the middle, each alone."""
    if count > 2:
        ramp = np.linspace(0, 1, count)
        yield from (ramp, 1 - ramp, 4 * ramp * (1 - ramp) / 2)
    yield from np.eye(count) / (1 + (count > 2))


def search_grid(fitter: Fitter, start: list[float], allowance: float) -> Fit:
    """A pattern search from the untuned grid on a few trajectories, then a fit on all, in about `allowance` calls."""
    levels, moving = np.array(start), len(start) - 1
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
                        trial = levels + np.pad(sign * move * direction, (1, 0))
                        if np.diff(trial).min() < SMALLEST_GAP or trial[-1] > fitter.cleanest:
                            break
                        trials -= 1
                        if not (error := few.fit(trial.tolist()).error) < best:
                            break
                        levels, best, improved = trial, error, True
                    if improved:
                        break
            move /= 2
    return fitter.fit(levels.tolist())
