"""What the stock scheduler behind an imported config would do with a request. diffusers itself is asked."""

import copy
import inspect
import math
from functools import lru_cache
from typing import NamedTuple

import diffusers
import numpy as np
import torch
from torch import Tensor

from diffusers_schedules.interop.request import Request
from diffusers_schedules.interop.spec import SchedulerSpec
from diffusers_schedules.interop.stock import CONSISTENCY, Config, arguments_of
from diffusers_schedules.schedules.base import as_float64
from diffusers_schedules.solvers.distilled import Overshoot, Renoise
from diffusers_schedules.solvers.plan import Solver
from diffusers_schedules.solvers.single_step import DDIM, Euler

# Distilled models ship with these classes, and nothing in the config says that they are distilled.
EULERS = ("EulerDiscreteScheduler", "EulerAncestralDiscreteScheduler", "FlowMatchEulerDiscreteScheduler")
SURELY_FEW, FEW = 4, 9


class Stops(NamedTuple):
    """The level of each step and then the final one.

    `timesteps` is what the network is told. `deviation` is that of the first x₀ + σ·ε.
    """

    log_snr: Tensor
    timesteps: Tensor
    deviation: float | None = None


def own_solver(spec: SchedulerSpec, request: Request) -> Solver | None:
    """The source's step, if its config shows that the model needs it."""
    if spec.source == "TCDScheduler":
        return Overshoot(spec.noise.clock, Overshoot.eta if request.eta is None else request.eta)
    return Renoise() if spec.source == "LCMScheduler" or spec.others.get("stochastic_sampling") else None


def distilled_solver(spec: SchedulerSpec, request: Request) -> Solver | None:
    """The source's step, if the model may be a distilled one, which knows only its own few levels and steps."""
    if spec.source not in (*EULERS, "DDIMScheduler") or request.count > FEW:
        return None
    # Lightning, Hyper-SD and Turbo are the epsilon models that ask for "trailing".
    trailing = spec.others.get("timestep_spacing") == "trailing" and spec.prediction_type == "epsilon"
    few = spec.source in EULERS and (request.count <= SURELY_FEW or request.dictates_steps)
    if not (few or trailing or request.caller.distilled):
        return None
    return DDIM(1.0) if spec.source == "EulerAncestralDiscreteScheduler" else Euler()


@lru_cache(16)
def _built(spec: SchedulerSpec) -> diffusers.SchedulerMixin | None:
    config, takes = spec.as_config(), arguments_of(spec.source) if spec.source else {}
    if not takes or spec.source == "ScoreSdeVeScheduler":
        return None
    scheduler = getattr(diffusers, str(spec.source))(**{key: config[key] for key in takes if key in config})
    scheduler.register_to_config(**{key: config[key] for key in ("sigma_min", "sigma_max") if config.get(key)})
    return scheduler


def keeps_samples_unscaled(spec: SchedulerSpec) -> bool:
    return getattr(_built(spec), "init_noise_sigma", 1) != 1


def _asked(spec: SchedulerSpec, request: Request) -> diffusers.SchedulerMixin | None:
    if (scheduler := copy.copy(_built(spec))) is None:
        return None
    takes = inspect.signature(scheduler.set_timesteps).parameters
    given = {"timesteps": request.timesteps, "sigmas": request.sigmas}
    arguments: Config = {
        name: np.array(values) for name, values in given.items() if values is not None and name in takes
    }
    if request.dictates_steps and not arguments:
        return None
    extra = {"mu": request.mu} if "mu" in takes and spec.flow.dynamic else {}
    scheduler.set_timesteps(
        **(arguments or {"num_inference_steps": request.count}), **extra, **dict(request.consistency)
    )
    return scheduler


def needs_whole_timesteps(spec: SchedulerSpec, request: Request) -> bool:
    return spec.noise.clock.counts_steps and (spec.discrete_time or request.caller.whole_timesteps)


def source_stops(spec: SchedulerSpec, request: Request) -> Stops | None:
    """None if there is no source, or it cannot take the request. PNDM's second level comes twice."""
    if (scheduler := _asked(spec, request)) is None:
        return None
    clock, timesteps = spec.noise.clock, scheduler.timesteps[:: getattr(scheduler, "order", 1)].float()
    if needs_whole_timesteps(spec, request):
        timesteps = timesteps.round().long()
    elif spec.source in EULERS:
        sigmas = as_float64(scheduler.sigmas[: len(timesteps) + 1])
        sigmas = 1 - sigmas if spec.others.get("invert_sigmas") else sigmas
        levels = -2 * (torch.logit(sigmas) if spec.process == "flow" else sigmas.log())
        # A call at σ = 0 changes nothing.
        calls = int((sigmas[:-1] > 0).sum())
        deviation = float(scheduler.init_noise_sigma) if spec.process == "vp" else None
        return Stops(levels[: calls + 1], timesteps[:calls], deviation)
    stays_noisy = spec.source == "TCDScheduler" or (
        spec.source not in CONSISTENCY and getattr(scheduler, "final_alpha_cumprod", 1) < 1
    )
    final = clock.schedule.log_snr_range[1] if stays_noisy else math.inf
    return Stops(torch.nn.functional.pad(clock.log_snr(timesteps), (0, 1), value=final), timesteps)
