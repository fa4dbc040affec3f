"""A very small convolutional network that corrects what a linear step cannot, such as grain in flat areas."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from diffusers_schedules.schedules.base import to_device

# The number of sample-shaped inputs.
VIEWS = 5
WIDTH = 16
DILATIONS = (1, 2, 4)
# Each layer also sees the mean over about this many pixels a side, so crops of that size can train it.
CONTEXT = 32


def blurred(images: Tensor) -> Tensor:
    return functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)


def layer_shapes(channels: int) -> list[tuple[int, ...]]:
    """Each convolution's kernel. Its bias follows it in the stored weights."""
    gated = [(2 * WIDTH, WIDTH, side, side) for _ in DILATIONS for side in (3, 1)]
    return [(WIDTH, VIEWS * channels, 1, 1), *gated, (channels, WIDTH, 1, 1)]


def part_sizes(channels: int) -> list[int]:
    return [size for shape in layer_shapes(channels) for size in (math.prod(shape), shape[0])]


@dataclass(frozen=True)
class Refiner:
    """`weights` is every layer end to end. `scales` is the typical size of each input channel, then the output's."""

    weights: Tensor
    scales: Tensor

    def to(self, device: torch.device) -> "Refiner":
        return Refiner(to_device(self.weights, device), to_device(self.scales, device))

    def __call__(self, views: Tensor) -> Tensor:
        """(N, VIEWS · channels, height, width) to a correction of (N, channels, height, width)."""
        channels, size = views.shape[1] // VIEWS, views.shape[2:]
        parts = self.weights.split(part_sizes(channels))
        kernels = (kernel.view(shape) for kernel, shape in zip(parts[::2], layer_shapes(channels)))
        first, *middle, last = zip(kernels, parts[1::2])
        tiles = (math.ceil(size[0] / CONTEXT), math.ceil(size[1] / CONTEXT))
        with torch.autocast(views.device.type, enabled=False):
            hidden = functional.conv2d(views / self.scales[:-1, None, None], *first)
            for dilation, near, far in zip(DILATIONS, middle[::2], middle[1::2]):
                context = functional.conv2d(functional.adaptive_avg_pool2d(hidden, tiles), *far)
                if tiles != (1, 1):
                    context = functional.interpolate(context, size, mode="bilinear")
                local = functional.conv2d(hidden, *near, padding=dilation, dilation=dilation)
                hidden = hidden + functional.glu(local + context, dim=1)
            return functional.conv2d(hidden, *last) * self.scales[-1]
