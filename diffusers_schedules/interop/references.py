"""A pipeline's finely solved runs, from pure noise and from noised pictures, as `tune` keeps them."""

from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.interop.callers import Caller
from diffusers_schedules.interop.defaults import solver_of
from diffusers_schedules.interop.driver import Driver, Planner, Record
from diffusers_schedules.interop.planning import Planned, plan_over, plan_run
from diffusers_schedules.interop.request import Request
from diffusers_schedules.interop.source import needs_whole_timesteps
from diffusers_schedules.interop.stops import levels_from, on_clock, to_clean_end
from diffusers_schedules.solvers.plan import Plan
from diffusers_schedules.tuning import stored
from diffusers_schedules.tuning.costs import Costs
from diffusers_schedules.tuning.fit import Entries
from diffusers_schedules.tuning.layout import Layout
from diffusers_schedules.tuning.reference import Reference, tile_size, tiles
from diffusers_schedules.tuning.sampler import Scope
from diffusers_schedules.tuning.spectrum import Spectrum

MAX_REFERENCE_BYTES = 2**30
# A run that enters within this much log-SNR of the clean end leaves no room for a finer one.
NEARLY_CLEAN = 1.0


class _Kept(NamedTuple):
    """What is kept of a batch's reference run. Only a batch that starts img2img runs keeps its whole `result`."""

    samples: Tensor
    denoised: Tensor
    average: Tensor
    guidance: float
    result: Tensor | None


def _joined(kept: list[_Kept]) -> tuple[Tensor, Tensor]:
    """The samples and x̂₀ of all the batches, level by level."""
    return torch.cat([batch.samples for batch in kept], dim=1), torch.cat([batch.denoised for batch in kept], dim=1)


class References:
    """The runs to be `fitted` to, their `scope`, and the held-out results, `truth`. `first` is any run."""

    def __init__(self, driver: Driver, first: Record, costs: Costs) -> None:
        self.driver, self.costs, self.spec = driver, costs, driver.scheduler.spec
        self.layout = Layout.of(tuple(first.samples[0].shape[1:]), first.request.caller.latent_size)
        # Two float32 tensors are kept at each level.
        self.tile_numbers = MAX_REFERENCE_BYTES // (8 * costs.steps * len(costs.fitting))
        with driver.without_caches():
            kept = driver.runs(costs.fitting, costs.steps, self.teacher, self._keep)
            self.truth = self.held_out(costs.steps, self.teacher)
        self.scope, means = self._scope(first.request.caller, kept), None
        if self.scope.mean is not None:
            pictures = self.layout.pictures(first.samples[0])
            mean = Spectrum.of(pictures, self.scope.side).from_coarse(self.scope.mean).expand_as(pictures)
            means = torch.cat([self.tiles(batch, [self.layout.samples(mean)])[0] for batch in costs.fitting])
        plan = self.teacher(replace(first.request, num_inference_steps=costs.steps, sigmas=None)).plan
        self.originals = [batch.result for batch in kept if batch.result is not None]
        self.fitted = Reference(plan.prediction, plan.log_snr, *_joined(kept), means, fmean(self.scope.guidance))

    def _scope(self, caller: Caller, kept: list[_Kept]) -> Scope:
        side, mean = 0 if self.layout.kind == "flat" else max(tile_size(self.layout)), None
        resizable = "height" in self.driver.conditions.takes or self.driver.conditions.count > 0
        # With prompts or classes, the mean image would pull every picture towards those that were tuned on.
        if side and not resizable:
            spectrum = Spectrum.of(kept[0].average, side)
            mean = spectrum.coarse(spectrum.forward(torch.stack([batch.average for batch in kept]).mean(0)))
        guidance = tuple(sorted({batch.guidance for batch in kept}))
        return Scope(
            self.layout.shape, caller.latent_size, side, mean, resizable, True, caller.on_source_levels, guidance
        )

    def teacher(self, request: Request) -> Planned:
        own = replace(request, num_inference_steps=request.count, sigmas=None)
        return plan_run(replace(self.spec, grid="auto"), own)

    def tiles(self, batch: int, samples: list[Tensor]) -> Tensor:
        return torch.stack([tiles(self.layout, part, self.tile_numbers, batch) for part in samples])

    def _keep(self, batch: int, record: Record) -> _Kept:
        if not (result := record.samples[-1]).isfinite().all():
            raise FloatingPointError("The pipeline gave a non-finite result; check its weights and its precision.")
        samples, denoised = self.tiles(batch, record.samples), self.tiles(batch, [*record.denoised, result])
        whole = result if batch < max(self.costs.entered.values(), default=0) else None
        return _Kept(samples, denoised, self.layout.pictures(result).mean(0), record.request.caller.guidance, whole)

    def held_out(self, count: int, planner: Planner) -> Tensor:
        """A sampler's results on the noise of `truth`."""
        return torch.cat(self.driver.runs(self.costs.held_out, count, planner, lambda _, record: record.samples[-1]))

    def _noised(self, batch: int, plan: Plan) -> Tensor:
        """The start of an img2img run. Every other picture came from its neighbour's prompt."""
        pictures, level = self.originals[batch].clone(), plan.levels[1]
        pictures[::2] = pictures.roll(1, 0)[::2]
        generator = torch.Generator().manual_seed(batch * stored.MAX_STEPS * 4 + plan.calls)
        return level.a * pictures + level.b * torch.randn(pictures.shape, generator=generator, dtype=pictures.dtype)

    def entries(self, request: Request) -> Entries:
        """A noised picture is unlike a guided run at the same level, so img2img needs references of its own."""
        spec, batches = replace(self.spec, grid="auto"), range(self.costs.entered.get(request.count, 0))

        def solve(level: float, steps: int) -> Reference:
            levels = torch.cat([self.fitted.log_snr[:1], levels_from(spec, request, level, steps)])
            stops = on_clock(spec.noise.clock, to_clean_end(levels), needs_whole_timesteps(spec, request))
            teacher = partial(plan_over, spec, stops=stops, solver=solver_of(spec, request.mu))
            with self.driver.without_caches():
                kept = self.driver.runs(batches, len(levels), teacher, self._keep, self._noised)
            samples, denoised = _joined(kept)
            return replace(self.fitted, log_snr=stops.log_snr[1:], samples=samples[1:], denoised=denoised[1:])

        steps = range(1, request.count) if batches else ()
        entries = (plan_run(self.spec, replace(request, entry=step)).plan.levels[step].log_snr for step in steps)
        return Entries([level for level in entries if level < spec.span(request.mu).clean - NEARLY_CLEAN], solve)
