"""The schedule interface, and its conversion to and from discrete betas."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from diffusers_schedules.checks import check_count, check_number

MAX_TRAIN_TIMESTEPS = 1_000_000
# Nichol & Dhariwal's cap, for a curve that ends in pure noise.
MAX_BETA = 0.999


def as_float64(values: object) -> Tensor:
    """Noise levels span thirty orders of magnitude, so curves work in float64 (on the CPU for Apple GPUs)."""
    if isinstance(values, Tensor):
        return (values.cpu() if values.is_mps else values).double()
    return torch.as_tensor(values, dtype=torch.float64)


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Only a copy to CUDA is safe without waiting for it: others may be read, or their source freed, too soon."""
    return values.to(device, non_blocking=device.type == "cuda")


def locate(x: Tensor, knots: Tensor) -> Tensor:
    """The interval of ascending `knots` that holds each x; the outer ones extend for ever."""
    return torch.bucketize(x.detach().contiguous(), knots[1:-1].detach().contiguous(), right=True)


def interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Piecewise-linear interpolation, differentiable in all three arguments."""
    left = locate(x, knots)
    return torch.lerp(values.take(left), values.take(left + 1), (x - knots.take(left)) / knots.diff().take(left))


def log_snr_of_log_alpha_bar(log_alpha_bar: Tensor) -> Tensor:
    return log_alpha_bar - torch.log(-torch.expm1(log_alpha_bar))


def resolution_shift(resolution: float | tuple[int, int] | list[int], base_resolution: float) -> float:
    """2 ln(base / resolution): larger images need more noise, because neighbouring pixels are redundant."""
    sides = resolution if isinstance(resolution, tuple | list) else (resolution,)
    if len(sides) not in (1, 2):
        raise ValueError(f"`resolution` is {resolution!r}; pass one number or (height, width).")
    for side in sides:
        check_number("resolution", side, above=0)
    check_number("base_resolution", base_resolution, above=0)
    return 2 * math.log(base_resolution / math.prod(sides) ** (1 / len(sides)))


class Schedule(ABC):
    """A strictly falling curve from time t in [0, 1] to log_snr = ln(α²/σ²).

    A subclass is a frozen dataclass that defines `curve`. It may replace the numerical `inverse` with a closed form.
    The public methods take numbers or tensors and return float64 tensors.
    """

    @abstractmethod
    def curve(self, t: Tensor) -> Tensor:
        """log-SNR at float64 times."""

    def inverse(self, log_snr: Tensor) -> Tensor:
        """Times of float64 log-SNRs inside the curve's range."""
        t = torch.full_like(log_snr, 0.5)
        for bit in range(2, 54):
            t = t + torch.sign(self.curve(t) - log_snr) * 0.5**bit
        return t

    def log_snr(self, t: object) -> Tensor:
        """ln(α²/σ²) at time t."""
        return self.curve(as_float64(t))

    def snr(self, t: object) -> Tensor:
        """α²/σ² at time t."""
        return self.log_snr(t).exp()

    def alpha_bar(self, t: object) -> Tensor:
        """ᾱ = α² of the variance-preserving process at time t."""
        return self.log_snr(t).sigmoid()

    def time(self, log_snr: object) -> Tensor:
        """The inverse of `log_snr`; levels beyond the curve's range give 0 or 1."""
        return self.inverse(as_float64(log_snr).clamp(*self.log_snr_range)).clamp(0, 1)

    def derivative(self, t: object) -> Tensor:
        """d log_snr / dt."""
        with torch.inference_mode(False), torch.enable_grad():
            time = as_float64(t).detach().clone().requires_grad_()
            return torch.autograd.grad(self.curve(time).sum(), time)[0]

    def density(self, log_snr: object) -> Tensor:
        """The probability density of log-SNR when t is uniform."""
        return -1 / self.derivative(self.time(log_snr))

    @cached_property
    def log_snr_range(self) -> tuple[float, float]:
        """log-SNR at the noisy end and at the clean end. Either may be infinite."""
        noisy, clean = self.log_snr([1.0, 0.0]).tolist()
        return noisy, clean

    @property
    def log_snr_shift(self) -> float:
        """How far a resolution shift has moved this curve; sampling grids follow it."""
        return 0.0

    def betas(self, num_steps: int) -> Tensor:
        """The discrete betas whose step k has the noise level that `on_steps` gives timestep k."""
        check_count("num_steps", num_steps, 2, MAX_TRAIN_TIMESTEPS)
        first = 1 / num_steps if self.log_snr_range[1] == math.inf else 0.0
        log_alpha_bar = logsigmoid(self.curve(torch.linspace(first, 1, num_steps, dtype=torch.float64)))
        betas = -torch.expm1(log_alpha_bar.diff(prepend=log_alpha_bar.new_zeros(1)))
        return betas.clamp(max=MAX_BETA) if self.log_snr_range[0] == -math.inf and first else betas

    def on_steps(self, num_steps: int) -> "Schedule":
        """The curve over timesteps 0 … num_steps − 1, of which even the first has some noise.

        A curve that starts noise-free is a discrete chain in its paper, and becomes that chain's table.
        """
        return self if self.log_snr_range[1] < math.inf else BetaTable(self.betas(num_steps))

    def check_monotone(self) -> None:
        values = self.curve(torch.linspace(0, 1, 513, dtype=torch.float64))
        if not (values.diff() < 0).all():
            raise ValueError(
                f"`schedule` {type(self).__name__} is not monotone: make its log-SNR fall strictly, without NaN, "
                "from t = 0 (clean) to t = 1 (noisy)."
            )


@dataclass(frozen=True)
class BetaTable(Schedule):
    """Discrete betas as a curve: step k of T lies at t = k/(T − 1), and log-SNR is linear between steps."""

    values: Sequence[float] | Tensor = field(repr=False)

    def __post_init__(self) -> None:
        betas = as_float64(self.values).detach().cpu()
        if betas.ndim != 1 or not 2 <= len(betas) <= MAX_TRAIN_TIMESTEPS:
            raise ValueError(f"`betas` has shape {tuple(betas.shape)}; pass 2 to {MAX_TRAIN_TIMESTEPS:,} numbers.")
        outside = betas[~((betas > 0) & (betas < 1))]
        if len(outside):
            raise ValueError(
                f"`betas` holds {outside[0].item()}; keep every beta strictly between 0 and 1. "
                "To end in pure noise, pass `rescale_betas_zero_snr=True`."
            )
        object.__setattr__(self, "values", tuple(betas.tolist()))
        self._tables[betas.device] = log_snr_of_log_alpha_bar(torch.log1p(-betas).cumsum(0))

    @cached_property
    def _tables(self) -> dict[torch.device, Tensor]:
        return {}

    def _table(self, device: torch.device) -> Tensor:
        if device not in self._tables:
            with torch.inference_mode(False):
                self._tables[device] = to_device(self._tables[torch.device("cpu")], device)
        return self._tables[device]

    def curve(self, t: Tensor) -> Tensor:
        table = self._table(t.device)
        position = t * (len(table) - 1)
        left = position.long().clamp(0, len(table) - 2)
        return torch.lerp(table.take(left), table.take(left + 1), position - left)

    def inverse(self, log_snr: Tensor) -> Tensor:
        table = self._table(log_snr.device)
        return interpolate(-log_snr, -table, torch.linspace(0, 1, len(table), dtype=table.dtype, device=table.device))
