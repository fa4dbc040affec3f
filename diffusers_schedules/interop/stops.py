"""The noise levels at which a run calls the model."""

import math

import torch
from torch import Tensor

from diffusers_schedules.interop.defaults import grid_of
from diffusers_schedules.interop.request import Request
from diffusers_schedules.interop.source import Stops, needs_whole_timesteps, source_stops
from diffusers_schedules.interop.spec import SchedulerSpec
from diffusers_schedules.schedules.base import as_float64
from diffusers_schedules.schedules.clock import Clock
from diffusers_schedules.solvers.grids import AutoGrid, Grid, Span

# Published grids round their ends, so a level this little outside the model's range is moved onto it.
ROUNDING = 0.05


def to_clean_end(levels: Tensor) -> Tensor:
    return torch.nn.functional.pad(levels, (0, 1), value=math.inf)


def on_clock(clock: Clock, log_snr: Tensor, whole: bool = False) -> Stops:
    """The levels that the rounded timesteps really stand for, so that the network is told the truth."""
    timesteps = clock.timesteps(log_snr[:-1]).float()
    if whole:
        # Steps that round to one timestep are pushed apart, towards the noisy end and then back inside the range.
        after = torch.arange(len(timesteps) - 1, -1, -1)
        spaced = (timesteps.round().long() - after).flip(0).cummax(0).values.flip(0)
        timesteps = (spaced.clamp(max=int(clock.last) - len(timesteps) + 1) + after).clamp(min=int(clock.first))
    levels = torch.cat([clock.log_snr(timesteps), log_snr[-1:]])
    if not (levels.diff() > 0).all():
        raise ValueError(
            f"These {len(timesteps)} steps do not all fall on distinct noise levels that the model knows; "
            "pass fewer steps, in falling order."
        )
    return Stops(levels, timesteps)


def _spread(grid: Grid, count: int, span: Span) -> Tensor:
    levels = grid.levels(count, span)
    levels[0] = span.noisy
    return levels


def _falling(name: str, values: tuple[float, ...]) -> Tensor:
    # Pipelines that work their steps out in half precision repeat some.
    numbers = as_float64(values).unique_consecutive()
    if not (numbers.diff() < 0).all():
        raise ValueError(f"`{name}` must be in falling order.")
    return numbers


def _given(spec: SchedulerSpec, request: Request) -> Tensor:
    """`timesteps` or `sigmas`, read as diffusers reads them."""
    if request.timesteps is not None:
        sign = -1 if spec.noise.clock.last < spec.noise.clock.first else 1
        timesteps = sign * _falling("timesteps", tuple(sign * value for value in request.timesteps))
        name, levels = "timesteps", to_clean_end(spec.noise.log_snr(timesteps))
    elif spec.process == "flow":
        sigmas = _falling("sigmas", request.sigmas or ())
        name, levels = "sigmas", to_clean_end(spec.flow.levels(sigmas[sigmas != 0], request.mu))
    else:
        name, levels = "sigmas", -2 * _falling("sigmas", request.sigmas or ()).log()
    noisy, clean = spec.noise.clock.schedule.log_snr_range
    if len(levels) < 2 or levels.isnan().any() or levels[0] < noisy - ROUNDING or levels[-2] > clean + ROUNDING:
        raise ValueError(
            f"`{name}` must give at least one step, within the noise levels that the model knows "
            f"(σ/α from {math.exp(-noisy / 2):.4g} to {math.exp(-clean / 2):.4g})."
        )
    return levels


def _as_the_source_would(spec: SchedulerSpec, request: Request) -> Stops | None:
    """For a request that only the source can read, or a run that must meet the source's levels throughout."""
    both = request.timesteps is not None and request.sigmas is not None
    of_flow_pipeline = spec.source == "FlowMatchEulerDiscreteScheduler" and request.caller.is_pipeline
    follows = request.caller.on_source_levels and spec.grid is None
    wanted = both or follows or request.consistency or spec.noise.prediction.unscaled
    if not (wanted or (of_flow_pipeline and request.dictates_steps)) or not (stops := source_stops(spec, request)):
        if both:
            raise ValueError("Pass `timesteps` or `sigmas`, not both.")
        return None
    rising = stops.log_snr.diff() > 0
    kept = torch.nn.functional.pad(rising, (0, 1), value=True)
    return Stops(stops.log_snr[kept], stops.timesteps[rising])


def entry_levels(spec: SchedulerSpec, request: Request) -> Tensor | None:
    """The source's levels up to the step at which an img2img run starts, so that a strength keeps its meaning."""
    if not request.first_step or not (stops := source_stops(spec, request)):
        return None
    levels = stops.log_snr[: request.first_step + 1]
    if not (levels.diff() > 0).all():
        # The source repeats a level. The run skips these steps, so only the last matters.
        return torch.linspace(min(levels[0].item(), levels[-1].item() - 1), levels[-1], len(levels)).to(levels)
    return levels


def levels_from(spec: SchedulerSpec, request: Request, noisy: float, count: int) -> Tensor:
    return _spread(grid_of(spec, request.mu), count, spec.span(request.mu)._replace(noisy=noisy))


def choose_stops(spec: SchedulerSpec, request: Request) -> Stops:
    flow, grid, clock, span = spec.process == "flow", spec.chosen_grid, spec.noise.clock, spec.span(request.mu)
    dictated = request.consistency or (request.dictates_steps and (flow or spec.noise.prediction.unscaled))
    if dictated and grid not in (None, AutoGrid()):
        raise ValueError(f"`grid` {spec.grid!r} cannot apply: this call sets its own steps. Leave one of the two out.")
    if stops := _as_the_source_would(spec, request):
        return stops
    whole = needs_whole_timesteps(spec, request)
    # The even ramp that flow pipelines always pass stands only for a solver that the user chose.
    own_grid = flow and (grid is not None or (request.caller.is_pipeline and spec.solver is None))
    if request.dictates_steps or (request.sigmas is not None and not own_grid):
        return on_clock(clock, _given(spec, request), whole)
    if (head := entry_levels(spec, request)) is None:
        levels = _spread(grid_of(spec, request.mu), request.count, span)
    else:
        levels = torch.cat([head[:-1], levels_from(spec, request, head[-1].item(), request.count - request.first_step)])
    return on_clock(clock, to_clean_end(levels), whole)
