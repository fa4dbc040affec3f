"""Limits on the denoised estimate, for models that work on pixels or actions."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Clip:
    """Keeps the result within ±`bound`, and each estimate of x₀ within ±`limit`.

    With `ratio`, estimates are thresholded dynamically (Saharia 2022), with `limit` as the largest scale.
    """

    bound: float
    limit: float
    ratio: float | None = None

    def __call__(self, x0: Tensor) -> Tensor:
        if self.ratio is None:
            return x0.clamp(-self.limit, self.limit)
        rows = x0.reshape(len(x0), -1)
        scale = rows.abs().quantile(self.ratio, dim=1, keepdim=True).clamp(1, self.limit)
        return (rows.clamp(-scale, scale) / scale).view(x0.shape)

    def bounded(self, result: Tensor) -> Tensor:
        """A solver of higher order extrapolates, and so may leave the range of its estimates."""
        return result.clamp(-self.bound, self.bound)
