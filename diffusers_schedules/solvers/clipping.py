"""Limits on the denoised estimate, for models that work on pixels."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Clip:
    """Clamp to ±`limit`, or with `ratio`, threshold dynamically (Saharia 2022) with `limit` as the largest scale."""

    limit: float
    ratio: float | None = None

    def __call__(self, x0: Tensor) -> Tensor:
        if self.ratio is None:
            return x0.clamp(-self.limit, self.limit)
        rows = x0.reshape(len(x0), -1)
        scale = rows.abs().quantile(self.ratio, dim=1, keepdim=True).clamp(1, self.limit)
        return (rows.clamp(-scale, scale) / scale).view(x0.shape)
