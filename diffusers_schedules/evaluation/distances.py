"""Distances between two sets of feature vectors."""

import torch
from torch import Tensor

BLOCK = 1024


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
