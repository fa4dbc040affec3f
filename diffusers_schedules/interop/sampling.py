"""Sampling, inversion and likelihood without a pipeline. `model(sample, timesteps, **conditioning)` is any network."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.schedules.base import as_float64
from diffusers_schedules.schedules.modifiers import LOG_SNR_FLOOR
from diffusers_schedules.schedules.predictions import call_model, without_variance
from diffusers_schedules.schedules.processes import mix, per_sample, unit_alpha_sigma
from diffusers_schedules.solvers.error_control import Report, integrate, root_mean_square

Model = Callable[..., Any]
DEFAULT_STEPS = 20
DEFAULT_TOLERANCE = 1e-3
DEFAULT_MAX_CALLS = 1000


class Solution(NamedTuple):
    """A result, and a report of the model calls, rejected steps and convergence behind it."""

    value: Tensor
    report: Report


class ProbabilityFlow:
    """The ODE in log-SNR of the unit-variance state z = α·x₀ + σ·ε, whatever the model's own process is."""

    def __init__(self, model: Model, scheduler: LogSNRScheduler, like: Tensor, conditioning: dict[str, Any]) -> None:
        self.model, self.scheduler, self.like, self.conditioning = model, scheduler, like, conditioning
        span = scheduler.span()
        self.noisy, self.clean = span.capped(LOG_SNR_FLOOR), span.clean

    def estimates(self, state: Tensor, log_snr: Tensor) -> tuple[Tensor, Tensor]:
        """(x̂₀, ε̂) for flat float64 states."""
        prediction = self.scheduler.prediction
        fed = (per_sample(prediction.input_gain(log_snr), state) * state).view(self.like.shape).to(self.like)
        timesteps = self.scheduler.clock.timesteps(log_snr).expand(len(fed))
        timesteps = timesteps.to(fed.device, torch.promote_types(fed.dtype, torch.float32))
        output = without_variance(call_model(self.model, fed, timesteps, **self.conditioning), fed)
        output, fed = flat(output), flat(fed)
        return prediction.to_x0(output, fed, log_snr), prediction.to_noise(output, fed, log_snr)

    def slope(self, state: Tensor, log_snr: Tensor) -> Tensor:
        alpha, sigma = unit_alpha_sigma(log_snr)
        x0, noise = self.estimates(state, log_snr)
        return mix(alpha * sigma**2 / 2, x0, -(alpha**2) * sigma / 2, noise)

    def solution(self, value: Tensor, report: Report, extra_calls: int) -> Solution:
        report = replace(report, calls=report.calls + extra_calls)
        if not report.converged:
            warnings.warn(
                f"The solver did not converge within {report.calls} model calls; raise `max_calls` or `tolerance`.",
                stacklevel=4,
            )
        return Solution(value, report)


def flat(values: Tensor) -> Tensor:
    return as_float64(values).reshape(len(values), -1)


@torch.no_grad()
def sample(
    model: Model,
    scheduler: LogSNRScheduler,
    noise: Tensor,
    num_inference_steps: int | None = None,
    *,
    tolerance: float | None = None,
    max_calls: int = DEFAULT_MAX_CALLS,
    generator: Any = None,
    **conditioning: Any,
) -> Solution:
    """Turn standard normal `noise` into samples.

    With `num_inference_steps` (20 by default) this runs the scheduler's solver and grid. With `tolerance` it solves the
    probability-flow ODE adaptively, keeping each step's RMS error below it, in at most `max_calls` model calls.
    """
    state = noise * scheduler.init_noise_sigma
    if tolerance is None:
        scheduler = copy.copy(scheduler)
        scheduler.set_timesteps(DEFAULT_STEPS if num_inference_steps is None else num_inference_steps, noise.device)
        for timestep in scheduler.timesteps:
            output = call_model(model, state, timestep.expand(len(state)), **conditioning)
            state = scheduler.step(output, timestep, state, generator=generator).prev_sample
        return Solution(state, Report(len(scheduler.timesteps), 0, True))
    if num_inference_steps is not None:
        raise ValueError("Pass `num_inference_steps` or `tolerance`, not both.")
    flow = ProbabilityFlow(model, scheduler, noise, conditioning)
    start = flat(state) / scheduler.prediction.input_gain(as_float64(flow.noisy))
    end, report = integrate(flow.slope, start, flow.noisy, flow.clean, tolerance, max_calls, reserved=1)
    x0, _ = flow.estimates(end, as_float64(flow.clean))
    return flow.solution(x0.view(noise.shape).to(noise), report, 1)


