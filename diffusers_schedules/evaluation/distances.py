"""Distances between two sets of images: in their features, and in their colours."""

import torch
from torch import Tensor

BLOCK = 1024
# On [−1, 1].
LEVEL = 2 / 255


def _covariance_root(features: Tensor) -> Tensor:
    """R with RᵀR equal to the covariance. It stays exact with fewer samples than features."""
    return torch.linalg.qr(features - features.mean(0), mode="r").R / (len(features) - 1) ** 0.5


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """The squared 2-Wasserstein distance between Gaussians fitted to the two sets (Heusel 2017)."""
    first, second = first.double(), second.double()
    a, b = _covariance_root(first), _covariance_root(second)
    overlap = torch.linalg.svdvals(a @ b.T).sum()
    return float((first.mean(0) - second.mean(0)).square().sum() + a.square().sum() + b.square().sum() - 2 * overlap)


def _kernel(products: Tensor, dimensions: int) -> Tensor:
    return (products / dimensions + 1) ** 3


def _kernel_sum(first: Tensor, second: Tensor) -> float:
    pairs = ((a, b) for a in first.split(BLOCK) for b in second.split(BLOCK))
    return sum(float(_kernel(a @ b.T, a.shape[1]).sum()) for a, b in pairs)


def _mean_within(features: Tensor) -> float:
    diagonal = float(_kernel(features.square().sum(1), features.shape[1]).sum())
    return (_kernel_sum(features, features) - diagonal) / (len(features) * (len(features) - 1))


def kernel_distance(first: Tensor, second: Tensor) -> float:
    """The unbiased squared MMD with a cubic kernel (Bińkowski 2018); it is about 0 for equal distributions."""
    first, second = first.double(), second.double()
    return _mean_within(first) + _mean_within(second) - 2 * _kernel_sum(first, second) / (len(first) * len(second))


def colour_errors(samples: Tensor, real: Tensor) -> dict[str, list[float]]:
    """How the images' mean colours differ, by channel, from (N, C, H, W) on [−1, 1] or their (N, C) means.

    "mean_colour_gap" is the samples' mean less the data's, in levels of 255. "colour_spread_ratio" is the standard
    deviation of the samples' mean colours over the data's. A spread under one level counts as one level, so that data
    of a single colour gives 1 for samples that match it.
    """
    ours, theirs = (images.reshape(*images.shape[:2], -1).mean(2).cpu().double() for images in (samples, real))
    if ours.shape[1] != theirs.shape[1] or min(len(ours), len(theirs)) < 2:
        raise ValueError(
            "Colours need two or more images on each side, with the same channels; "
            f"got {tuple(samples.shape)} and {tuple(real.shape)}."
        )
    return {
        "mean_colour_gap": ((ours.mean(0) - theirs.mean(0)) / LEVEL).tolist(),
        "colour_spread_ratio": (ours.std(0).clamp(min=LEVEL) / theirs.std(0).clamp(min=LEVEL)).tolist(),
    }
