"""Fitting one sampler to a `Surrogate`: least squares step by step, then gradient descent on its errors."""

import torch
from torch import Tensor

from diffusers_schedules.muon import MuonAdamW
from diffusers_schedules.tuning.errors import mean_square, visible_error, whole_error
from diffusers_schedules.tuning.refiner import NARROW, VIEWS, Refiners, initial_layers
from diffusers_schedules.tuning.sampler import FIXED_TERMS, Fit
from diffusers_schedules.tuning.spectrum import BANDS, RINGS, Spectrum
from diffusers_schedules.tuning.surrogate import TINY, Surrogate

# Gains are fitted at this many rings and interpolated between, which also serves rings that the tiles lack.
KNOTS = 5
RIDGE = 1e-6
LEAST_SQUARES_NUMBERS = 2**18
# Scales are stored as float16.
SCALE_RANGE = (1e-4, 1e4)
BATCH_PIXELS, SMALLEST_BATCH = 4096, 4
# Each round sees every tile about this often.
EPOCHS = 20
GAIN_RATE, REFINER_RATE, MUON_RATE, WEIGHT_DECAY = 0.02, 0.01, 0.0075, 0.1
# Each refiner sees the last one's answer, so hasty output layers multiply into a runaway. Wide ones do not recover.
WIDE_OUTPUT_RATE = 0.00125
MAX_GRADIENT = 1.0
# The weight of each call's distance from the reference. On the result alone, a fit learns the surrogate's mistakes.
PATH_WEIGHT = 0.6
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
    return (directions @ explained).to(missing), (directions * left).to(missing)


class Learner:
    """A sampler that starts as the least-squares one. With a `width` of 0 it has no refiners."""

    def __init__(self, surrogate: Surrogate, width: int) -> None:
        calls, results = len(surrogate.log_snr), surrogate.reference.results
        self.generator, self.log_snr, self.width = torch.Generator().manual_seed(0), surrogate.log_snr, width
        self.gains, self.directions = results.new_zeros(calls, FIXED_TERMS + calls, BANDS), []
        rows = self._drawn(results, LEAST_SQUARES_NUMBERS // results[0].numel() + 1)
        targets, scales = [*surrogate.path[1:, rows], results[rows]], list[Tensor]()
        run = surrogate.calls(Fit(self.log_snr, self.gains), rows, surrogate.answers(rows))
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
        self.moves = [directions.new_zeros(directions.shape[2]) for directions in self.directions]
        self.scales = torch.stack(scales).clamp(*SCALE_RANGE).half().float()
        # For each step, the kernel and the bias of each layer in turn.
        self.layers = [initial_layers(len(sizes) // VIEWS, width, self.generator) for _ in range(calls) if width]

    def _drawn(self, tiles: Tensor, count: int) -> Tensor:
        return torch.randperm(len(tiles), generator=self.generator)[:count]

    def fit(self) -> Fit:
        moved = [directions @ move for directions, move in zip(self.directions, self.moves)]
        gains = self.gains + torch.nn.utils.rnn.pad_sequence(moved, batch_first=True)
        if not self.layers:
            return Fit(self.log_snr, gains)
        weights = torch.cat([part.flatten() for parts in self.layers for part in parts]).view(len(self.layers), -1)
        return Fit(self.log_snr, gains, Refiners(weights, self.scales, self.width))

    def _optimizer(self) -> MuonAdamW:
        hidden = [kernel for parts in self.layers for kernel in parts[:-2:2]]
        others = [part for parts in self.layers for part in parts[1:-2:2]]
        outputs = [part for parts in self.layers for part in parts[-2:]]
        output_rate = WIDE_OUTPUT_RATE if self.width > NARROW else REFINER_RATE
        groups = [
            {"params": self.moves, "lr": GAIN_RATE, "weight_decay": 0},
            {"params": others, "lr": REFINER_RATE, "weight_decay": WEIGHT_DECAY},
            {"params": outputs, "lr": output_rate, "weight_decay": WEIGHT_DECAY},
            {"params": hidden, "lr": MUON_RATE, "weight_decay": 2 * WEIGHT_DECAY, "muon": True},
        ]
        return MuonAdamW(groups, betas=(0.9, 0.99), foreach=True)

    @torch.enable_grad()
    def descend(self, surrogate: Surrogate, most_updates: int, pace: float, pixels: int = BATCH_PIXELS) -> None:
        results, optimizer = surrogate.reference.results, self._optimizer()
        batch = max(SMALLEST_BATCH, pixels // results[0, 0].numel())
        updates = min(most_updates, EPOCHS * -(-len(results) // batch))
        rates = [group["lr"] for group in optimizer.param_groups]
        trained = [values.requires_grad_() for group in optimizer.param_groups for values in group["params"]]
        for done in range(updates):
            for group, rate in zip(optimizer.param_groups, rates):
                group["lr"] = rate * pace * min((done + 1) / 10, 1 - done / updates)
            rows = self._drawn(results, batch)
            draws = torch.randn(len(self.gains), len(rows), 1, 1, 1, generator=self.generator, dtype=results.dtype)
            _, *later, end = surrogate.calls(self.fit(), rows, surrogate.answers(rows, draws.sign()))
            path = surrogate.path[1:, rows]
            strayed = sum(whole_error(call.sample - target, TINY) for call, target in zip(later, path))
            optimizer.zero_grad()
            (visible_error(end.sample - results[rows], self.floor) + PATH_WEIGHT * pace * strayed).backward()
            if torch.nn.utils.clip_grad_norm_(trained, MAX_GRADIENT).isfinite():
                optimizer.step()
