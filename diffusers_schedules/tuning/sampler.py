"""A tuned sampler: first-order steps, plus a fitted combination of all that was seen so far, plus a refinement."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import to_device
from diffusers_schedules.solvers.plan import Plan
from diffusers_schedules.tuning.layout import Layout, Size
from diffusers_schedules.tuning.refiner import Refiners, Views, blurred
from diffusers_schedules.tuning.spectrum import Spectrum

# The mean image, the first sample and the first step's refinement. Each call's x̂₀ follows them.
FIXED_TERMS = 3
# How far from the tuned area and guidance scales a fit still runs.
MAX_AREA_RATIO, WEAKER, STRONGER = 4, 2.5, 1.3


class Memory(NamedTuple):
    """The `spectra` of the terms that steps combine, and what a refiner sees of earlier calls."""

    spectra: Tensor
    denoised: Tensor
    trend: Tensor
    last_trend: Tensor
    refinement: Tensor

    @staticmethod
    def at_start(spectrum: Spectrum, sample: Tensor, mean: Tensor | None) -> "Memory":
        zero = torch.zeros_like(sample)
        terms = torch.stack([zero if mean is None else mean.expand_as(sample), sample, zero])
        return Memory(spectrum.forward(terms), sample, zero, zero, zero)

    def after(self, spectrum: Spectrum, denoised: Tensor) -> "Memory":
        spectra = torch.cat([self.spectra, spectrum.forward(denoised)[None]])
        return Memory(spectra, denoised, denoised - self.denoised, self.trend, self.refinement)

    def views(self, noise: Tensor, change: Tensor) -> Views:
        detail = self.denoised - blurred(self.denoised)
        return Views(self.denoised, noise, change, self.trend, detail, self.last_trend, self.refinement)


@dataclass(frozen=True, eq=False)
class Fit:
    """The level of each call, `gains[step, term, band]`, and any refiners."""

    log_snr: Tensor
    gains: Tensor
    refiners: Refiners | None = None

    def to(self, device: torch.device) -> "Fit":
        if self.gains.device == device:
            return self
        return replace(self, gains=to_device(self.gains, device), refiners=self.refiners and self.refiners.to(device))

    def correction(self, index: int, spectrum: Spectrum, memory: Memory, noise: Tensor) -> tuple[Memory, Tensor]:
        """What to add to the first-order step. `memory` holds this call; `noise` is the sample less its signal."""
        change = spectrum.combine(self.gains[index][: len(memory.spectra)], memory.spectra)
        if self.refiners is None:
            return memory, change
        refinement, spectra = self.refiners(index, memory.views(noise, change)), memory.spectra
        if len(spectra) == FIXED_TERMS + 1:
            spectra = torch.cat([spectra[: FIXED_TERMS - 1], spectrum.forward(refinement)[None], spectra[FIXED_TERMS:]])
        return memory._replace(spectra=spectra, refinement=refinement), change + refinement


@dataclass(frozen=True, eq=False)
class Scope:
    """What the fits of one scheduler share, and the samples that they suit.

    `side` sets the spectrum's rings, `mean` is the mean image's coarse spectrum, and `obedient` fits keep to the
    config's clip range and whole timesteps. Unless they are `resizable`, they are for `shape` alone. `switches` says
    that they were fitted to runs in which something switches at a step's number, and `guidance` at which scales.
    """

    shape: tuple[int, ...]
    latent_size: Size | None
    side: int
    mean: Tensor | None
    resizable: bool
    obedient: bool
    switches: bool
    guidance: tuple[float, ...]

    def suits_guidance(self, scale: float) -> bool:
        """Stronger guidance soon overshoots what a fit has learnt to undo. Weaker guidance is harmless for longer."""
        return not self.guidance or min(self.guidance) / WEAKER <= scale <= max(self.guidance) * STRONGER

    def layout(self, shape: tuple[int, ...], latent_size: Size | None) -> Layout:
        return Layout.of(shape, latent_size or (self.latent_size if shape == self.shape else None))

    def suits(self, shape: tuple[int, ...], latent_size: Size | None) -> bool:
        own, other = self.layout(self.shape, None), self.layout(shape, latent_size)
        if not self.resizable:
            return shape == self.shape
        # Far from the tuned size, a model settles the image at other noise levels.
        area = other.size[1] * other.size[2] / (own.size[1] * own.size[2])
        return (other.kind, other.size[0]) == (own.kind, own.size[0]) and 1 / MAX_AREA_RATIO <= area <= MAX_AREA_RATIO


@dataclass(frozen=True, eq=False)
class Corrector:
    """The `Correction` that carries `fit` out from a plan's call `first`. `signal` is each call's factor on x₀."""

    fit: Fit
    scope: Scope
    latent_size: Size | None
    first: int
    signal: Tensor
    bound: float | None

    def __call__(
        self, plan: Plan, index: int, memory: tuple[Tensor, ...], denoised: Tensor, sample: Tensor, stepped: Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        layout = self.scope.layout(tuple(sample.shape[1:]), self.latent_size)
        denoised, sample = layout.pictures(denoised.float()), layout.pictures(sample.float())
        with torch.autocast(sample.device.type, enabled=False):
            spectrum = Spectrum.of(sample, self.scope.side)
            if not memory:
                mean = None if self.scope.mean is None else spectrum.from_coarse(self.scope.mean)
                memory = Memory.at_start(spectrum, sample, mean)
            seen, noise = Memory(*memory).after(spectrum, denoised), sample - self.signal[index] * denoised
            seen, change = self.fit.to(sample.device).correction(index - self.first, spectrum, seen, noise)
        result = stepped + layout.samples(change)
        if self.bound is not None and index + 1 == plan.calls:
            result = result.clamp(-self.bound, self.bound)
        return tuple(seen), result
