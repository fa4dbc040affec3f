"""The training objective as one module."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from diffusers_schedules import plugins
from diffusers_schedules.losses.bound import end_terms
from diffusers_schedules.losses.callbacks import LossCallback, VariationalBoundCallback, loss_weights
from diffusers_schedules.losses.errors import Reduction, output_errors, reduced
from diffusers_schedules.losses.noise_samplers import NoiseSampler
from diffusers_schedules.losses.stable_targets import Others
from diffusers_schedules.losses.training_noise import Scheduler, training_noise
from diffusers_schedules.schedules.base import Schedule, as_float64, to_device
from diffusers_schedules.schedules.learned import LearnedCurve
from diffusers_schedules.schedules.modifiers import Reweighted, finite_range
from diffusers_schedules.schedules.predictions import without_variance
from diffusers_schedules.solvers.denoiser import Model, call_model

# The share of a learned schedule's draws that lands on each of its ends.
END_SHARE = 1 / 32


class DiffusionLoss(nn.Module):
    """Draws noise levels, noises a batch, calls the model and weights its error.

    It owns everything that is learned besides the model, so give it to the optimiser and to `accelerator.prepare`.

    Args:
        scheduler: The training scheduler.
        callbacks: Loss weights, or their names; their factors multiply. With none, the loss is the plain mean squared
            error, or for a `LearnedScheduler` the variational bound.
        noise_sampler: "low-discrepancy", "independent", "log-normal", "logit-normal", "adaptive", or a plugin.
        shift_weights: Whether the callbacks' weights move with a shifted schedule.
        learn_ends: Whether a learned schedule's ends follow the variational bound. By default only if that is the loss:
            the bound gives up the noisiest levels, at which the colours and the layout are settled.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        callbacks: Sequence[LossCallback | plugins.Spec] = (),
        noise_sampler: NoiseSampler | plugins.Spec = "low-discrepancy",
        *,
        shift_weights: bool = True,
        learn_ends: bool | None = None,
    ) -> None:
        super().__init__()
        self.scheduler, self.shift_weights = scheduler, shift_weights
        self.curve = training_noise(scheduler).learned
        self.callbacks = [c if isinstance(c, LossCallback) else plugins.build("callback", c) for c in callbacks]
        if self.curve is not None and not self.callbacks:
            self.callbacks = [VariationalBoundCallback()]
        self.is_bound = any(isinstance(callback, VariationalBoundCallback) for callback in self.callbacks)
        if learn_ends and self.curve is None:
            raise ValueError("`learn_ends` is for a learned schedule; leave it out.")
        self.learn_ends = self.curve is not None and (self.is_bound if learn_ends is None else learn_ends)
        self.stateful_callbacks = nn.ModuleList(c for c in self.callbacks if isinstance(c, nn.Module))
        if not isinstance(noise_sampler, NoiseSampler):
            noise_sampler = plugins.build("noise sampler", noise_sampler)
        self.noise_sampler: NoiseSampler = noise_sampler  # type: ignore[assignment]
        if self.curve is not None and type(noise_sampler).distribution is not NoiseSampler.distribution:
            raise ValueError("A learned schedule chooses its own noise levels; leave `noise_sampler` at its default.")

    def forward(
        self,
        model: Model,
        images: Tensor,
        *,
        generator: torch.Generator | None = None,
        noise: Tensor | None = None,
        quantiles: Tensor | None = None,
        mask: Tensor | None = None,
        reduction: Reduction = "mean",
        last_of_step: bool = True,
        others: Others | None = None,
        **conditioning: object,
    ) -> Tensor:
        """The loss of `model(noisy, timesteps, **conditioning)` on a batch of clean `images`.

        `noise` and `quantiles` (uniform numbers that pick the noise levels) replace the draws from `generator`.
        `mask` and `reduction` are as for a callback. `last_of_step=False` holds adaptive statistics back while
        gradients accumulate. With `others`, the target is pooled over those examples.
        """
        training = training_noise(self.scheduler)
        drawn = self.noise_sampler.distribution(training.schedule)
        t, noise = self._draws(images, generator, quantiles, noise)
        with torch.no_grad():
            timesteps = training.timesteps(drawn, t.clamp(0, 1))
            log_snr = training.model.log_snr(timesteps)
        noisy = training.model.add_noise(images, noise, timesteps)
        output = without_variance(call_model(model, noisy, timesteps.to(images.device), **conditioning), noisy)
        prediction, shift = training.model.prediction, training.weight_shift if self.shift_weights else 0.0
        target = prediction.target(*(others.pooled(images, noise, log_snr) if others else (images, noise)), log_snr)
        errors = output_errors(prediction, output, target, log_snr, mask)
        losses = errors * loss_weights(self.callbacks, log_snr, prediction, drawn, shift).to(errors)
        if self.curve is not None:
            losses = self._with_schedule_gradient(self.curve, images, t, log_snr, errors.detach(), losses)
        elif self.training and isinstance(drawn, Reweighted):
            uncorrected = losses.detach() / drawn.importance(log_snr).to(losses)
            self.noise_sampler.observe(drawn.bin_of(log_snr), uncorrected, last_of_step)
        return reduced(losses + self._end_terms(images, training.schedule), reduction)

    def _draws(
        self, images: Tensor, generator: torch.Generator | None, quantiles: Tensor | None, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Times and noise. Where ends are learned, times overshoot [0, 1] so that some land on them."""
        if quantiles is None:
            quantiles = self.noise_sampler.quantiles(len(images), generator)
        if noise is None:
            source = generator.device if generator else images.device
            noise = torch.randn(images.shape, generator=generator, device=source).to(images)
        t = as_float64(to_device(quantiles, images.device) if images.is_cuda else quantiles)
        return (t - END_SHARE) / (1 - 2 * END_SHARE) if self.learn_ends else t, noise

    @torch.no_grad()
    def _end_terms(self, images: Tensor, schedule: Schedule) -> Tensor | float:
        if not self.is_bound:
            return 0.0
        ends = self.curve.ends() if self.curve is not None else as_float64(finite_range(schedule))
        return end_terms(images, *ends).to(images.device, torch.float32)

    def _with_schedule_gradient(
        self, curve: LearnedCurve, images: Tensor, t: Tensor, log_snr: Tensor, errors: Tensor, losses: Tensor
    ) -> Tensor:
        """The losses of the draws between the ends, with a gradient for the schedule that does not cross the model.

        The ends follow the bound: moving one adds or removes the integrand there, which the draws on that end measure.
        The interior leaves the mean loss alone and follows E[G²], whose gradient is E[G² ∇ ln(importance)]. G is the
        size of a draw's gradient at the model's output, or where the bound is estimated, its loss.
        """
        noisy, clean = curve.ends()
        # DDP needs a gradient for every parameter.
        surrogate = 0 * (noisy + clean)
        if self.learn_ends:
            losses = losses * (((t > 0) & (t < 1)) / (1 - 2 * END_SHARE)).to(losses)
            prediction = training_noise(self.scheduler).model.prediction
            integrand = as_float64(errors) * VariationalBoundCallback().factor(log_snr, prediction)
            surrogate = integrand * ((t <= 0) * clean - (t >= 1) * noisy) / END_SHARE + end_terms(images, noisy, clean)
        squares = as_float64(losses.detach()).square()
        if not (self.is_bound or self.learn_ends):
            squares = squares / as_float64(errors).clamp(min=1e-30)
        # The curve is built afresh: the one that drew the levels has cached its knots without their gradient.
        surrogate = surrogate + squares * curve.schedule().importance(log_snr).log()
        return losses + (surrogate - surrogate.detach()).to(losses)
