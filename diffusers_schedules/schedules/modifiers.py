"""Schedules made from other schedules."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from diffusers_schedules.checks import check_number
from diffusers_schedules.schedules.base import Schedule, as_float64, interpolate, locate, resolution_shift

# Stands in for zero SNR wherever a level must be finite; the signal is then 1/20,000 of the noise.
LOG_SNR_FLOOR = -20.0


@dataclass(frozen=True)
class Modifier(Schedule):
    base: Schedule

    @property
    def log_snr_shift(self) -> float:
        return self.base.log_snr_shift

    def on_steps(self, num_steps: int) -> Schedule:
        return replace(self, base=self.base.on_steps(num_steps))


@dataclass(frozen=True)
class Shifted(Modifier):
    """Any curve moved by a constant in log-SNR; a negative `shift` adds noise. Flow's shift s is −2 ln s."""

    shift: float

    def __post_init__(self) -> None:
        check_number("shift", self.shift)

    @classmethod
    def to_resolution(cls, base: Schedule, resolution: float | tuple[int, int], base_resolution: float) -> "Shifted":
        """`base`, which suits images of `base_resolution`, moved to suit `resolution` (Hoogeboom 2023)."""
        return cls(base, resolution_shift(resolution, base_resolution))

    @property
    def log_snr_shift(self) -> float:
        return self.base.log_snr_shift + self.shift

    def curve(self, t: Tensor) -> Tensor:
        return self.base.curve(t) + self.shift

    def inverse(self, log_snr: Tensor) -> Tensor:
        return self.base.time(log_snr - self.shift)


@dataclass(frozen=True)
class Stretched(Modifier):
    """Any curve with its noisy end moved by `shift` in log-SNR, log-SNR 0 by half of that, and its clean end hardly.

    A large picture's layout is settled at more noise than a small one's, but its finest detail is not.
    """

    shift: float

    def __post_init__(self) -> None:
        check_number("shift", self.shift, 2 * LOG_SNR_FLOOR, -2 * LOG_SNR_FLOOR)

    @property
    def log_snr_shift(self) -> float:
        return self.base.log_snr_shift + self.shift

    def curve(self, t: Tensor) -> Tensor:
        log_snr, factor = self.base.curve(t), math.exp(self.shift / 2)
        return log_snr + 2 * (factor + (1 - factor) * torch.sigmoid(log_snr / 2 + self.shift / 4)).log()

    def inverse(self, log_snr: Tensor) -> Tensor:
        # The positive root of a quadratic in √SNR, in a form that holds at both infinities.
        quarter = log_snr / 4 + self.shift / 8
        root = quarter + torch.asinh((quarter.exp() - (self.shift / 2 - quarter).exp()) / 2)
        return self.base.time(2 * root - self.shift / 2)


@dataclass(frozen=True)
class ZeroTerminalSNR(Modifier):
    """A variance-preserving curve with √ᾱ rescaled linearly so that it ends at 0 (Lin 2023)."""

    @cached_property
    def _end_and_gain(self) -> tuple[float, float]:
        end, start = as_float64(self.base.log_snr_range).sigmoid().sqrt().tolist()
        return end, start / (start - end)

    def curve(self, t: Tensor) -> Tensor:
        end, gain = self._end_and_gain
        alpha = (self.base.curve(t).sigmoid().sqrt() - end) * gain
        return torch.logit(alpha.square() * (t < 1))

    def inverse(self, log_snr: Tensor) -> Tensor:
        end, gain = self._end_and_gain
        t = self.base.time(torch.logit((log_snr.sigmoid().sqrt() / gain + end).square().clamp(max=1)))
        return t.masked_fill(log_snr == -math.inf, 1.0)


@dataclass(frozen=True)
class Truncated(Modifier):
    """The part of a curve between two of its times, stretched over [0, 1]."""

    first: float
    last: float

    @staticmethod
    def within(base: Schedule, noisy: float, clean: float) -> Schedule:
        """The part of `base` whose log-SNR lies in [noisy, clean]."""
        if noisy <= base.log_snr_range[0] and base.log_snr_range[1] <= clean:
            return base
        last, first = base.time([noisy, clean]).tolist()
        if not first < last:
            raise ValueError(
                f"`schedule` covers log-SNR {base.log_snr_range}, but the model knows {noisy, clean}; "
                "choose a schedule that overlaps it."
            )
        return Truncated(base, first, last)

    def curve(self, t: Tensor) -> Tensor:
        return self.base.curve(self.first + (self.last - self.first) * t)

    def inverse(self, log_snr: Tensor) -> Tensor:
        return (self.base.time(log_snr) - self.first) / (self.last - self.first)


@dataclass(frozen=True, eq=False)
class Reweighted(Modifier):
    """`base` with its density multiplied by a positive gain in each of some bins of log-SNR.

    `edges` falls from the clean end to the noisy end. The curve is monotone whatever the gains are.
    """

    edges: Tensor
    gains: Tensor

    @cached_property
    def _knots(self) -> tuple[Tensor, Tensor]:
        base_times = self.base.time(self.edges)
        mass = torch.nn.functional.pad((base_times.diff() * self.gains).cumsum(0), (1, 0))
        return mass / mass[-1], base_times

    def curve(self, t: Tensor) -> Tensor:
        times, base_times = (knots.to(t.device) for knots in self._knots)
        return self.base.curve(interpolate(t, times, base_times))

    def inverse(self, log_snr: Tensor) -> Tensor:
        times, base_times = (knots.to(log_snr.device) for knots in self._knots)
        return interpolate(self.base.time(log_snr), base_times, times)

    def bin_of(self, log_snr: Tensor) -> Tensor:
        return locate(-log_snr, -self.edges.to(log_snr.device))

    def importance(self, log_snr: Tensor) -> Tensor:
        """The density of `base` over this curve's density."""
        times, base_times = self._knots
        return (base_times.diff() / times.diff()).to(log_snr.device).take(self.bin_of(log_snr))


def finite_range(schedule: Schedule) -> tuple[float, float]:
    noisy, clean = schedule.log_snr_range
    return max(noisy, LOG_SNR_FLOOR + schedule.log_snr_shift), clean
