"""The fixed schedules of the literature."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from diffusers_schedules.checks import check_below, check_count, check_number
from diffusers_schedules.schedules.base import (
    MAX_TRAIN_TIMESTEPS,
    Schedule,
    as_float64,
    log_snr_of_log_alpha_bar,
    resolution_shift,
)


@dataclass(frozen=True)
class LinearSchedule(Schedule):
    """β rises evenly over a chain of `steps` steps (Ho 2020); in continuous time ᾱ = exp(−∫β)."""

    beta_start: float = 1e-4
    beta_end: float = 0.02
    steps: int = 1000

    _power = 1

    def __post_init__(self) -> None:
        check_number("beta_start", self.beta_start, 0, 1)
        check_number("beta_end", self.beta_end, 0, 1)
        check_below("beta_start", self.beta_start, "beta_end", self.beta_end)
        check_count("steps", self.steps)

    def _root_beta(self, t: Tensor | float) -> Tensor:
        start, end = self.beta_start ** (1 / self._power), self.beta_end ** (1 / self._power)
        return start + (end - start) * as_float64(t)

    def curve(self, t: Tensor) -> Tensor:
        start, now = float(self._root_beta(0)), self._root_beta(t)
        mean_beta = sum(start**k * now ** (self._power - k) for k in range(self._power + 1)) / (self._power + 1)
        return log_snr_of_log_alpha_bar(-self.steps * t * mean_beta)

    def betas(self, num_steps: int) -> Tensor:
        check_count("num_steps", num_steps, math.floor(self.steps * self.beta_end) + 2, MAX_TRAIN_TIMESTEPS)
        t = torch.linspace(0, 1, num_steps, dtype=torch.float64)
        return self._root_beta(t) ** self._power * (self.steps / num_steps)


@dataclass(frozen=True)
class ScaledLinearSchedule(LinearSchedule):
    """√β rises evenly, as in Stable Diffusion (Rombach 2022)."""

    beta_start: float = 0.00085
    beta_end: float = 0.012

    _power = 2


@dataclass(frozen=True)
class CosineSchedule(Schedule):
    """ᾱ ∝ cos²(π/2 · (t + s)/(1 + s)) (Nichol & Dhariwal 2021). The offset s acts at the clean end only."""

    offset: float = 0.008

    def __post_init__(self) -> None:
        check_number("offset", self.offset, 0, 1)

    def curve(self, t: Tensor) -> Tensor:
        # Written with sines so that both ends are exactly infinite.
        rate = math.pi / 2 / (1 + self.offset)
        noise = torch.sin(rate * t) * torch.sin(rate * (t + 2 * self.offset))
        return 2 * torch.sin(rate * (1 - t)).log() - noise.log()


@dataclass(frozen=True)
class ShiftedCosineSchedule(Schedule):
    """−2 ln tan(a + t(b − a)) + 2 ln(base/resolution), whose unshifted ends are ±`limit` (Hoogeboom 2023)."""

    resolution: float | tuple[int, int] = 64
    base_resolution: float = 64
    limit: float = 15.0

    def __post_init__(self) -> None:
        resolution_shift(self.resolution, self.base_resolution)
        check_number("limit", self.limit, 0, 40)

    @cached_property
    def log_snr_shift(self) -> float:
        return resolution_shift(self.resolution, self.base_resolution)

    @cached_property
    def _angles(self) -> tuple[float, float]:
        first = math.atan(math.exp(-self.limit / 2))
        return first, math.pi / 2 - 2 * first

    def curve(self, t: Tensor) -> Tensor:
        first, span = self._angles
        return torch.rsub(torch.tan(first + span * t).log(), self.log_snr_shift, alpha=2)

    def inverse(self, log_snr: Tensor) -> Tensor:
        first, span = self._angles
        return (torch.atan(torch.exp((self.log_snr_shift - log_snr) / 2)) - first) / span


@dataclass(frozen=True)
class InterpolatedCosineSchedule(Schedule):
    """t · (cosine shifted to `low_base`) + (1 − t) · (cosine shifted to `high_base`) (Hoogeboom 2023)."""

    resolution: float | tuple[int, int] = 512
    low_base: float = 32
    high_base: float = 256

    def __post_init__(self) -> None:
        for name in ("low_base", "high_base"):
            check_number(name, getattr(self, name), above=0)
        check_below("low_base", self.low_base, "high_base", self.high_base)
        resolution_shift(self.resolution, self.low_base)

    @property
    def log_snr_shift(self) -> float:
        return resolution_shift(self.resolution, math.sqrt(self.low_base * self.high_base))

    def curve(self, t: Tensor) -> Tensor:
        high = ShiftedCosineSchedule(self.resolution, self.high_base)
        return high.curve(t) + t * resolution_shift(self.high_base, self.low_base)


@dataclass(frozen=True)
class SigmaRange(Schedule):
    """A schedule between two values of σ/α."""

    sigma_min: float = 0.01
    sigma_max: float = 50.0

    def __post_init__(self) -> None:
        check_number("sigma_min", self.sigma_min, above=0)
        check_number("sigma_max", self.sigma_max, above=0)
        check_below("sigma_min", self.sigma_min, "sigma_max", self.sigma_max)

    @cached_property
    def log_snr_range(self) -> tuple[float, float]:
        return -2 * math.log(self.sigma_max), -2 * math.log(self.sigma_min)


@dataclass(frozen=True)
class GeometricSchedule(SigmaRange):
    """σ = σ_min (σ_max/σ_min)^t, so log-SNR is linear in t (Song & Ermon 2019)."""

    def curve(self, t: Tensor) -> Tensor:
        noisy, clean = self.log_snr_range
        return clean + (noisy - clean) * t

    def inverse(self, log_snr: Tensor) -> Tensor:
        noisy, clean = self.log_snr_range
        return (log_snr - clean) / (noisy - clean)


@dataclass(frozen=True)
class EDMSchedule(SigmaRange):
    """ln σ is normal with this mean and deviation, cut off at σ_min and σ_max (Karras 2022)."""

    sigma_min: float = 0.002
    sigma_max: float = 80.0
    mean: float = -1.2
    std: float = 1.2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("mean", self.mean)
        check_number("std", self.std, above=0)

    def _quantile(self, log_snr: Tensor) -> Tensor:
        # Beyond seven deviations float64 can no longer tell the quantile from 1.
        return torch.special.ndtr(((-log_snr / 2 - self.mean) / self.std).clamp(-7, 7))

    @cached_property
    def _quantile_range(self) -> list[float]:
        return self._quantile(as_float64(self.log_snr_range)).tolist()

    def curve(self, t: Tensor) -> Tensor:
        noisy, clean = self._quantile_range
        return -2 * (self.mean + self.std * torch.special.ndtri(clean + (noisy - clean) * t))

    def inverse(self, log_snr: Tensor) -> Tensor:
        noisy, clean = self._quantile_range
        return (self._quantile(log_snr) - clean) / (noisy - clean)


@dataclass(frozen=True)
class SigmoidSchedule(Schedule):
    """ᾱ is a sigmoid of t over [start, end], rescaled to run from 1 to 0 (Jabri 2022)."""

    start: float = -3.0
    end: float = 3.0
    temperature: float = 1.0

    def __post_init__(self) -> None:
        check_number("start", self.start)
        check_number("end", self.end)
        check_number("temperature", self.temperature, above=0)
        check_below("start", self.start, "end", self.end)

    def curve(self, t: Tensor) -> Tensor:
        # sigmoid(b) − sigmoid(a) = sinh((b − a)/2) / (2 cosh(a/2) cosh(b/2)), which is exact at both ends.
        start, end = self.start / self.temperature / 2, self.end / self.temperature / 2
        odds = torch.sinh((end - start) * (1 - t)) / torch.sinh((end - start) * t)
        return odds.log() + math.log(math.cosh(start) / math.cosh(end))


@dataclass(frozen=True)
class LaplaceSchedule(Schedule):
    """log-SNR is Laplace-distributed (Hang 2024), cut off `limit` on either side of `location`."""

    location: float = 0.0
    scale: float = 0.5
    limit: float = 10.0

    def __post_init__(self) -> None:
        check_number("location", self.location)
        check_number("scale", self.scale, above=0)
        check_number("limit", self.limit, above=0)

    def curve(self, t: Tensor) -> Tensor:
        side = torch.where(t < 0.5, 1.0, -1.0).to(t.dtype)
        cut = math.exp(-self.limit / self.scale)
        tail = cut + (1 - cut) * 2 * torch.where(t < 0.5, t, 1 - t)
        return self.location - self.scale * side * tail.log()

    def inverse(self, log_snr: Tensor) -> Tensor:
        cut = math.exp(-self.limit / self.scale)
        half = (torch.exp(-(log_snr - self.location).abs() / self.scale) - cut) / (1 - cut) / 2
        return torch.where(log_snr > self.location, half, 1 - half)


@dataclass(frozen=True)
class FlowSchedule(Schedule):
    """The straight path of flow matching: the noise's share σ runs evenly from `sigma_min` to 1."""

    sigma_min: float = 0.001

    def __post_init__(self) -> None:
        check_number("sigma_min", self.sigma_min, 0, 1)

    def curve(self, t: Tensor) -> Tensor:
        return 2 * torch.logit((1 - self.sigma_min) * (1 - t))

    def inverse(self, log_snr: Tensor) -> Tensor:
        return 1 - torch.sigmoid(log_snr / 2) / (1 - self.sigma_min)
