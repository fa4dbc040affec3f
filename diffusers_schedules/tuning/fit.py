"""Least squares for a sampler's gains, one step at a time, each step fed the fitted sampler's own states."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.solvers import stepping
from diffusers_schedules.solvers.denoiser import Denoiser
from diffusers_schedules.solvers.plan import Plan
from diffusers_schedules.tuning.errors import rmse
from diffusers_schedules.tuning.reference import Reference
from diffusers_schedules.tuning.refine import can_refine, train_refiner
from diffusers_schedules.tuning.sampler import Fit, refined_steps, refiner_views
from diffusers_schedules.tuning.spectrum import Spectrum

RIDGE = 1e-6


def _understatement(calls: int) -> float:
    """How much higher a log-SNR the model is told than a state has.

    A least-squares state is a mean, with less detail than a real one, and the model would smooth it further. More
    calls lose less detail.
    """
    return min(0.175, 2.8 / calls**2)


class Trial(NamedTuple):
    fit: Fit
    error: float


def _least_squares(spectrum: Spectrum, terms: list[Tensor], target: Tensor) -> Tensor:
    """gains[term, band]. The ridge pulls towards 0, which is the plain first-order step."""
    gains = torch.zeros(len(terms), spectrum.band_count, device=target.device)
    for band in spectrum.band.unique().tolist():
        inside = spectrum.band == band
        columns = torch.stack([term.expand_as(target)[:, inside].flatten() for term in (*terms, target)]).double()
        gram = columns @ columns.T
        normal = gram[:-1, :-1]
        gains[:, band] = torch.linalg.solve(normal + torch.diag(RIDGE * normal.diag() + 1e-20), gram[:-1, -1]).float()
    return gains


@dataclass
class Fitter:
    """Fits corrections to the steps that `first_order` plans for some levels, so that they follow `reference`."""

    denoiser: Denoiser
    first_order: Callable[[list[float]], Plan]
    reference: Reference
    batch_size: int
    mean: Tensor | None

    def __len__(self) -> int:
        """The number of trajectories."""
        return len(self.reference.results) // self.reference.batch_rows * self.batch_size

    @property
    def noisiest(self) -> float:
        return float(self.reference.log_snr[0])

    @property
    def cleanest(self) -> float:
        return float(self.reference.log_snr[-1])

    def starts_at_the_top(self, log_snr: list[float]) -> bool:
        """Whether the first call is the reference's own, so that its output is already known."""
        return log_snr[0] <= self.noisiest + 1e-3

    def on_first(self, count: int) -> "Fitter":
        batches = math.ceil(count / self.batch_size)
        return replace(self, reference=self.reference.first(batches * self.reference.batch_rows))

    def fit(self, log_snr: list[float], refine: bool = False) -> Trial:
        reference, calls, plan = self.reference, len(log_snr), self.first_order(log_snr)
        sample, output = reference.samples[0], reference.outputs[0]
        fit = Fit(sample.shape[1:], log_snr, [], self.mean, [], {})
        spectrum = Spectrum.of(fit.shape, sample.device)
        seen = spectrum.padded(self.mean), spectrum.forward(sample)
        refining = refined_steps(calls) if refine and can_refine(sample, calls) else []
        for index, then in enumerate(plan.levels[1:]):
            if index or not self.starts_at_the_top(log_snr):
                output = self.denoiser(sample, plan.log_snr[index]).output
            target = reference.at(max(then.log_snr - _understatement(calls), self.noisiest))
            denoised = stepping.denoised(plan, index, output, sample)
            _, stepped = stepping.step(plan, stepping.State(index), output, sample)
            terms = [*seen, spectrum.forward(denoised)]
            fit.gains.append(_least_squares(spectrum, terms, spectrum.forward(target - stepped)))
            if index in refining:
                change, trend = spectrum.combine(fit.gains[-1], terms), spectrum.inverse(terms[-1] - terms[-2])
                views = refiner_views(plan.levels[index].a, sample, denoised, change, trend)
                fit.refiners[index] = train_refiner(views, target - stepped - change)
            seen, sample = fit(plan, index, seen, denoised, sample, stepped)  # type: ignore[assignment]
        return Trial(fit, rmse(sample, reference.results))
