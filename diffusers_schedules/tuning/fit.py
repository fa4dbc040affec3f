"""Least squares for a sampler's gains, one step at a time, each step fed the fitted sampler's own states."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.schedulers.run import Run
from diffusers_schedules.solvers.spectrum import Spectrum
from diffusers_schedules.tuning.reference import Reference

RIDGE = 1e-6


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


def fit_gains(
    run: Run, reference: Reference, spectrum: Spectrum, mean: Tensor, output_at: Callable[[Tensor, int], Tensor]
) -> Fit:
    """Fit corrections to the first-order `run`. `output_at(samples, index)` calls the model at the run's levels."""
    sample, output = reference.samples[0], reference.outputs[0]
    terms, gains = [mean, spectrum.forward(sample)], []
    for index, next_log_snr in enumerate(run.log_snr[1:].tolist()):
        if index:
            output = output_at(sample, index)
        terms.append(spectrum.forward(run.denoised(index, output, sample)))
        plain = run.step(index, output, sample, None)
        gains.append(_least_squares(spectrum, terms, spectrum.forward(reference.at(next_log_snr) - plain)))
        sample = plain + spectrum.combine(gains[-1], terms)
    return Fit(run.log_snr[:-1].tolist(), gains, rmse(sample, reference.results))
