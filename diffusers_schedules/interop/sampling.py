"""Sampling, inversion and likelihood without a pipeline. `model(sample, timesteps, **conditioning)` is any network."""

import copy
import warnings
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.interop.callers import Caller, looks_timesteps_up
from diffusers_schedules.interop.planning import clip_for
from diffusers_schedules.interop.request import Request
from diffusers_schedules.interop.scheduler import Generators, LogSNRScheduler
from diffusers_schedules.schedules.base import as_float64
from diffusers_schedules.schedules.modifiers import LOG_SNR_FLOOR
from diffusers_schedules.solvers.denoiser import Model, Network, call_model
from diffusers_schedules.solvers.error_control import Report
from diffusers_schedules.solvers.multistep import Adams
from diffusers_schedules.solvers.probability_flow import ProbabilityFlow

DEFAULT_STEPS = 20
DEFAULT_TOLERANCE = 1e-3
DEFAULT_MAX_CALLS = 1000


class Solution(NamedTuple):
    """A result, and a report of the model calls, rejected steps and convergence behind it."""

    value: Tensor
    report: Report


def _flow(model: Model, scheduler: LogSNRScheduler, like: Tensor, tolerance: float, max_calls: int) -> ProbabilityFlow:
    if looks_timesteps_up(getattr(model, "func", model)):
        raise ValueError("This network knows only whole timesteps, and solving to a `tolerance` needs fractions.")
    noise, span = scheduler.spec.noise, scheduler.span()
    noisy, clean = as_float64([span.capped(LOG_SNR_FLOOR), span.clean])
    return ProbabilityFlow(
        Network(model, noise, like), noise.prediction, like.shape, noisy, clean, tolerance, max_calls
    )


def _solution(value: Tensor, report: Report) -> Solution:
    if not report.converged:
        warnings.warn(
            f"The solver did not converge within {report.calls} model calls; raise `max_calls` or `tolerance`.",
            stacklevel=4,
        )
    return Solution(value, report)


def _start_scale(flow: ProbabilityFlow) -> Tensor:
    """The network's first input over standard normal noise: 1, but σ for NCSN++."""
    return flow.prediction.input_scales(flow.noisy)[1] if flow.prediction.prediction_type == "score" else as_float64(1)


def step_through(model: Model, scheduler: LogSNRScheduler, noise: Tensor, generator: Generators | None) -> Solution:
    """Take the steps that `scheduler` has been set to."""
    state = noise * getattr(scheduler, "init_noise_sigma", 1)
    for timestep in scheduler.timesteps:
        output = call_model(model, state, timestep.expand(len(state)))
        state = scheduler.step(output, timestep, state, generator=generator, return_dict=False)[0]
    return Solution(state, Report(len(scheduler.timesteps), 0, True))


@torch.no_grad()
def sample(
    model: Model,
    scheduler: LogSNRScheduler,
    noise: Tensor,
    num_inference_steps: int | None = None,
    *,
    tolerance: float | None = None,
    max_calls: int = DEFAULT_MAX_CALLS,
    generator: Generators | None = None,
    **conditioning: object,
) -> Solution:
    """Turn standard normal `noise` into samples.

    With `num_inference_steps` (20 by default) this runs the scheduler's solver and grid. With `tolerance` it solves the
    probability-flow ODE adaptively, keeping each step's RMS error below it, in at most `max_calls` model calls.
    """
    if tolerance is not None:
        if num_inference_steps is not None:
            raise ValueError("Pass `num_inference_steps` or `tolerance`, not both.")
        flow = _flow(partial(model, **conditioning), scheduler, noise, tolerance, max_calls)
        x0, report = flow.sample(noise * _start_scale(flow).item())
        clip = clip_for(scheduler.spec, Adams())
        return _solution((clip.bounded(x0) if clip else x0).to(noise), report)
    if max_calls != DEFAULT_MAX_CALLS:
        raise ValueError("`max_calls` has no effect without a `tolerance`; leave it out.")
    steps = DEFAULT_STEPS if num_inference_steps is None else num_inference_steps
    scheduler = copy.copy(scheduler)
    if isinstance(scheduler, LogSNRScheduler):
        request = Request(steps, noise.device, caller=Caller(whole_timesteps=looks_timesteps_up(model)))
        scheduler.start(request, scheduler.plan(request))
    else:
        scheduler.set_timesteps(steps, noise.device)
    return step_through(partial(model, **conditioning), scheduler, noise, generator)


@torch.no_grad()
def invert(
    model: Model,
    scheduler: LogSNRScheduler,
    images: Tensor,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    max_calls: int = DEFAULT_MAX_CALLS,
    **conditioning: object,
) -> Solution:
    """The noise that `sample` turns into `images`."""
    flow = _flow(partial(model, **conditioning), scheduler, images, tolerance, max_calls)
    start, report = flow.invert(images)
    return _solution((start / _start_scale(flow).item()).to(images), report)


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
    **conditioning: object,
) -> Solution:
    """Each image's negative log-likelihood under the probability-flow ODE, in bits per dimension.

    Images on [−1, 1] with `levels` values are dequantised with uniform noise; `levels=None` gives the density itself.
    The divergence comes from one unbiased random probe, or with `exact_trace` from a backward pass for each dimension.
    No collective operation runs, so processes may make different numbers of calls.
    """
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    flow = _flow(partial(model, **conditioning), scheduler, images, tolerance, max_calls)
    return _solution(*flow.bits_per_dim(images, levels, exact_trace, generator))
