"""A very small convolutional network that corrects a linear step, pixel by pixel."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from diffusers_schedules.schedules.base import to_device

NARROW, WIDE, WIDEST = 16, 32, 256
DILATIONS = (1, 2, 4)
# Each layer also sees the mean over about this many pixels a side, so tiles of that size can train it.
CONTEXT = 32


class Views(NamedTuple):
    """What a refiner sees: x̂₀, the sample's noise, the linear step's change, and x̂₀'s last two moves.

    `refinement` is its own answer at the last call.
    """

    denoised: Tensor
    noise: Tensor
    change: Tensor
    trend: Tensor
    detail: Tensor
    last_trend: Tensor
    refinement: Tensor


VIEWS = len(Views._fields)
# The network is told how these views agree, and answers with a gain on each, as a flux limiter would.
COMPARED = [Views._fields.index(name) for name in ("denoised", "noise", "trend", "last_trend", "refinement")]
AGREEMENTS = len(COMPARED) * (len(COMPARED) + 1)
# Below this share of its usual energy, a view counts as silent.
SILENCE = 0.02
# Unbounded, a gain grows with the view that it multiplies, and an unusual sample runs away.
MAX_GAIN = 2.0


def blurred(pictures: Tensor) -> Tensor:
    return functional.avg_pool2d(pictures, 3, 1, 1, count_include_pad=False)


def _pooled(pictures: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(pictures, [math.ceil(side / CONTEXT) for side in pictures.shape[2:]])  # type: ignore[arg-type]


def _enlarged(pooled: Tensor, size: torch.Size) -> Tensor:
    if pooled.shape[2:] == (1, 1):
        return pooled.expand(-1, -1, *size)
    return functional.interpolate(pooled, size, mode="bilinear")


def _agreements(views: list[Tensor]) -> Tensor:
    """The log-energy of each view and the cosine of each pair, over a pixel's neighbours and over its context."""
    count, pairs = len(views), [(i, j) for i in range(len(views)) for j in range(i)]
    factors = [(view, view) for view in views] + [(views[i], views[j]) for i, j in pairs]
    products = torch.stack([(left * right).mean(1) for left, right in factors], dim=3).movedim(3, 1)

    def described(means: Tensor) -> Tensor:
        sizes = (means[:, :count] + SILENCE).sqrt()
        norms = torch.stack([sizes[:, i] * sizes[:, j] for i, j in pairs], dim=1)
        return torch.cat([sizes.log(), 2 * means[:, count:] / norms], dim=1)

    return torch.cat([described(blurred(products)), _enlarged(described(_pooled(products)), products.shape[2:])], dim=1)


def layer_shapes(channels: int, width: int) -> list[tuple[int, ...]]:
    """Each convolution's kernel. Its bias follows it in the weights."""
    gated = [(2 * width, width, side, side) for _ in DILATIONS for side in (3, 1)]
    return [(width, VIEWS * channels + AGREEMENTS, 1, 1), *gated, (channels + len(COMPARED), width, 1, 1)]


def part_sizes(shapes: list[tuple[int, ...]]) -> list[int]:
    return [size for shape in shapes for size in (math.prod(shape), shape[0])]


def initial_layers(channels: int, width: int, generator: torch.Generator) -> list[Tensor]:
    """Every kernel starts as its centre and the output at zero; from random kernels the network memorises sooner."""
    parts, shapes = [], layer_shapes(channels, width)
    for gain, (outputs, inputs, side, _) in zip((*[1.7] * (len(shapes) - 1), 0), shapes):
        drawn = gain * (2 * torch.rand(outputs, inputs + 1, generator=generator) - 1) / inputs**0.5
        parts += [functional.pad(drawn[:, 1:, None, None], [side // 2] * 4), drawn[:, 0]]
    return [part.float().contiguous() for part in parts]


class Refiners(NamedTuple):
    """For each step, a row of `weights` and one of `scales`: each input channel's usual size, then the output's."""

    weights: Tensor
    scales: Tensor
    width: int = NARROW

    def to(self, device: torch.device) -> "Refiners":
        return Refiners(to_device(self.weights, device), to_device(self.scales, device), self.width)

    def __call__(self, index: int, views: Views) -> Tensor:
        channels, size = views.denoised.shape[1], views.denoised.shape[2:]
        shapes, scales = layer_shapes(channels, self.width), self.scales[index]
        parts = self.weights[index].split(part_sizes(shapes))
        first, *middle, last = zip((kernel.view(shape) for kernel, shape in zip(parts[::2], shapes)), parts[1::2])
        scaled = [view / scale for view, scale in zip(views, scales[:-1].view(VIEWS, channels, 1, 1))]
        compared = [scaled[place] for place in COMPARED]
        inputs = torch.cat([*scaled, _agreements([view.detach() for view in compared])], dim=1)
        hidden = functional.conv2d(inputs.contiguous(memory_format=torch.channels_last), *first)
        for dilation, near, far in zip(DILATIONS, middle[::2], middle[1::2]):
            context = _enlarged(functional.conv2d(_pooled(hidden), *far), size)
            local = functional.conv2d(hidden, *near, padding=dilation, dilation=dilation)
            hidden = hidden + functional.glu(local + context, dim=1)
        direct, gains = functional.conv2d(hidden, *last).contiguous().split([channels, len(compared)], dim=1)
        gains = MAX_GAIN * (gains / MAX_GAIN).tanh()
        return (direct + (gains[:, :, None] * torch.stack(compared, dim=1)).sum(1)) * scales[-1]
