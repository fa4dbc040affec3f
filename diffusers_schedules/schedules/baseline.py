"""A simple model of the data's colours and spectrum. Its denoiser is exact, so a network need only learn the rest.

A picture's mean colour is settled where the signal is a few hundredths of the noise. A network is slow to learn that.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import to_device
from diffusers_schedules.schedules.mixture import Mixture

MAX_CHANNELS, MAX_SIDE = 64, 2048
# Rings for each factor of e in frequency.
RING_DENSITY = 3
# An offset in the output moves the mean colour only as far as it would in pictures of this side. Otherwise the noise
# in a network's biases would tint large pictures.
OFFSET_SIDE = 8

Matrix = tuple[tuple[float, ...], ...]


def cosine_basis(size: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """The orthonormal cosine transform, with one frequency in each row."""
    index = torch.arange(size, device=device, dtype=dtype)
    return torch.nn.functional.normalize(torch.cos(math.pi / size * index[:, None] * (index + 0.5)), dim=1)


def _rings(height: int, width: int, side: int) -> Tensor:
    """Each frequency's ring, by its wavelength in pixels. Ring 0 is the mean colour."""
    down, across = (torch.arange(length, dtype=torch.float64) * side / length for length in (height, width))
    radius = torch.hypot(down[:, None], across)
    return (RING_DENSITY * radius.clamp(min=1).log()).round().long() + (radius > 0)


class Basis(NamedTuple):
    """Orthonormal axes of colour, height and width."""

    colours: Tensor
    down: Tensor
    across: Tensor

    def forward(self, pictures: Tensor) -> Tensor:
        with torch.autocast(pictures.device.type, enabled=False):
            spectra = self.down @ pictures.to(self.down.dtype) @ self.across.T
            return (self.colours @ spectra.flatten(2)).view(spectra.shape)

    def inverse(self, spectra: Tensor) -> Tensor:
        return Basis(self.colours.T, self.down.T, self.across.T).forward(spectra)


class Spectra(NamedTuple):
    """A `Baseline` at one size: the `variance` along each axis of `basis`, and the mixture of the mean colour's."""

    basis: Basis
    variance: Tensor
    mixture: Mixture

    def expected(self, sample: Tensor, a: Tensor, b: Tensor, p: Tensor, q: Tensor) -> Tensor:
        """The spectra of E[p·x₀ + q·ε], given the `sample` a·x₀ + b·ε. The factors have shape (1 or count, 1, 1, 1)."""
        seen = self.basis.forward(sample)
        expected = (p * a * self.variance + q * b) / (a * a * self.variance + b * b) * seen
        x0, noise = self.mixture.denoised(seen[:, :, 0, 0], a[:, 0], b[:, 0])
        expected[:, :, 0, 0] = p[:, 0, 0] * x0 + q[:, 0, 0] * noise
        return expected

    def deviation(self, a: Tensor, b: Tensor, p: Tensor, q: Tensor) -> Tensor:
        """The unit of the network's output along each axis: how far p·x₀ + q·ε lies from that, for Gaussian data."""
        deviation = (a * q - b * p).abs() * (self.variance / (a * a * self.variance + b * b)).sqrt()
        deviation[..., 0, 0] *= min(1, OFFSET_SIDE / math.sqrt(self.variance[0].numel()))
        return deviation


