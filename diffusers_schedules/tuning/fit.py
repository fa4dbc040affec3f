"""Least squares for a sampler's gains, one step at a time, each step fed the fitted sampler's own states."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.schedulers.core import LogSNRScheduler
from diffusers_schedules.solvers.spectrum import Spectrum
from diffusers_schedules.tuning.driver import Driver
from diffusers_schedules.tuning.reference import Reference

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
    error: float


def rmse(samples: Tensor, reference: Tensor) -> float:
    """The mean over samples of each one's root mean squared error."""
    return float((samples - reference).reshape(len(samples), -1).square().mean(1).sqrt().mean())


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
    """Fits corrections to first-order steps, so that they follow `reference`."""

    driver: Driver
    scheduler: LogSNRScheduler
    reference: Reference
    spectrum: Spectrum
    mean: Tensor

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

    def fit(self, log_snr: list[float]) -> Fit:
        reference, spectrum = self.reference, self.spectrum
        euler = type(self.scheduler).from_config(self.scheduler.config, solver="euler")
        run = euler.plan_levels(torch.tensor([*log_snr, math.inf], dtype=torch.float64))
        timesteps = euler.timesteps.tolist()
        sample, output = reference.samples[0], reference.outputs[0]
        terms, gains = [self.mean, spectrum.forward(sample)], []
        for index, next_log_snr in enumerate(run.log_snr[1:].tolist()):
            if index or not self.starts_at_the_top(log_snr):
                batches = enumerate(sample.split(reference.batch_rows))
                output = torch.cat([self.driver.output_at(batch, part, timesteps[index]) for batch, part in batches])
            terms.append(spectrum.forward(run.denoised(index, output, sample)))
            plain = run.step(index, output, sample, None)
            aim = max(next_log_snr - _understatement(len(log_snr)), self.noisiest)
            gains.append(_least_squares(spectrum, terms, spectrum.forward(reference.at(aim) - plain)))
            sample = plain + spectrum.combine(gains[-1], terms)
        return Fit(log_snr, gains, rmse(sample, reference.results))
