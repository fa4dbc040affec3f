"""A small mixture of Gaussians with diagonal covariances."""

from typing import NamedTuple

import torch
from torch import Tensor

COMPONENTS, ROUNDS = 8, 50
# As a share of each axis's variance. It keeps the denoiser smooth, also where there are only a few points.
NARROWEST = 0.02


class Mixture(NamedTuple):
    """`weights[component]`, and `means` and `variances` of shape (component, axis)."""

    weights: Tensor
    means: Tensor
    variances: Tensor

    @staticmethod
    def fit(points: Tensor) -> "Mixture":
        """Expectation maximisation, from equal slices along the widest axis."""
        count, spread = min(COMPONENTS, len(points)), points.var(0, correction=0)
        ranks = points[:, spread.argmax()].argsort(stable=True).argsort()
        shares = torch.nn.functional.one_hot(ranks * count // len(points)).to(points)
        for _ in range(ROUNDS):
            sizes = shares.sum(0)[:, None] + 1e-9
            means = shares.T @ points / sizes
            variances = (shares.T @ points.square() / sizes - means.square()).maximum(NARROWEST * spread + 1e-12)
            mixture = Mixture(sizes[:, 0] / sizes.sum(), means, variances)
            shares = mixture._shares(points[:, None] - means, variances)
        return mixture

    def _shares(self, offsets: Tensor, variances: Tensor) -> Tensor:
        return (self.weights.log() - (offsets.square() / variances + variances.log()).sum(-1) / 2).softmax(1)

    def denoised(self, noisy: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The exact estimates of x₀ and ε from rows of a·x₀ + b·ε. `a` and `b` have shape (1 or rows, 1, 1)."""
        offsets, variances = noisy[:, None] - a * self.means, a * a * self.variances + b * b
        shares, pulls = self._shares(offsets, variances)[:, :, None], offsets / variances
        return (shares * (self.means + a * self.variances * pulls)).sum(1), (shares * b * pulls).sum(1)
