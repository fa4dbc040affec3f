"""Where a fitted sampler's calls go."""

from collections.abc import Iterator

import numpy as np

from diffusers_schedules.solvers.grids import AutoGrid, KarrasGrid, Span
from diffusers_schedules.tuning.fit import Fitter
from diffusers_schedules.tuning.sampler import Fit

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


def starting_grids(levels: list[float], span: Span, shape_can_change: bool) -> list[list[float]]:
    """The untuned `levels`; before them, if their first call is nearly blind, a grid from lower down.

    The first call always gets the raw noise, but may be told of less noise, and then shows far more of the image. That
    is not done where the user chooses the size, since an exact fallback for other sizes needs a true first call.
    """
    blind = levels[0] < NEARLY_BLIND + span.shift - 1
    if shape_can_change or not blind:
        return [levels]
    cleanest = AutoGrid().levels(len(levels) + 1, span)[-1].item()
    first = NEARLY_BLIND + span.shift - max(0, len(levels) - 5) ** 0.5 / 2
    return [
        KarrasGrid().levels(len(levels), span._replace(noisy=max(first, levels[0]), clean=cleanest)).tolist(),
        levels,
    ]


def search_grid(fitter: Fitter, starts: list[list[float]], allowance: float) -> list[Fit]:
    """A pattern search from the best start on a few trajectories, then a fit on all, in about `allowance` calls.

    If that fit is refined, the search's own follows it: the grid was chosen without refiners, and may not suit them.
    """
    few = fitter.on_first(SEARCH_SAMPLES)
    calls = len(starts[0]) - fitter.starts_at_the_top(starts[0])
    trials = int((allowance / max(1, calls) - len(fitter)) // len(few)) - len(starts)
    if trials < 0:
        return [fitter.fit(starts[0]).fit]
    best = min((few.fit(start) for start in starts), key=lambda fit: fit.error)
    pinned = int(fitter.starts_at_the_top(best.fit.log_snr))

    def improves(change: np.ndarray) -> bool:
        nonlocal best, trials
        trial = best.fit.log_snr + np.pad(change, (pinned, 0))
        in_range = fitter.noisiest <= trial[0] and trial[-1] <= fitter.cleanest
        if not (trials and in_range and (np.diff(trial) >= SMALLEST_GAP).all()):
            return False
        trials -= 1
        if better := (fit := few.fit(trial.tolist())).error < best.error:
            best = fit
        return better

    for move in MOVES:
        for direction in list(_directions(len(best.fit.log_snr) - pinned))[: max(3, trials // 4)]:
            change = next((sign * move * direction for sign in (1, -1) if improves(sign * move * direction)), None)
            while change is not None and improves(change):
                pass
    final = fitter.fit(best.fit.log_snr, refine=True).fit
    return [final, best.fit] if final.refiners else [final]
