"""Which noise levels a training batch gets."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from diffusers_schedules.checks import check_number
from diffusers_schedules.schedules.base import Schedule
from diffusers_schedules.schedules.curves import EDMSchedule
from diffusers_schedules.schedules.modifiers import Modifier, Reweighted, Shifted, Truncated, finite_range


def uniform(count: int, generator: torch.Generator | None) -> Tensor:
    return torch.rand(count, generator=generator, dtype=torch.float64, device=generator.device if generator else "cpu")


def low_discrepancy(count: int, generator: torch.Generator | None = None) -> Tensor:
    """(u + i/count) mod 1: each is uniform, and together they cover [0, 1) evenly."""
    offset = uniform(1, generator)
    return (offset + torch.arange(count, dtype=offset.dtype, device=offset.device) / count) % 1


class NoiseSampler(nn.Module):
    """The schedule's own distribution, covered evenly by each batch. Subclasses change either part."""

    def quantiles(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Uniform numbers, one for each sample of a batch."""
        return low_discrepancy(count, generator)

    def distribution(self, schedule: Schedule) -> Schedule:
        """The curve that maps quantiles to log-SNR. A `Reweighted` one gets its importance correction."""
        return schedule

    def observe(self, bins: Tensor, losses: Tensor, last_of_step: bool) -> None:
        """Called after training on a `Reweighted` distribution, with each sample's uncorrected weighted loss."""


class IndependentSampler(NoiseSampler):
    """Independent draws, as in diffusers' scripts."""

    def quantiles(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        return uniform(count, generator)


class LogNormalSampler(NoiseSampler):
    """Normal ln σ (Karras 2022) in place of the schedule's distribution. It follows the schedule's resolution shift."""

    def __init__(self, mean: float = -1.2, std: float = 1.2) -> None:
        super().__init__()
        self.curve = EDMSchedule(1e-9, 1e9, mean, std)

    def distribution(self, schedule: Schedule) -> Schedule:
        return Truncated.within(Shifted(self.curve, schedule.log_snr_shift), *schedule.log_snr_range)


@dataclass(frozen=True)
class _LogitNormalTime(Modifier):
    mean: float
    std: float

    def curve(self, t: Tensor) -> Tensor:
        return self.base.curve(torch.sigmoid(self.mean + self.std * torch.special.ndtri(t)))

    def inverse(self, log_snr: Tensor) -> Tensor:
        return torch.special.ndtr((torch.logit(self.base.time(log_snr)) - self.mean) / self.std)


class LogitNormalSampler(NoiseSampler):
    """Normal logit(t) (Esser 2024) in place of uniform t."""

    def __init__(self, mean: float = 0.0, std: float = 1.0) -> None:
        super().__init__()
        check_number("mean", mean)
        check_number("std", std, above=0)
        self.mean, self.std = mean, std

    def distribution(self, schedule: Schedule) -> Schedule:
        return _LogitNormalTime(schedule, self.mean, self.std)


class AdaptiveSampler(NoiseSampler):
    """Draws in proportion to the running weighted loss, and divides by that density (Kingma & Gao 2023)."""

    BINS = 32
    # Keeps every bin's correction below a hundred.
    FLOOR = 0.01

    running: Tensor
    pending: Tensor

    def __init__(self, decay: float = 0.99) -> None:
        super().__init__()
        check_number("decay", decay, 0, 1)
        self.decay = decay
        # Rows: the sum of losses, and their count.
        self.register_buffer("running", torch.zeros(2, self.BINS))
        self.register_buffer("pending", torch.zeros(2, self.BINS), persistent=False)

    def distribution(self, schedule: Schedule) -> Schedule:
        noisy, clean = finite_range(schedule)
        total, count = self.running.double()
        overall = (total.sum() / count.sum().clamp(min=1e-9)).clamp(min=1e-30)
        # One imagined sample of average loss makes an unvisited bin average.
        gains = ((total / overall + 1) / (count + 1)).clamp(min=self.FLOOR)
        edges = torch.linspace(clean, noisy, self.BINS + 1, dtype=gains.dtype, device=gains.device)
        return Reweighted(schedule, edges, gains)

    def observe(self, bins: Tensor, losses: Tensor, last_of_step: bool) -> None:
        member = (bins[:, None] == torch.arange(self.BINS, device=bins.device)) & losses.isfinite()[:, None]
        seen = torch.stack([torch.where(member, losses[:, None], 0).sum(0), member.sum(0)]).to(self.pending)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(seen)
        self.pending += seen
        if last_of_step:
            self.running.mul_(self.decay).add_(self.pending)
            self.pending.zero_()
