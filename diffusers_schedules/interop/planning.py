"""From a spec and a request to a `Plan`."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from diffusers_schedules.checks import check_number
from diffusers_schedules.interop import source
from diffusers_schedules.interop.defaults import is_adams, solver_of
from diffusers_schedules.interop.request import Request
from diffusers_schedules.interop.source import Stops
from diffusers_schedules.interop.spec import SchedulerSpec
from diffusers_schedules.interop.stock import CONSISTENCY
from diffusers_schedules.interop.stops import choose_stops
from diffusers_schedules.schedules.base import as_float64
from diffusers_schedules.solvers.clipping import Clip
from diffusers_schedules.solvers.distilled import Overshoot
from diffusers_schedules.solvers.multistep import ToEstimate
from diffusers_schedules.solvers.plan import Plan, Solver
from diffusers_schedules.solvers.single_step import DDIM, DDPM, Euler

# A good model's early estimates overshoot the range a little, and clipping those bends its path.
CLIP_MARGIN = 2.0
# In σ/α. A shorter final step changes little, however it is taken.
LONG_LEAP = 0.1


class Planned(NamedTuple):
    """A plan, and the factor on the standard normal noise that it starts from."""

    plan: Plan
    init_noise_sigma: float


def _ends_in_a_leap(stops: Stops) -> bool:
    before, last, final = [math.inf, *(-stops.log_snr[-3:] / 2).exp().tolist()][-3:]
    return final == 0 and last > max(LONG_LEAP, 2 * (before - last))


def clip_for(spec: SchedulerSpec, solver: Solver, latent: bool = False) -> Clip | None:
    if spec.thresholding:
        return Clip(1.0, spec.sample_max_value, spec.dynamic_thresholding_ratio)
    if not spec.clip_sample:
        return None
    bound = spec.clip_sample_range
    if spec.clip_all_solvers or isinstance(spec.chosen_solver, DDIM | DDPM):
        return Clip(bound, bound)
    # A latent model's config may say `clip_sample` only because that is diffusers' default.
    if bound == 1 and (latent or spec.others.get("beta_schedule") == "scaled_linear"):
        return None
    return Clip(bound, CLIP_MARGIN * bound if is_adams(solver) or isinstance(solver, ToEstimate) else bound)


def _with_eta(spec: SchedulerSpec, solver: Solver, eta: float | None) -> Solver:
    if not eta or isinstance(solver, Overshoot):
        return solver
    if isinstance(solver, DDIM | Euler) or (spec.solver is None and is_adams(solver)):
        return DDIM(eta)
    raise ValueError(f"`eta` cannot apply to the solver {type(solver).__name__}; leave it out, or pass solver='ddim'.")


def _check(spec: SchedulerSpec, request: Request) -> None:
    if spec.flow.dynamic:
        if request.mu is None:
            raise ValueError(
                "A config with `use_dynamic_shifting` needs `mu` in `set_timesteps`. If a pipeline passes it only to "
                "its stock class, swap with `use_dynamic_shifting=False, shift=math.exp(mu)`."
            )
        check_number("mu", request.mu, 0 if spec.flow.linear else -10, 1e4 if spec.flow.linear else 10)
    if request.consistency and spec.source not in CONSISTENCY:
        raise ValueError(f"`{request.consistency[0][0]}` is for a config of {' or '.join(CONSISTENCY)}.")


def plan_over(spec: SchedulerSpec, request: Request, stops: Stops, solver: Solver) -> Planned:
    caller, prediction = request.caller, spec.noise.prediction
    if caller.unscaled or (caller.hands_over and source.keeps_samples_unscaled(spec)):
        prediction = replace(prediction, unscaled=True)
    log_snr, timesteps = solver.calls(stops.log_snr), stops.timesteps
    if solver.calls_per_step > 1:
        # A call at one of the stops is told what that stop is.
        at = torch.searchsorted(stops.log_snr[:-1], log_snr[:-1]).clamp(max=len(timesteps) - 1)
        between = spec.noise.clock.timesteps(log_snr[:-1]).to(timesteps.dtype)
        timesteps = torch.where(stops.log_snr[at] == log_snr[:-1], timesteps[at], between)
    variance_type = spec.variance_type or "" if isinstance(solver, DDPM) else "fixed_small"
    clip = clip_for(spec, solver, caller.latent)
    plan = Plan(solver, prediction, log_snr, timesteps, request.device, clip, variance_type)
    start = plan.levels[0]
    if stops.deviation is not None:
        return Planned(plan, stops.deviation * start.a)
    if prediction.unscaled:
        return Planned(plan, math.hypot(start.b, 1))
    return Planned(plan, start.b if prediction.prediction_type == "score" else 1.0)


@lru_cache(64)
@torch.no_grad()
def plan_run(spec: SchedulerSpec, request: Request) -> Planned:
    """A pipeline asks for the same run for image after image, so plans are kept."""
    if not request.count:
        return plan_over(spec, request, training_stops(spec), _with_eta(spec, solver_of(spec), request.eta))
    _check(spec, request)
    replayed = source.own_solver(spec, request)
    if spec.solver is None and spec.grid is None:
        replayed = replayed or source.distilled_solver(spec, request)
    stops = source.source_stops(spec, request) if replayed and spec.grid is None else None
    if stops is None or not (stops.log_snr.diff() >= 0).all():
        stops = choose_stops(spec, request)
    solver = _with_eta(spec, replayed if replayed and spec.solver is None else solver_of(spec, request.mu), request.eta)
    if is_adams(solver) and _ends_in_a_leap(stops):
        solver = ToEstimate(solver)
    return plan_over(spec, request, stops, solver)


@lru_cache(16)
def training_stops(spec: SchedulerSpec) -> Stops:
    """Every training timestep, noisiest first, as a stock scheduler lists them before `set_timesteps`."""
    clock = spec.noise.clock
    timesteps = clock.timesteps_at(torch.linspace(1, 0, spec.num_train_timesteps, dtype=torch.float64))
    if shift := spec.flow.log_snr():
        timesteps = clock.timesteps_at(clock.schedule.inverse(clock.log_snr(timesteps) + shift))
    timesteps = timesteps.round().long() if spec.discrete_time else timesteps.float()
    return Stops(torch.cat([clock.log_snr(timesteps), as_float64([math.inf])]), timesteps)
