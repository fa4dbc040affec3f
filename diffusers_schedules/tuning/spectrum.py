"""Samples as cosine spectra, in which a tuned sampler weighs each band of frequencies separately."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import to_device

RADIAL_BANDS = 12
# The mean image is kept up to this frequency, in up to this many channels, which bounds a config's size.
MEAN_FREQUENCIES = 32
MEAN_CHANNELS = 16


def _cosine_basis(size: int, device: torch.device) -> Tensor:
    index = torch.arange(size, device=device, dtype=torch.float32)
    return torch.nn.functional.normalize(torch.cos(math.pi / size * index[:, None] * (index + 0.5)), dim=1)


def band_count(shape: tuple[int, ...]) -> int:
    return 2 * RADIAL_BANDS if len(shape) == 3 else 1


class Spectrum:
    """The orthonormal cosine transform of (channels, height, width) samples.

    Any other shape, such as Flux's packed tokens, does not show its height and width, so it stays as it is and is one
    band.
    """

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.shape = shape
        self.bases = [_cosine_basis(size, device) for size in shape] if len(shape) == 3 else []
        self.band = torch.zeros(shape, dtype=torch.long, device=device)
        self.band_count = band_count(shape)
        if self.bases:
            channel, down, across = torch.meshgrid(*(torch.arange(n, device=device) for n in shape), indexing="ij")
            side = max(shape[1:])
            radius = torch.hypot(down * (side / shape[1]), across * (side / shape[2]))
            # The offset keeps rounding from moving a frequency to another band on another device.
            ring = (RADIAL_BANDS * torch.log1p(radius / 3) / math.log1p(side / 3) + 0.01).long()
            self.band = ring.clamp(max=RADIAL_BANDS - 1) + RADIAL_BANDS * (channel > 0)

    @staticmethod
    @lru_cache(8)
    def of(shape: tuple[int, ...], device: torch.device) -> "Spectrum":
        with torch.inference_mode(False):
            return Spectrum(shape, device)

    def _apply(self, values: Tensor, bases: list[Tensor]) -> Tensor:
        if not bases:
            return values.float()
        with torch.autocast(values.device.type, enabled=False):
            return torch.einsum("dc,...chw->...dhw", bases[0], bases[1] @ values.float() @ bases[2].T)

    def forward(self, samples: Tensor) -> Tensor:
        return self._apply(samples, self.bases)

    def inverse(self, spectra: Tensor) -> Tensor:
        return self._apply(spectra, [basis.T for basis in self.bases])

    def coarse(self, spectrum: Tensor) -> Tensor:
        """The part of one spectrum that is stored."""
        return spectrum[:MEAN_CHANNELS, :MEAN_FREQUENCIES, :MEAN_FREQUENCIES]

    def padded(self, coarse: Tensor | None) -> Tensor:
        """The full spectrum that `coarse` came from, with zeros for the rest."""
        full = torch.zeros(self.shape, device=self.band.device)
        if coarse is not None:
            self.coarse(full).copy_(to_device(coarse, full.device).view_as(self.coarse(full)))
        return full

    def combine(self, gains: Tensor, terms: list[Tensor]) -> Tensor:
        """The samples Σ gains[term, band] · terms[term]."""
        total = sum(gain.take(self.band) * term for gain, term in zip(gains, terms, strict=True))
        assert isinstance(total, Tensor)
        return self.inverse(total)
