"""Least squares for a sampler's gains, one step at a time, each step fed the fitted sampler's own states."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.interop.custom_grids import to_clean_end
from diffusers_schedules.interop.fitted import FittedRun, refined_steps
from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.schedules.base import as_float64
from diffusers_schedules.solvers.refiner import Refiner
from diffusers_schedules.solvers.spectrum import Spectrum
from diffusers_schedules.tuning.driver import Driver
from diffusers_schedules.tuning.errors import rmse
from diffusers_schedules.tuning.reference import Reference
from diffusers_schedules.tuning.refine import can_refine, train_refiner

RIDGE = 1e-6


def _understatement(calls: int) -> float:
    """How much higher a log-SNR the model is told than a state has.

    A least-squares state is a mean, with less detail than a real one, and the model would smooth it further. More
    calls lose less detail.
    """
    return min(0.175, 2.8 / calls**2)


class Fit(NamedTuple):
    log_snr: list[float]
    gains: list[Tensor]
    refiners: list[Refiner]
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


class _FittingRun(FittedRun):
    """Fits each part of a step to `target` just before it is used."""

    target: Tensor
    refining: list[int]

    def combination(self, index: int, terms: list[Tensor], plain: Tensor) -> Tensor:
        self.gains.append(_least_squares(self.spectrum, terms, self.spectrum.forward(self.target - plain)))
        return super().combination(index, terms, plain)

    def refines(self, index: int) -> bool:
        return index in self.refining

    def refinement(self, index: int, views: Tensor, linear: Tensor) -> Tensor:
        self.refiners[index] = train_refiner(views, self.target - linear)
        return torch.cat([self.refiners[index](part) for part in views.split(1)])


@dataclass
class Fitter:
    """Fits corrections to first-order steps, so that they follow `reference`."""

    driver: Driver
    scheduler: LogSNRScheduler
    reference: Reference
    mean: Tensor | None

    def __len__(self) -> int:
        """The number of trajectories."""
        return len(self.reference.results) // self.reference.batch_rows * self.driver.batch_size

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
        batches = math.ceil(count / self.driver.batch_size)
        return replace(self, reference=self.reference.first(batches * self.reference.batch_rows))

    def fit(self, log_snr: list[float], refine: bool = False) -> Fit:
        reference, calls = self.reference, len(log_snr)
        sample, output = reference.samples[0], reference.outputs[0]
        run = _FittingRun.first_order(self.scheduler.plan_levels(to_clean_end(as_float64(log_snr))))
        run.fit_with(sample.shape[1:], self.mean, [], {})
        run.refining = refined_steps(calls) if refine and can_refine(sample, calls) else []
        for index, (timestep, next_log_snr) in enumerate(
            zip(self.scheduler.timesteps.tolist(), run.log_snr[1:].tolist())
        ):
            if index or not self.starts_at_the_top(log_snr):
                batches = enumerate(sample.split(reference.batch_rows))
                output = torch.cat([self.driver.output_at(batch, part, timestep) for batch, part in batches])
            run.target = reference.at(max(next_log_snr - _understatement(calls), self.noisiest))
            sample = run.step(index, output, sample, None)
        return Fit(log_snr, run.gains, list(run.refiners.values()), rmse(sample, reference.results))
