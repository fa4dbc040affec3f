"""Where a sampler's steps go."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.checks import check_number
from diffusers_schedules.schedules.base import Schedule
from diffusers_schedules.schedules.modifiers import LOG_SNR_FLOOR

# σ/α = 160. Pure noise is a sound start there, and beyond it an epsilon model's error swamps its estimate of x₀.
NOISY_ENOUGH = -2 * math.log(160)


class Span(NamedTuple):
    """The log-SNR range to cover, of which `noisy` may be −∞, and the scheduler's schedule."""

    noisy: float
    clean: float
    schedule: Schedule

    @property
    def shift(self) -> float:
        """The resolution shift, if it adds noise."""
        return min(self.schedule.log_snr_shift, 0.0)

    def capped(self, floor: float) -> float:
        """The noisy end, or `floor` (moved by the shift) where that is cleaner and still inside the range."""
        return max(self.noisy, min(floor + self.shift, self.clean - 10))


def _even(first: float, last: float, count: int) -> Tensor:
    return torch.linspace(first, last, count, dtype=torch.float64)


@dataclass(frozen=True)
class Grid(ABC):
    """A subclass is a frozen dataclass that defines `levels`."""

    @abstractmethod
    def levels(self, count: int, span: Span) -> Tensor:
        """`count` rising float64 log-SNRs. The scheduler moves the first to `span.noisy`, and adds the clean end."""


@dataclass(frozen=True)
class AutoGrid(Grid):
    """Even in u, with σ = `middle`·(u/(1 − u))^`spread`: few steps stay at high noise, and more reach further down.

    `reach` is the length of the final step, in steps.
    """

    middle: float = 3.5
    spread: float = 2.0
    reach: float | None = None

    def __post_init__(self) -> None:
        check_number("middle", self.middle, above=0)
        check_number("spread", self.spread, above=0)
        check_number("reach", 1 if self.reach is None else self.reach, above=0)

    def levels(self, count: int, span: Span) -> Tensor:
        centre, width, noisy = -2 * math.log(self.middle), 2 * self.spread, span.capped(NOISY_ENOUGH)
        # A shift moves the noisy end alone: however large the image, its finest detail forms at the same levels.
        shift = max(span.shift, (noisy - span.clean) / 2)
        first, floor = (1 / (1 + math.exp((end - centre) / width)) for end in (noisy - shift, span.clean))
        # A short run does better to spend its calls higher up, and leap at the end.
        reach = self.reach or 1 + 3 / max(count, 4)
        last = max(floor, first * reach / (count - 1 + reach))
        return centre - width * torch.logit(_even(first, last, count)) + _even(shift, 0, count)


@dataclass(frozen=True)
class ScheduleGrid(Grid):
    """Even in the schedule's own time, with a last step as long as the others, like diffusers' "trailing"."""

    def levels(self, count: int, span: Span) -> Tensor:
        first, floor = span.schedule.time([span.noisy, span.clean]).tolist()
        return span.schedule.curve(_even(first, floor, count + 1)[:-1])


@dataclass(frozen=True)
class LogSNRGrid(Grid):
    """Even in log-SNR."""

    def levels(self, count: int, span: Span) -> Tensor:
        return _even(span.capped(LOG_SNR_FLOOR), span.clean, count)


@dataclass(frozen=True)
class KarrasGrid(Grid):
    """Even in σ^(1/`rho`) (Karras 2022)."""

    rho: float = 7.0

    def __post_init__(self) -> None:
        check_number("rho", self.rho, above=0)

    def levels(self, count: int, span: Span) -> Tensor:
        first, last = (math.exp(-end / 2 / self.rho) for end in (span.capped(NOISY_ENOUGH), span.clean))
        return -2 * self.rho * _even(first, last, count).log()
