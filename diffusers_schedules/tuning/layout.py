"""How samples of any kind map to a batch of pictures, in which a tuned sampler does its work."""

import math
from typing import Literal, NamedTuple

from torch import Tensor
from torch.nn import functional

Size = tuple[int, int, int]


class Layout(NamedTuple):
    """Samples of `shape` are pictures of (channels, height, width) `size`, one for each frame.

    "tokens" are square patches, row by row, as in Flux. What has no known grid is "flat": a single row of numbers.
    """

    shape: tuple[int, ...]
    size: Size
    kind: Literal["frames", "channels first", "tokens", "flat"]

    @staticmethod
    def of(shape: tuple[int, ...], latent_size: Size | None) -> "Layout":
        """`latent_size` is that of one frame in the pipeline's autoencoder, which tokens and videos do not show."""
        if len(shape) == 4 and (latent_size is None or shape[0] == latent_size[0]):
            return Layout(shape, (shape[0], shape[2], shape[3]), "channels first")
        if len(shape) in (3, 4):
            return Layout(shape, (shape[-3], shape[-2], shape[-1]), "frames")
        if len(shape) == 2 and latent_size:
            channels, patch = latent_size[0], math.isqrt(shape[1] // latent_size[0])
            if channels * patch**2 == shape[1]:
                rows, columns = latent_size[1] // patch, latent_size[2] // patch
                if rows * columns and shape[0] % (rows * columns) == 0:
                    return Layout(shape, (channels, rows * patch, columns * patch), "tokens")
        return Layout(shape, (1, 1, math.prod(shape)), "flat")

    @property
    def patch(self) -> int:
        return math.isqrt(self.shape[1] // self.size[0])

    def pictures(self, samples: Tensor) -> Tensor:
        if self.kind == "tokens":
            grid = samples.reshape(-1, self.size[1] // self.patch, self.size[2] // self.patch, self.shape[1])
            return functional.pixel_shuffle(grid.movedim(3, 1), self.patch)
        return (samples.transpose(1, 2) if self.kind == "channels first" else samples).reshape(-1, *self.size)

    def samples(self, pictures: Tensor) -> Tensor:
        if self.kind == "tokens":
            pictures = functional.pixel_unshuffle(pictures, self.patch).movedim(1, 3)
        elif self.kind == "channels first":
            pictures = pictures.unflatten(0, (-1, self.shape[1])).transpose(1, 2)
        return pictures.reshape(-1, *self.shape).contiguous()