@dataclass(frozen=True)
class Baseline:
    """The principal `colours`, and along each of them the `variances` of rings of frequency, for pictures of `side`.

    The pictures' mean colours, along the same axes, follow a mixture of `weights`, `means` and `deviations`.
    """

    colours: Matrix
    variances: Matrix
    side: int
    weights: tuple[float, ...]
    means: Matrix
    deviations: Matrix

    @staticmethod
    def suits(shape: tuple[int, ...]) -> bool:
        return len(shape) == 3 and shape[0] <= MAX_CHANNELS and max(shape[1:]) <= MAX_SIDE

    @classmethod
    def fit(cls, pictures: Tensor) -> "Baseline":
        """Measure a batch of shape (count, channels, height, width)."""
        if not (cls.suits(pictures.shape[1:]) and len(pictures) and pictures.isfinite().all()):
            raise ValueError(
                f"A baseline needs finite pictures of shape (count, channels, height, width), with up to "
                f"{MAX_CHANNELS} channels and sides up to {MAX_SIDE}; these have shape {tuple(pictures.shape)}."
            )
        pictures, (height, width) = pictures.detach().cpu().float(), pictures.shape[2:]
        centred = pictures - pictures.mean((0, 2, 3), keepdim=True)
        colours = torch.linalg.eigh(torch.einsum("nchw,ndhw->cd", centred, centred).double()).eigenvectors.T
        basis = Basis(colours.float(), cosine_basis(height, centred.device), cosine_basis(width, centred.device))
        power = basis.forward(centred).square().mean(0).flatten(1).double()
        rings = _rings(height, width, max(height, width)).flatten()
        counts = rings.bincount()
        variances = power.new_zeros(len(power), len(counts)).index_add_(1, rings, power) / counts
        # A ring that holds no frequency at this size takes the value of the one below it.
        variances = variances[:, (torch.arange(len(counts)) * (counts > 0)).cummax(0).values]
        # Detail is left to the network, as in v-prediction: undoing a linear filter's ringing would only slow it.
        variances = variances.clamp(min=max(pictures.square().mean().item(), 1.0))
        weights, means, spreads = Mixture.fit(pictures.mean((2, 3)).double() @ colours.T)
        return cls._from_tensors(colours, variances, torch.tensor(max(height, width)), weights, means, spreads.sqrt())

    @classmethod
    def of(cls, config: Mapping[str, object]) -> "Baseline":
        try:
            parts = [torch.as_tensor(config[entry.name], dtype=torch.float64) for entry in fields(cls)]
            colours, variances, side, weights, means, deviations = parts
            (channels, _), (count,) = variances.shape, weights.shape
            sound = (
                colours.shape == (channels, channels)
                and means.shape == deviations.shape == (count, channels)
                and torch.allclose(colours @ colours.T, torch.eye(channels, dtype=torch.float64), atol=1e-4)
                and all(part.numel() and part.isfinite().all() for part in parts)
                and all((part > 0).all() for part in (variances, weights, deviations))
                and 1 <= side.item() <= MAX_SIDE
            )
        except (KeyError, TypeError, ValueError, RuntimeError):
            sound = False
        if not sound:
            raise ValueError("`baseline` is damaged; restore the config that training saved.")
        return cls._from_tensors(*parts)

    @classmethod
    def _from_tensors(
        cls, colours: Tensor, variances: Tensor, side: Tensor, weights: Tensor, *rest: Tensor
    ) -> "Baseline":
        axes, rings, means, deviations = (tuple(map(tuple, part.tolist())) for part in (colours, variances, *rest))
        return cls(axes, rings, int(side), tuple(weights.tolist()), means, deviations)

    def spectra(self, like: Tensor) -> Spectra:
        """For a batch of this shape, on its device and in at least float32."""
        if not self.suits(like.shape[1:]) or like.shape[1] != len(self.colours):
            raise ValueError(
                f"This model takes batches of shape (count, {len(self.colours)}, height, width), with sides up to "
                f"{MAX_SIDE}, but this one is {tuple(like.shape)}."
            )
        make = _spectra if torch.compiler.is_compiling() else _kept_spectra
        return make(self, like.shape[2], like.shape[3], like.device, torch.promote_types(like.dtype, torch.float32))


def _spectra(baseline: Baseline, height: int, width: int, device: torch.device, dtype: torch.dtype) -> Spectra:
    colours, variances, weights, means, deviations = (
        to_device(torch.tensor(values, dtype=dtype), device)
        for values in (baseline.colours, baseline.variances, baseline.weights, baseline.means, baseline.deviations)
    )
    rings = to_device(_rings(height, width, baseline.side).clamp(max=variances.shape[1] - 1), device)
    basis = Basis(colours, cosine_basis(height, device, dtype), cosine_basis(width, device, dtype))
    # The transform's first coefficient is the mean colour times this.
    gain = math.sqrt(height * width)
    return Spectra(basis, variances[:, rings], Mixture(weights, gain * means, (gain * deviations).square()))


_kept_spectra = lru_cache(32)(torch.inference_mode(False)(_spectra))
