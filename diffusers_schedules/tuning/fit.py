"""Fitting a sampler to a `Surrogate`: least squares step by step, then gradient descent on the result's error."""

from collections.abc import Callable

import torch
from torch import Tensor

from diffusers_schedules.tuning.errors import mean_square, visible_error
from diffusers_schedules.tuning.reference import Reference
from diffusers_schedules.tuning.refiner import VIEWS, Refiners, initial_weights
from diffusers_schedules.tuning.sampler import FIXED_TERMS, Fit
from diffusers_schedules.tuning.spectrum import BANDS, RINGS, Spectrum
from diffusers_schedules.tuning.surrogate import TINY, Surrogate

# Real runs of the sampler. Each corrects the surrogate where the last descent has taken the sampler.
ROUNDS = 4
# Gains are fitted at this many rings and interpolated between, which also serves rings that the tiles lack.
KNOTS = 5
RIDGE = 1e-6
LEAST_SQUARES_NUMBERS = 2**18
# Refiners grow with the steps and channels, and so does the config.
MAX_REFINED_CALLS, MAX_REFINED_CHANNELS = 12, 64
# Scales are stored as float16.
SCALE_RANGE = (1e-4, 1e4)
BATCH_PIXELS, SMALLEST_BATCH = 4096, 4
# Each round sees every tile about this often.
EPOCHS, MAX_UPDATES, TAIL_UPDATES = 12, 300, 40
GAIN_RATE, LEVEL_RATE, REFINER_RATE, WEIGHT_DECAY = 0.02, 0.02, 0.01, 0.1
MAX_GRADIENT = 1.0
# In log-SNR.
SMALLEST_GAP = 0.05
# As a share of the squared error that least squares leaves.
FLOOR = 0.01


def _knots() -> Tensor:
    """[band, knot]: each knot's share in each band."""
    distances = torch.linspace(0, KNOTS - 1, RINGS)[:, None] - torch.arange(KNOTS)
    return torch.block_diag(*[(1 - distances.abs()).clamp(min=0)] * 2).double()


def _least_squares(spectrum: Spectrum, spectra: Tensor, missing: Tensor) -> tuple[Tensor, Tensor]:
    """`gains[term, band]` that best give `missing`, and `directions[term, band, :]` in which they may move.

    The terms are nearly parallel. The directions are not: a unit along any of them changes the step by as much as is
    still missing, so one learning rate suits them all.
    """
    products, knots = spectrum.products(torch.cat([spectra, spectrum.forward(missing)[None]])), _knots()
    normal = torch.einsum("bst,bk,bl->sktl", products[:, :-1, :-1], knots, knots).flatten(2).flatten(0, 1)
    wanted, energy = (products[:, :-1, -1].T @ knots).flatten(), products[:, -1, -1].sum() + TINY
    # The ridge pulls towards the first-order step. A term that is still zero counts as large as what is missing.
    normal += torch.diag(torch.where(normal.diag() > 0, RIDGE * normal.diag(), energy))
    whitening = torch.linalg.solve_triangular(
        torch.linalg.cholesky(normal).T, torch.eye(len(normal)).to(normal), upper=True
    )
    explained = whitening.T @ wanted
    directions = knots @ whitening.view(len(spectra), 2 * KNOTS, -1)
    left = (energy - explained.square().sum()).clamp(min=0).sqrt()
    return (directions @ explained).float(), (directions * left).float()


