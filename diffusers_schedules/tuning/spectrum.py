"""Pictures as cosine spectra, in which a tuned sampler weighs each band of frequencies separately."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import to_device
from diffusers_schedules.schedules.baseline import cosine_basis
from diffusers_schedules.tuning.layout import Size

RINGS = 12
# Each ring has one band for the mean of the channels, and one for the rest.
BANDS = 2 * RINGS
# The mean image is kept up to this frequency, in up to this many channels, which bounds a config's size.
MEAN_FREQUENCIES = 32
MEAN_CHANNELS = 16


class Spectrum:
    """The orthonormal cosine transform of pictures of `size`.

    The rings are those of a square of `side` pixels, so a wavelength in pixels is in one band at every size. With a
    `side` of 0 there is no transform, and only the first band.
    """

    def __init__(self, size: Size, side: int, device: torch.device) -> None:
        self.bases = [cosine_basis(length, device) for length in size] if side else []
        self.band = torch.zeros(size, dtype=torch.long, device=device)
        if side:
            channel, down, across = torch.meshgrid(*(torch.arange(n, device=device) for n in size), indexing="ij")
            radius = torch.hypot(down * (side / size[1]), across * (side / size[2]))
            # The offset keeps rounding from moving a frequency to another band on another device.
            ring = (RINGS * torch.log1p(radius / 3) / math.log1p(side / 3) + 0.01).long()
            self.band = ring.clamp(max=RINGS - 1) + RINGS * (channel > 0)

    @staticmethod
    def of(pictures: Tensor, side: int) -> "Spectrum":
        channels, height, width = pictures.shape[-3:]
        return (Spectrum if torch.compiler.is_compiling() else _kept)((channels, height, width), side, pictures.device)

    def _apply(self, values: Tensor, bases: list[Tensor]) -> Tensor:
        if not bases:
            return values
        return (bases[0] @ (bases[1] @ values @ bases[2].T).flatten(-2)).view(values.shape)

    def forward(self, pictures: Tensor) -> Tensor:
        return self._apply(pictures, self.bases)

    def inverse(self, spectra: Tensor) -> Tensor:
        return self._apply(spectra, [basis.T for basis in self.bases])

    def coarse(self, spectrum: Tensor) -> Tensor:
        """The part of one spectrum that is stored."""
        return spectrum[:MEAN_CHANNELS, :MEAN_FREQUENCIES, :MEAN_FREQUENCIES]

    def from_coarse(self, coarse: Tensor) -> Tensor:
        """The picture that has no more than `coarse` in its spectrum."""
        full = torch.zeros_like(self.band, dtype=torch.float32)
        self.coarse(full).copy_(to_device(coarse, full.device).view_as(self.coarse(full)))
        return self.inverse(full)

    def combine(self, gains: Tensor, spectra: Tensor) -> Tensor:
        """The pictures Σ gains[term, band] · spectra[term]."""
        spread = gains.index_select(1, self.band.flatten()).view(-1, 1, *self.band.shape)
        return self.inverse((spread * spectra).sum(0))

    def products(self, spectra: Tensor) -> Tensor:
        """[band, term, term]: the inner products of `spectra[term]` within each band."""
        parts = (spectra[:, :, self.band == band].flatten(1).double() for band in range(BANDS))
        return torch.stack([part @ part.T for part in parts])


@lru_cache(8)
def _kept(size: Size, side: int, device: torch.device) -> Spectrum:
    with torch.inference_mode(False):
        return Spectrum(size, side, device)
