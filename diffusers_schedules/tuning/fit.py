"""A whole fit: the choice of levels, then rounds of real runs and descent, then the fits for img2img."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.tuning.errors import mean_square
from diffusers_schedules.tuning.learner import BATCH_PIXELS, Learner
from diffusers_schedules.tuning.reference import Reference
from diffusers_schedules.tuning.refiner import NARROW, WIDE
from diffusers_schedules.tuning.sampler import FIXED_TERMS, Fit
from diffusers_schedules.tuning.spectrum import BANDS, Spectrum
from diffusers_schedules.tuning.stored import PURE_NOISE
from diffusers_schedules.tuning.surrogate import TINY, Surrogate

# Real runs of the sampler. Each corrects the surrogate where the last descent has taken the sampler.
ROUNDS = 2
# A round is longer only if it has more than two tiles for each of the usual updates.
USUAL_UPDATES, MAX_UPDATES, TRIAL_UPDATES, TAIL_UPDATES = 600, 2000, 80, 40
# With so many tiles, wide refiners and larger batches pay. With fewer they only memorise more.
PLENTY = 2000
# Refiners grow with the steps and channels, and so does the config.
MAX_REFINED_CALLS, MAX_REFINED_CHANNELS = 12, 64
# In log-SNR: the least gap between calls, and how much later each trial puts the first call and the last.
SMALLEST_GAP, DELAYS = 0.05, ((0.0, 0.0), (0.0, 1.0), (0.7, 0.0), (0.7, 1.0))
# The last call of img2img, which has no trials, is this much later.
ENTERED_DELAY = 0.8
# Trials whose errors differ by less than about this share cannot be told apart.
TRIAL_NOISE = 0.03


class Trajectories(NamedTuple):
    """References, and a `run` that takes a fit through the real model on their noise and gives each call's x̂₀."""

    reference: Reference
    run: Callable[[Fit], Tensor]


class Bounds(NamedTuple):
    """The `first` level, whether that `may_move`, and the cleanest level."""

    first: float
    may_move: bool
    cleanest: float


class Entries(NamedTuple):
    """The level at which img2img enters each later step, and `solve(level, steps)`, which gives references."""

    levels: list[float]
    solve: Callable[[float, int], Reference]


class Effort(NamedTuple):
    """The refiners' width, the rounds, the most updates in each, and the pixels in an update."""

    width: int
    rounds: int
    updates: int
    pixels: int = BATCH_PIXELS


def effort_for(tiles: Tensor) -> Effort:
    updates = min(MAX_UPDATES, max(USUAL_UPDATES, len(tiles) // 2))
    if len(tiles) >= PLENTY:
        return Effort(WIDE, ROUNDS, updates, 3 * BATCH_PIXELS // 2)
    return Effort(NARROW, ROUNDS, updates)


def _placed(log_snr: Tensor, delay: float, cleanest: float) -> Tensor:
    """Levels that start alike and end `delay` later, or the nearest that rise and end by `cleanest`."""
    log_snr = log_snr + torch.linspace(0, delay, len(log_snr))
    room = min(SMALLEST_GAP, max(0, cleanest - log_snr[0].item()) / len(log_snr)) * torch.arange(len(log_snr)).double()
    return (log_snr - room).cummax(0).values.clamp(max=max(cleanest - room[-1].item(), log_snr[0].item())) + room


def _fitted(data: Trajectories, spectrum: Spectrum, log_snr: Tensor, effort: Effort) -> tuple[Fit, Surrogate]:
    surrogate = Surrogate.blind(data.reference, spectrum, log_snr)
    if log_snr[0] > data.reference.log_snr[0].clamp(min=PURE_NOISE) + SMALLEST_GAP:
        # The first call gets the raw noise but is told of less, so its answer is not on the reference.
        one_call = Fit(log_snr[:1], torch.zeros(1, FIXED_TERMS + 1, BANDS).float())
        surrogate = replace(surrogate, opening=data.run(one_call)[0])
    fit = Learner(surrogate, width=0).fit()
    for done in range(effort.rounds):
        surrogate = surrogate.after_run(fit, data.run(fit))
        if not done:
            learner = Learner(surrogate, effort.width)
        learner.descend(surrogate, effort.updates, 1 - 0.6 * done / effort.rounds, effort.pixels)
        fit = learner.fit()
    return fit, surrogate


def _log_error(data: Trajectories, spectrum: Spectrum, fit: Fit) -> Tensor:
    """The mean logarithm of the tiles' RMSE in a real run, which a few that go astray do not decide."""
    denoised = data.run(fit)
    surrogate = Surrogate.blind(data.reference, spectrum, fit.log_snr)
    result = surrogate.replayed(fit, denoised)[-1]
    return (mean_square(result - data.reference.results) + TINY).log().mean().nan_to_num(nan=1e3) / 2


def entered_steps(calls: int) -> int:
    """The steps of a reference for an img2img run of `calls`."""
    return 2 * calls + 1


@torch.inference_mode(False)
@torch.no_grad()
def fit_sampler(
    data: Trajectories,
    trial: tuple[Trajectories, Trajectories] | None,
    entries: Entries,
    side: int,
    calls: int,
    bounds: Bounds,
) -> list[Fit]:
    """A fit for a whole run of `calls`, then those for runs that enter at later steps.

    How fast a model lets early errors grow shows only in real runs. So with a `trial`, quick fits to its first part
    try levels that start and end later, and its second part judges them.
    """
    reference, spectrum = data.reference, Spectrum.of(data.reference.results, side)
    refine = side > 0 and calls <= MAX_REFINED_CALLS and reference.results.shape[1] <= MAX_REFINED_CHANNELS
    spread = reference.spreader(spectrum)

    def grid(first: float, last: float) -> Tensor:
        return _placed(spread(bounds.first + first, calls), last, bounds.cleanest)

    chosen = [0.0, 0.0]
    if trial:
        delays = [(first, last) for first, last in DELAYS if bounds.may_move or not first]
        quick = Effort(refine * NARROW, 1, TRIAL_UPDATES)
        tried = (_fitted(trial[0], spectrum, grid(*delay), quick)[0] for delay in delays)
        errors = torch.stack([_log_error(trial[1], spectrum, fit) for fit in tried])
        chosen = ((-errors / TRIAL_NOISE).softmax(0) @ errors.new_tensor(delays)).tolist()
    effort = effort_for(reference.results)
    fit, surrogate = _fitted(data, spectrum, grid(*chosen), effort._replace(width=refine * effort.width))
    fits = [fit]
    for left, level in zip(range(calls - 1, 0, -1), entries.levels):
        entered = entries.solve(level, entered_steps(left))
        levels = _placed(entered.spreader(spectrum)(level, left), ENTERED_DELAY, bounds.cleanest)
        joining = surrogate.part_way(entered, levels)
        learner = Learner(joining, refine * NARROW)
        learner.descend(joining, TAIL_UPDATES, pace=1)
        fits.append(learner.fit())
    return fits
