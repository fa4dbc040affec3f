"""The steps of a tuned sampler."""

from typing import Any

import torch
from torch import Tensor

from diffusers_schedules.interop.run import Run
from diffusers_schedules.solvers.refiner import Refiner, blurred
from diffusers_schedules.solvers.spectrum import Spectrum


def term_counts(calls: int, refined: bool) -> list[int]:
    """Each step combines the mean image, the initial noise, any refinement so far, and every denoised estimate."""
    return [index + 3 + (refined and index > 0) for index in range(calls)]


def refined_steps(calls: int) -> list[int]:
    """The first step is the longest, and nothing cleans up after the last. In between, the model does better."""
    return sorted({0, calls - 1})


class FittedRun(Run):
    """A first-order step, plus a fitted combination of everything seen so far, band by band, plus any refinement."""

    def fit_with(
        self, shape: tuple[int, ...], mean: Tensor | None, gains: list[Tensor], refiners: dict[int, Refiner]
    ) -> None:
        self.shape, self.mean, self.gains, self.refiners = shape, mean, gains, refiners
        self.signal = self.prediction.input_scales(self.log_snr[:-1])[0].tolist()
        self.move_to(self.device)

    def move_to(self, device: torch.device) -> None:
        self.spectrum = Spectrum(self.shape, device)
        self.gains = [gains.to(device, non_blocking=True) for gains in self.gains]
        self.refiners = {index: refiner.to(device) for index, refiner in self.refiners.items()}
        self.mean_spectrum = self.spectrum.padded(self.mean)

    def combination(self, index: int, terms: list[Tensor], plain: Tensor) -> Tensor:
        """What to add to the first-order step `plain`."""
        return self.spectrum.combine(self.gains[index], terms)

    def refines(self, index: int) -> bool:
        return index in self.refiners

    def refinement(self, index: int, views: Tensor, linear: Tensor) -> Tensor:
        """What to add to the step `linear`."""
        return self.refiners[index](views)

    def step(self, index: int, output: Tensor, sample: Tensor, generator: Any) -> Tensor:
        if self.mean_spectrum.device != sample.device:
            self.move_to(sample.device)
        seen = self.history if index else (self.spectrum.forward(sample),)
        denoised = self.denoised(index, output, sample)
        latest = self.spectrum.forward(denoised)
        self.history = ()
        plain = super().step(index, output, sample.float(), generator)
        change = self.combination(index, [self.mean_spectrum, *seen, latest], plain)
        result = plain + change
        if self.refines(index):
            noise, trend = sample - self.signal[index] * denoised, self.spectrum.inverse(latest - seen[-1])
            views = torch.cat([denoised, noise.float(), change, trend, denoised - blurred(denoised)], dim=1)
            refinement = self.refinement(index, views, result)
            result, seen = result + refinement, (*seen, self.spectrum.forward(refinement))
        self.history = (*seen, latest) if index + 1 < len(self.rows) else ()
        return result.to(sample.dtype)