@torch.no_grad()
def invert(
    model: Model,
    scheduler: LogSNRScheduler,
    images: Tensor,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    max_calls: int = DEFAULT_MAX_CALLS,
    **conditioning: Any,
) -> Solution:
    """The noise that `sample` turns into `images`."""
    flow = ProbabilityFlow(model, scheduler, images, conditioning)
    clean = as_float64(flow.clean)
    alpha, sigma = unit_alpha_sigma(clean)
    # Undo sampling's last act, which removes the noise that the model sees at the cleanest level.
    start = alpha * flat(images) + sigma * flow.estimates(alpha * flat(images), clean)[1]
    end, report = integrate(flow.slope, start, flow.clean, flow.noisy, tolerance, max_calls, reserved=1)
    noise = end * scheduler.prediction.input_gain(as_float64(flow.noisy)) / scheduler.init_noise_sigma
    return flow.solution(noise.view(images.shape).to(images), report, 1)


@torch.no_grad()
def bits_per_dim(
    model: Model,
    scheduler: LogSNRScheduler,
    images: Tensor,
    *,
    levels: int | None = 256,
    exact_trace: bool = False,
    tolerance: float = 1e-4,
    max_calls: int = DEFAULT_MAX_CALLS,
    generator: torch.Generator | None = None,
    **conditioning: Any,
) -> Solution:
    """Each image's negative log-likelihood under the probability-flow ODE, in bits per dimension.

    Images on [−1, 1] with `levels` values are dequantised with uniform noise; `levels=None` gives the density itself.
    The divergence comes from one unbiased random probe, or with `exact_trace` from a backward pass for each dimension.
    No collective operation runs, so processes may make different numbers of calls.
    """
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    flow = ProbabilityFlow(model, scheduler, images, conditioning)
    data = flat(images)
    size, width = data.shape[1], 2 / (levels - 1) if levels else 1.0
    uniform = torch.rand(2, *data.shape, generator=generator, device=generator.device if generator else None).to(data)
    if levels:
        data = data + width * (uniform[0] - 0.5)
    probes = torch.eye(size).to(data)[:, None] if exact_trace else (2.0 * (uniform[1:] < 0.5) - 1).to(data)

    def slope(state: Tensor, log_snr: Tensor) -> Tensor:
        with torch.enable_grad():
            position = state[:, :-1].clone().requires_grad_()
            velocity = flow.slope(position, log_snr)
            products = [
                probe * torch.autograd.grad((velocity * probe).sum(), position, retain_graph=exact_trace)[0]
                for probe in probes
            ]
        return torch.cat([velocity.detach(), torch.stack(products).sum(0).mean(1, keepdim=True)], dim=1)

    def norm(error: Tensor) -> Tensor:
        return root_mean_square(error[:, :-1]).maximum(error[:, -1].abs())

    alpha, _ = unit_alpha_sigma(as_float64(flow.clean))
    start = torch.nn.functional.pad(alpha * data, (0, 1))
    end, report = integrate(slope, start, flow.clean, flow.noisy, tolerance, max_calls, norm=norm)
    log_density = -(end[:, :-1].square().mean(1) + math.log(2 * math.pi)) / 2 + end[:, -1] + alpha.log()
    return flow.solution((-(log_density + math.log(width)) / math.log(2)).float(), report, 0)
