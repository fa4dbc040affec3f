"""A schedule and a loss callback, as a package of their own."""

from dataclasses import dataclass

from torch import Tensor

import diffusers_schedules as ds


@dataclass(frozen=True)
class PowerSchedule(ds.Schedule):
    """log-SNR falls from `limit` to -`limit` as a power of t."""

    power: float = 0.7
    limit: float = 10.0

    def curve(self, t: Tensor) -> Tensor:
        return self.limit * (1 - 2 * t**self.power)


@dataclass(frozen=True)
class TruncatedSNRCallback(ds.LossCallback):
    """max(SNR, 1) (Salimans & Ho 2022)."""

    def x0_weight(self, snr: Tensor) -> Tensor:
        return snr.clamp(min=1)
