"""A tuned sampler: first-order steps, plus a fitted combination of all that was seen so far, plus any refinement."""

from dataclasses import dataclass

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import to_device
from diffusers_schedules.solvers.plan import Plan
from diffusers_schedules.tuning.refiner import Refiner, blurred
from diffusers_schedules.tuning.spectrum import Spectrum


def term_counts(calls: int, refined: bool) -> list[int]:
    """Each step combines the mean image, the initial noise, any refinement so far, and every denoised estimate."""
    return [index + 3 + (refined and index > 0) for index in range(calls)]


def refined_steps(calls: int) -> list[int]:
    """The first step is the longest, and nothing cleans up after the last. In between, the model does better."""
    return sorted({0, calls - 1})


def refiner_views(signal: float, sample: Tensor, denoised: Tensor, change: Tensor, trend: Tensor) -> Tensor:
    return torch.cat([denoised, sample - signal * denoised, change, trend, denoised - blurred(denoised)], dim=1)


@dataclass(frozen=True, eq=False)
class Fit:
    """The `Correction` for one step count and sample `shape`, whose calls are at `log_snr`.

    `request` is a flow pipeline's `sigmas` and `mu`, and `mean` the mean image's coarse spectrum.
    """

    shape: tuple[int, ...]
    log_snr: list[float]
    request: list[float]
    mean: Tensor | None
    gains: list[Tensor]
    refiners: dict[int, Refiner]

    def __call__(
        self, plan: Plan, index: int, memory: tuple[Tensor, ...], denoised: Tensor, sample: Tensor, stepped: Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        spectrum = Spectrum.of(self.shape, sample.device)
        seen = memory or (spectrum.padded(self.mean), spectrum.forward(sample))
        latest = spectrum.forward(denoised)
        change = spectrum.combine(to_device(self.gains[index], sample.device), [*seen, latest])
        result = stepped + change
        if index in self.refiners:
            views = refiner_views(plan.levels[index].a, sample, denoised, change, spectrum.inverse(latest - seen[-1]))
            refinement = self.refiners[index].to(sample.device)(views.float())
            result, seen = result + refinement, (*seen, spectrum.forward(refinement))
        return (*seen, latest), result
