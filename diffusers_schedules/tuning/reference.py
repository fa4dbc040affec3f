"""Finely solved trajectories, which a fitted sampler learns to follow, cut into tiles so that size costs nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from diffusers_schedules.schedules.base import as_float64, interpolate
from diffusers_schedules.schedules.predictions import Prediction
from diffusers_schedules.schedules.processes import unit_alpha_sigma
from diffusers_schedules.tuning.errors import mean_square
from diffusers_schedules.tuning.layout import Layout
from diffusers_schedules.tuning.refiner import CONTEXT
from diffusers_schedules.tuning.spectrum import Spectrum

NODES = 4
# Later steps mend part of an early error, and less of it under strong guidance. At these scales, its growth counts to
# these powers.
GUIDANCES, GROWTH_POWERS = (4.0, 7.5), (0.25, 0.8)


def tile_size(layout: Layout) -> tuple[int, int]:
    _, height, width = layout.size
    return min(height, CONTEXT), min(width, CONTEXT**2 if layout.kind == "flat" else CONTEXT)


def tiles(layout: Layout, samples: Tensor, most_numbers: int, seed: int) -> Tensor:
    """Random tiles with about the area of `samples`, or `most_numbers`. One seed cuts at the same places."""
    pictures, (height, width) = layout.pictures(samples), tile_size(layout)
    numbers = min(pictures.numel(), most_numbers)
    count, generator = math.ceil(numbers / (layout.size[0] * height * width)), torch.Generator().manual_seed(seed)
    chosen = torch.randperm(len(pictures), generator=generator)[torch.arange(count) % len(pictures)]
    windows = pictures.unfold(2, height, 1).unfold(3, width, 1)
    tops, lefts = (torch.randint(limit, (count,), generator=generator) for limit in windows.shape[2:4])
    return windows[chosen, :, tops, lefts]


def _angle(log_snr: Tensor) -> Tensor:
    return torch.atan2(*unit_alpha_sigma(log_snr))


@dataclass
class Reference:
    """`samples[level]` and `denoised[level]` for each of `log_snr`, whose last is the clean end.

    `mean` holds the same tiles of the mean image, if there is one. `guidance` is the runs' mean scale.
    """

    prediction: Prediction
    log_snr: Tensor
    samples: Tensor
    denoised: Tensor
    mean: Tensor | None
    guidance: float = 1.0

    def __post_init__(self) -> None:
        self._angles = _angle(self.log_snr)
        self._gains = torch.hypot(*self.prediction.input_scales(self.log_snr)).masked_fill(self.log_snr == math.inf, 1)

    @property
    def results(self) -> Tensor:
        return self.samples[-1]

    def part(self, rows: slice) -> "Reference":
        mean = None if self.mean is None else self.mean[rows]
        return replace(self, samples=self.samples[:, rows], denoised=self.denoised[:, rows], mean=mean)

    def spreader(self, spectrum: Spectrum) -> Callable[[float, int], Tensor]:
        """From a first level and a number of calls, the levels whose first-order steps do equal harm.

        A step errs by its length times x̂₀'s movement. On the way to the result, an error grows most where the data
        has most energy, as it would if each frequency were Gaussian.
        """
        power = float(np.interp(self.guidance, GUIDANCES, GROWTH_POWERS))
        energy, moved = spectrum.forward(self.results).square().mean(0), []
        for (now, then), angle in zip(pairwise(self.denoised), self._angles.unfold(0, 2, 1).mean(1).tolist()):
            growth = (energy / (math.sin(angle) ** 2 * energy + math.cos(angle) ** 2)) ** (power / 2)
            moved.append(mean_square(growth * spectrum.forward(then - now)).sqrt().mean())
        lengths = functional.pad(((torch.stack(moved) + 1e-6) * self._angles.diff()).sqrt().cumsum(0), (1, 0))

        def spread(first: float, calls: int) -> Tensor:
            start = interpolate(_angle(as_float64(first)), self._angles, lengths)
            # No later call mends the last step, so it is half as long.
            places = start.lerp(lengths[-1], torch.arange(1, calls).double() / (calls - 0.5))
            return functional.pad(2 * interpolate(places, lengths, self._angles).tan().log(), (1, 0), value=first)

        return spread

    def at(self, log_snr: Tensor) -> tuple[Tensor, Tensor]:
        """The samples and their x̂₀ at each of `log_snr`: cubics in the angle between signal and noise."""
        angle = _angle(log_snr)
        left = (torch.searchsorted(self._angles, angle) - NODES // 2).clamp(0, len(self._angles) - NODES)
        places, same = left[:, None] + torch.arange(NODES), torch.eye(NODES)
        nodes = self._angles[places]
        ratios = (angle[:, None] - nodes)[:, None] / (nodes[:, :, None] - nodes[:, None] + same)
        weights = angle.new_zeros(len(angle), len(self._angles)).scatter(
            1, places, (ratios * (1 - same) + same).prod(2)
        )
        scaled = weights * torch.hypot(*self.prediction.input_scales(log_snr))[:, None] / self._gains
        return torch.tensordot(scaled.float(), self.samples, 1), torch.tensordot(weights.float(), self.denoised, 1)