class Learner:
    """A sampler that starts as the least-squares one for `log_snr`, and whose levels may move down to `cleanest`."""

    def __init__(self, surrogate: Surrogate, log_snr: Tensor, cleanest: float, refine: bool) -> None:
        calls, results = len(log_snr), surrogate.reference.results
        self.generator, self.cleanest = torch.Generator().manual_seed(0), cleanest
        self.first, self.levels = log_snr[:1], log_snr[1:].clone().requires_grad_()
        self.gains, self.directions = torch.zeros(calls, FIXED_TERMS + calls, BANDS).float(), []
        rows = torch.randperm(len(results), generator=self.generator)[: LEAST_SQUARES_NUMBERS // results[0].numel() + 1]
        targets, scales = [*surrogate.reference.at(log_snr, rows)[0][1:], results[rows]], list[Tensor]()
        run = surrogate.calls(Fit(log_snr, self.gains), rows, surrogate.answers(log_snr, rows))
        for target, gains, call in zip(targets, self.gains, run):
            spectra, missing = call.memory.spectra, target - call.stepped
            energy = mean_square(missing) + TINY
            # Errors have a long tail, and the loss is their logarithm.
            weights = (energy / energy.mean() + 0.1) ** -0.25
            gains[: len(spectra)], directions = _least_squares(surrogate.spectrum, weights * spectra, weights * missing)
            self.directions.append(directions)
            change = surrogate.spectrum.combine(gains[: len(spectra)], spectra)
            left = mean_square(missing - change).sqrt().mean(0).flatten()
            sizes = torch.stack(call.memory.views(call.noise, change)).square().mean((1, 3, 4)).sqrt().flatten()
            scales.append(torch.cat([sizes.where(sizes > 0, scales[-1][-1] / 2 if scales else left), left]))
        self.floor = FLOOR * float(left) ** 2 + TINY
        self.moves = [directions.new_zeros(directions.shape[2], requires_grad=True) for directions in self.directions]
        self.refiners = None
        if refine:
            drawn = [initial_weights(len(sizes) // VIEWS, self.generator) for _ in range(calls)]
            stored_scales = torch.stack(scales).clamp(*SCALE_RANGE).half().float()
            self.refiners = Refiners(torch.stack(drawn).requires_grad_(), stored_scales)

    def fit(self) -> Fit:
        moved = [directions @ move for directions, move in zip(self.directions, self.moves)]
        gains = self.gains + torch.nn.utils.rnn.pad_sequence(moved, batch_first=True)
        return Fit(torch.cat([self.first, self.levels]), gains, self.refiners)

    @torch.enable_grad()
    def descend(self, surrogate: Surrogate, most_updates: int, pace: float, moving: bool = True) -> None:
        results = surrogate.reference.results
        batch = max(SMALLEST_BATCH, BATCH_PIXELS // results[0, 0].numel())
        updates = min(most_updates, EPOCHS * -(-len(results) // batch))
        groups = [{"params": self.moves, "lr": GAIN_RATE}, {"params": [self.levels], "lr": LEVEL_RATE * moving}]
        if self.refiners:
            groups.append({"params": [self.refiners.weights], "lr": REFINER_RATE, "weight_decay": WEIGHT_DECAY})
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0, foreach=True)
        rates = [group["lr"] for group in optimizer.param_groups]
        trained = [values for group in optimizer.param_groups for values in group["params"]]
        for done in range(updates):
            for group, rate in zip(optimizer.param_groups, rates):
                group["lr"] = rate * pace * min((done + 1) / 10, 1 - done / updates)
            fit, rows = self.fit(), torch.randperm(len(results), generator=self.generator)[:batch]
            *_, end = surrogate.calls(fit, rows, surrogate.answers(fit.log_snr, rows, self.generator))
            optimizer.zero_grad()
            visible_error(end.sample - results[rows], self.floor).backward()
            if torch.nn.utils.clip_grad_norm_(trained, MAX_GRADIENT).isfinite():
                optimizer.step()
            self.levels.data.copy_(_in_order(torch.cat([self.first, self.levels.data]), self.cleanest)[1:])


def _in_order(log_snr: Tensor, cleanest: float) -> Tensor:
    """The nearest levels that start alike, rise, and end by `cleanest`."""
    room = min(SMALLEST_GAP, max(0, cleanest - log_snr[0].item()) / len(log_snr)) * torch.arange(len(log_snr)).double()
    return (log_snr - room).cummax(0).values.clamp(max=max(cleanest - room[-1].item(), log_snr[0].item())) + room


@torch.inference_mode(False)
@torch.no_grad()
def fit_sampler(
    reference: Reference, side: int, calls: int, entries: list[float], cleanest: float, run: Callable[[Fit], Tensor]
) -> list[Fit]:
    """A fit for a whole run of `calls`, then those for runs that enter at later steps, at the levels of `entries`.

    `run` takes a fit through the real model, and gives the reference's tiles of x̂₀ at each call.
    """
    log_snr, *grids = (_in_order(reference.spread(first, calls - step), cleanest) for step, first in enumerate(entries))
    surrogate = Surrogate.blind(reference, Spectrum.of(reference.results, side), log_snr)
    fit = Learner(surrogate, log_snr, cleanest, refine=False).fit()
    refine = side > 0 and calls <= MAX_REFINED_CALLS and reference.results.shape[1] <= MAX_REFINED_CHANNELS
    for done in range(ROUNDS):
        surrogate = surrogate.after_run(fit, run(fit))
        if not done:
            learner = Learner(surrogate, log_snr, cleanest, refine)
        # The last round keeps its levels, so that what it measured there stays true.
        learner.descend(surrogate, MAX_UPDATES, pace=1 - 0.6 * done / ROUNDS, moving=done + 1 < ROUNDS)
        fit = learner.fit()
    fits = [fit]
    for grid in grids:
        joining = surrogate.part_way(fit.log_snr, grid)
        learner = Learner(joining, grid, cleanest, refine=False)
        learner.descend(joining, TAIL_UPDATES, pace=2)
        fits.append(learner.fit())
    return fits
