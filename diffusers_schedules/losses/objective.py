"""The training objective as one module."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from diffusers_schedules import plugins
from diffusers_schedules.losses.bound import prior_term, reconstruction_term
from diffusers_schedules.losses.callbacks import LossCallback, VariationalBoundCallback, mean_squared_errors
from diffusers_schedules.losses.noise_samplers import NoiseSampler
from diffusers_schedules.schedules.base import Schedule, as_float64
from diffusers_schedules.schedules.modifiers import Reweighted, finite_range
from diffusers_schedules.schedules.predictions import call_model, without_variance

# The share of a learned schedule's draws that lands on each of its ends.
END_SHARE = 1 / 32


class DiffusionLoss(nn.Module):
    """Draws noise levels, noises a batch, calls the model and weights its error.

    It owns everything that is learned besides the model, so give it to the optimiser and to `accelerator.prepare`.

    Args:
        scheduler: One of this package's schedulers.
        callbacks: Loss weights, or their names; their factors multiply. With none, the loss is the plain mean squared
            error, or for a `LearnedScheduler` the variational bound.
        noise_sampler: "low-discrepancy", "independent", "log-normal", "logit-normal", "adaptive", or a plugin.
    """

    def __init__(
        self,
        scheduler: Any,
        callbacks: Sequence[LossCallback | plugins.Spec] = (),
        noise_sampler: NoiseSampler | plugins.Spec = "low-discrepancy",
    ) -> None:
        super().__init__()
        if "prediction" not in vars(scheduler):
            raise TypeError("`scheduler` must be one of ours; pass `LogSNRScheduler.from_config(scheduler.config)`.")
        self.scheduler = scheduler
        self.curve = getattr(scheduler, "learned_curve", None)
        self.callbacks = [c if isinstance(c, LossCallback) else plugins.build("callback", c) for c in callbacks]
        if self.curve is not None and not self.callbacks:
            self.callbacks = [VariationalBoundCallback()]
        self.stateful_callbacks = nn.ModuleList(c for c in self.callbacks if isinstance(c, nn.Module))
        if not isinstance(noise_sampler, NoiseSampler):
            noise_sampler = plugins.build("noise sampler", noise_sampler)
        self.noise_sampler: NoiseSampler = noise_sampler  # type: ignore[assignment]
        if self.curve is not None and type(noise_sampler).distribution is not NoiseSampler.distribution:
            raise ValueError("A learned schedule chooses its own noise levels; leave `noise_sampler` at its default.")

    def forward(
        self,
        model: Callable[..., Any],
        images: Tensor,
        *,
        generator: torch.Generator | None = None,
        noise: Tensor | None = None,
        quantiles: Tensor | None = None,
        last_of_step: bool = True,
        **conditioning: Any,
    ) -> Tensor:
        """The loss of `model(noisy, timesteps, **conditioning)` on a batch of clean `images`.

        `noise` and `quantiles` (uniform numbers that pick the noise levels) replace the draws from `generator`.
        `last_of_step=False` holds adaptive statistics back while gradients accumulate.
        """
        scheduler = self.scheduler
        if quantiles is None:
            quantiles = self.noise_sampler.quantiles(len(images), generator)
        if noise is None:
            source = generator.device if generator else images.device
            noise = torch.randn(images.shape, generator=generator, device=source).to(images)
        quantiles = as_float64(quantiles.to(images.device, non_blocking=True) if images.is_cuda else quantiles)
        drawn = self.noise_sampler.distribution(scheduler.schedule)
        with torch.no_grad():
            t = quantiles if self.curve is None else (quantiles - END_SHARE) / (1 - 2 * END_SHARE)
            timesteps = scheduler.timesteps_for(drawn, t.clamp(0, 1))
            log_snr = scheduler.log_snr(timesteps)
        noisy = scheduler.add_noise(images, noise, timesteps)
        output = call_model(model, noisy, timesteps.to(images.device), **conditioning)
        errors = mean_squared_errors(
            without_variance(output, noisy), scheduler.prediction.target(images, noise, log_snr)
        )

        weights = self._weights(log_snr, drawn.base if isinstance(drawn, Reweighted) else drawn)
        if self.curve is not None:
            weights = weights * ((t > 0) & (t < 1)) / (1 - 2 * END_SHARE)
        losses = errors * weights.to(errors)
        if not isinstance(drawn, Reweighted):
            return losses.mean() + self._end_terms(images)

        if self.training:
            self.noise_sampler.observe(drawn.bin_of(log_snr), losses.detach(), last_of_step)
        # Built afresh for a learned curve: `drawn` has cached its knots without their gradient.
        importance = (drawn if self.curve is None else self.curve.schedule()).importance(log_snr)
        losses = losses * importance.detach().to(losses)
        loss = losses.mean() + self._end_terms(images)
        if self.curve is not None:
            surrogate = self._schedule_surrogate(images, t, log_snr, errors.detach(), losses.detach(), importance)
            loss = loss + (surrogate - surrogate.detach()).to(loss)
        return loss

    def _weights(self, log_snr: Tensor, schedule: Schedule) -> Tensor:
        """The factor on each squared error, if `schedule` had drawn the levels."""
        factors = (callback.factor(log_snr, self.scheduler.prediction) for callback in self.callbacks)
        weights = math.prod(factors, start=torch.ones_like(log_snr))
        if any(callback.uniform_in_log_snr for callback in self.callbacks):
            weights = weights / schedule.density(log_snr).nan_to_num(nan=1.0).masked_fill(log_snr.isinf(), 1.0)
        return weights

    def _end_terms(self, images: Tensor) -> Tensor | float:
        if not any(isinstance(callback, VariationalBoundCallback) for callback in self.callbacks):
            return 0.0
        with torch.no_grad():
            ends = self.curve.ends() if self.curve is not None else as_float64(finite_range(self.scheduler.schedule))
            return self._bound_at_ends(images, *ends).to(images.device, torch.float32)

    @staticmethod
    def _bound_at_ends(images: Tensor, noisy: Tensor, clean: Tensor) -> Tensor:
        return prior_term(as_float64(images.detach().float().square().mean()), noisy) + reconstruction_term(clean)

    def _schedule_surrogate(
        self, images: Tensor, t: Tensor, log_snr: Tensor, errors: Tensor, losses: Tensor, importance: Tensor
    ) -> Tensor:
        """A quantity whose gradient trains the schedule, without back-propagating through the model.

        The ends follow the bound: moving one adds or removes the integrand there, which the draws on that end measure.
        The interior leaves the mean loss alone and follows E[L²], whose gradient is E[L² ∇ ln(importance)].
        """
        assert self.curve is not None
        noisy, clean = self.curve.ends()
        integrand = as_float64(errors) * VariationalBoundCallback().factor(log_snr, self.scheduler.prediction)
        moved = (integrand * ((t <= 0) * clean - (t >= 1) * noisy)).mean() / END_SHARE
        variance = (as_float64(losses).square() * importance.log()).mean()
        return moved + self._bound_at_ends(images, noisy, clean) + variance
