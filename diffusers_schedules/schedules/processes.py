"""How a noise level becomes x = α·x₀ + σ·ε, and the Markov chain and SDE that follow."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import Schedule, as_float64


def unit_alpha_sigma(log_snr: Tensor) -> tuple[Tensor, Tensor]:
    """(α, σ) with α² + σ² = 1. Every process is a multiple of it, and it is finite at both infinite ends."""
    return log_snr.sigmoid().sqrt(), (-log_snr).sigmoid().sqrt()


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """One value for each sample, shaped to broadcast over `like` in at least float32."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    return values.to(like.device, dtype).view(values.shape + (1,) * (like.ndim - values.ndim))


def mix(x_scale: Tensor, x: Tensor, y_scale: Tensor, y: Tensor) -> Tensor:
    """x_scale·x + y_scale·y for each sample, in at least float32."""
    return (per_sample(x_scale, x) * x).addcmul_(per_sample(y_scale, x), y)


class Process(ABC):
    """A rule for the overall scale of x at each log-SNR."""

    @abstractmethod
    def rescale(self, alpha: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        """This process's (α, σ), given the unit pair."""

    def alpha_sigma(self, log_snr: object) -> tuple[Tensor, Tensor]:
        """The scales of signal and noise."""
        return self.rescale(*unit_alpha_sigma(as_float64(log_snr)))

    def marginal(self, x0: Tensor, log_snr: object) -> tuple[Tensor, Tensor]:
        """Mean and standard deviation of x given x₀."""
        alpha, sigma = self.alpha_sigma(log_snr)
        return per_sample(alpha, x0) * x0, per_sample(sigma, x0)

    def transition(self, log_snr: object, noisier_log_snr: object) -> tuple[Tensor, Tensor]:
        """(scale, deviation) of the forward kernel: noisier x = scale·x + deviation·ε."""
        alpha, _ = self.alpha_sigma(log_snr)
        next_alpha, next_sigma = self.alpha_sigma(noisier_log_snr)
        return next_alpha / alpha, next_sigma * (-torch.expm1(as_float64(noisier_log_snr) - as_float64(log_snr))).sqrt()

    def drift_diffusion(self, schedule: Schedule, t: object) -> tuple[Tensor, Tensor]:
        """(f, g) of the forward SDE dx = f·x dt + g dw: f = d ln α/dt and g² = −σ² · d log_snr/dt."""
        with torch.enable_grad():
            log_snr = schedule.log_snr(t).detach().requires_grad_()
            alpha, sigma = self.alpha_sigma(log_snr)
            (log_alpha_slope,) = torch.autograd.grad(alpha.log().sum(), log_snr)
        slope = schedule.derivative(t)
        return log_alpha_slope * slope, sigma.detach() * (-slope).sqrt()


class VariancePreserving(Process):
    """α² + σ² = 1."""

    def rescale(self, alpha: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        return alpha, sigma


class VarianceExploding(Process):
    """α = 1."""

    def rescale(self, alpha: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        return alpha / alpha, sigma / alpha


class Flow(Process):
    """α + σ = 1."""

    def rescale(self, alpha: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        return alpha / (alpha + sigma), sigma / (alpha + sigma)


PROCESSES: dict[str, Process] = {"vp": VariancePreserving(), "ve": VarianceExploding(), "flow": Flow()}
