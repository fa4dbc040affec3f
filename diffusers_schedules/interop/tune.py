"""`tune`: references, a fit for each step count, and a check on held-out noise."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch
from diffusers import DiffusionPipeline
from torch import Tensor
from tqdm.auto import tqdm

from diffusers_schedules.checks import check_count
from diffusers_schedules.interop.callers import Caller
from diffusers_schedules.interop.conditions import Conditions, default_batch_size
from diffusers_schedules.interop.defaults import solver_of
from diffusers_schedules.interop.driver import Driver, Planner, Record, process_count
from diffusers_schedules.interop.planning import Planned, plan_over, plan_run
from diffusers_schedules.interop.request import Request
from diffusers_schedules.interop.source import needs_whole_timesteps
from diffusers_schedules.interop.stops import levels_from, on_clock, to_clean_end
from diffusers_schedules.interop.tuned import TunedScheduler, fitted_plan, sigmas_of
from diffusers_schedules.solvers.plan import Plan
from diffusers_schedules.tuning import stored
from diffusers_schedules.tuning.costs import Costs
from diffusers_schedules.tuning.errors import rmse
from diffusers_schedules.tuning.fit import Bounds, Entries, Trajectories, fit_sampler
from diffusers_schedules.tuning.layout import Layout
from diffusers_schedules.tuning.reference import Reference, tile_size, tiles
from diffusers_schedules.tuning.sampler import Fit, Scope
from diffusers_schedules.tuning.spectrum import Spectrum

MAX_REFERENCE_BYTES = 2**30
# At a lower log-SNR than this, a first call sees next to nothing in its noise.
NEARLY_BLIND = -6.0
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


class _Tuner:
    """The references of one pipeline, and the fits to them. `first` is any run of it."""

    def __init__(self, driver: Driver, first: Record, costs: Costs) -> None:
        self.driver, self.costs, self.spec = driver, costs, driver.scheduler.spec
        self.layout = Layout.of(tuple(first.samples[0].shape[1:]), first.request.caller.latent_size)
        # Two float32 tensors are kept at each level.
        self.tile_numbers = MAX_REFERENCE_BYTES // (8 * costs.steps * len(costs.fitting))
        with driver.without_caches():
            kept = driver.runs(costs.fitting, costs.steps, self._teacher, self._keep)
            self.truth = self._results(costs.steps, self._teacher)
        self.scope, means = self._scope(first.request.caller, kept), None
        if self.scope.mean is not None:
            pictures = self.layout.pictures(first.samples[0])
            mean = Spectrum.of(pictures, self.scope.side).from_coarse(self.scope.mean).expand_as(pictures)
            means = torch.cat([self._tiles(batch, [self.layout.samples(mean)])[0] for batch in costs.fitting])
        plan = self._teacher(replace(first.request, num_inference_steps=costs.steps, sigmas=None)).plan
        samples, denoised = _joined(kept)
        guidance, self.originals = fmean(self.scope.guidance), [k.result for k in kept if k.result is not None]
        self.reference = Reference(plan.prediction, plan.log_snr, samples, denoised, means, guidance)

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

    def _teacher(self, request: Request) -> Planned:
        own = replace(request, num_inference_steps=request.count, sigmas=None)
        return plan_run(replace(self.spec, grid="auto"), own)

    def _tiles(self, batch: int, samples: list[Tensor]) -> Tensor:
        return torch.stack([tiles(self.layout, part, self.tile_numbers, batch) for part in samples])

    def _keep(self, batch: int, record: Record) -> _Kept:
        if not (result := record.samples[-1]).isfinite().all():
            raise FloatingPointError("The pipeline gave a non-finite result; check its weights and its precision.")
        samples, denoised = self._tiles(batch, record.samples), self._tiles(batch, [*record.denoised, result])
        whole = result if batch < max(self.costs.entered.values(), default=0) else None
        return _Kept(samples, denoised, self.layout.pictures(result).mean(0), record.request.caller.guidance, whole)

    def _results(self, count: int, planner: Planner) -> Tensor:
        return torch.cat(self.driver.runs(self.costs.held_out, count, planner, lambda _, record: record.samples[-1]))

    def _following(self, fit: Fit) -> Planner:
        return lambda request: fitted_plan(self.spec, request, self.scope, fit)

    def _part(self, batches: range) -> Trajectories:
        def keep(batch: int, record: Record) -> Tensor:
            return self._tiles(batch, record.denoised)

        def run(fit: Fit) -> Tensor:
            return torch.cat(self.driver.runs(batches, len(fit.log_snr), self._following(fit), keep), dim=1)

        each = len(self.reference.results) // len(self.costs.fitting)
        return Trajectories(self.reference.part(slice(each * batches.start, each * batches.stop)), run)

    def _bounds(self, request: Request) -> Bounds:
        count, (plan, noise_scale) = request.count, self._teacher(request)
        first, blind = max(plan.levels[0].log_snr, stored.PURE_NOISE), NEARLY_BLIND + self.spec.span(request.mu).shift
        if "height" not in self.driver.conditions.takes and first < blind - 1 and noise_scale == 1:
            # The first call gets the raw noise but is told of less, and then shows far more of the image.
            first = max(first, blind - max(0, count - 5) ** 0.5 / 2)
        # A flow's pipeline does not scale its noise to a later start.
        may_move = first >= blind - 2 and noise_scale == 1 and plan.prediction.process == "vp"
        return Bounds(first, may_move, self.spec.span(request.mu).clean)

    def _noised(self, batch: int, plan: Plan) -> Tensor:
        """The start of an img2img run. Every other picture came from its neighbour's prompt."""
        pictures, level = self.originals[batch].clone(), plan.levels[1]
        pictures[::2] = pictures.roll(1, 0)[::2]
        generator = torch.Generator().manual_seed(batch * stored.MAX_STEPS * 4 + plan.calls)
        return level.a * pictures + level.b * torch.randn(pictures.shape, generator=generator, dtype=pictures.dtype)

    def _entries(self, request: Request) -> Entries:
        """A noised picture is unlike a guided run at the same level, so img2img needs references of its own."""
        spec, batches = replace(self.spec, grid="auto"), range(self.costs.entered.get(request.count, 0))

        def solve(level: float, steps: int) -> Reference:
            levels = torch.cat([self.reference.log_snr[:1], levels_from(spec, request, level, steps)])
            stops = on_clock(spec.noise.clock, to_clean_end(levels), needs_whole_timesteps(spec, request))
            teacher = partial(plan_over, spec, stops=stops, solver=solver_of(spec, request.mu))
            with self.driver.without_caches():
                kept = self.driver.runs(batches, len(levels), teacher, self._keep, self._noised)
            samples, denoised = _joined(kept)
            return replace(self.reference, log_snr=stops.log_snr[1:], samples=samples[1:], denoised=denoised[1:])

        steps = range(1, request.count) if batches else ()
        entries = (plan_run(self.spec, replace(request, entry=step)).plan.levels[step].log_snr for step in steps)
        return Entries([level for level in entries if level < spec.span(request.mu).clean - NEARLY_CLEAN], solve)

    def sampler(self, count: int) -> tuple[stored.Sampler, dict[str, float]]:
        """The sampler for a step count, and the held-out errors without and with it."""
        untuned = self.driver.runs(
            self.costs.held_out,
            count,
            self.driver.scheduler.plan,
            lambda _, record: (record.request, record.samples[-1]),
        )
        request, before = untuned[0][0], rmse(torch.cat([result for _, result in untuned]), self.truth)
        tried = self.costs.fitting[: self.costs.trial]
        taught = 2 * len(tried) // 3
        trial = (self._part(tried[:taught]), self._part(tried[taught:])) if tried else None
        data = self._part(self.costs.fitting)
        fits = fit_sampler(data, trial, self._entries(request), self.scope.side, count, self._bounds(request))
        after = rmse(self._results(count, self._following(fits[0])), self.truth)
        return stored.Sampler(sigmas_of(request), fits), {"before": before, "after": min(before, after)}


def _step_counts(num_inference_steps: int | Sequence[int]) -> list[int]:
    counts = list(num_inference_steps) if isinstance(num_inference_steps, Sequence) else [num_inference_steps]
    check_count("len(num_inference_steps)", len(counts), most=stored.MAX_STEP_COUNTS)
    for count in counts:
        check_count("num_inference_steps", count, most=stored.MAX_STEPS)
    return sorted(set(counts))


@torch.inference_mode(False)
@torch.no_grad()
def tune(
    pipe: DiffusionPipeline,
    num_inference_steps: int | Sequence[int] = 5,
    *,
    budget: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
    **call_arguments: object,
) -> TunedScheduler:
    """Fit a few-step sampler to a pipeline. It needs no data, and leaves the pipeline and its weights alone.

    Args:
        pipe: Any supported pipeline that starts from pure noise.
        num_inference_steps: One or more step counts, each up to 32. They share one set of reference trajectories.
        budget: About how many model calls to spend, counted per image. The default follows the sample's size, from 740
            at Flux's 1,024 px to 32,000. Each further step count adds up to half as many again.
        batch_size: Images for each pipeline call. By default 16, or 2 for a pipeline with an autoencoder.
        **call_arguments: What you will call the pipeline with: a list as `prompt` or `class_labels`, `guidance_scale`,
            `height`, `width` and so on. A list as `guidance_scale` or `true_cfg_scale` gives one fit for that range.

    Returns:
        A scheduler whose `report` holds the error before and after, on held-out noise. A step count at which tuning
        did not help is left untuned.
    """
    if not isinstance(pipe, DiffusionPipeline):
        raise ValueError(f"`tune` cannot drive a {type(pipe).__name__}; tune the model's `DiffusionPipeline`.")
    counts = _step_counts(num_inference_steps)
    if budget is not None:
        check_count("budget", budget)
    check_count("seed", seed, least=0)
    batch_size = default_batch_size(pipe) if batch_size is None else batch_size
    check_count("batch_size", batch_size)
    untuned = TunedScheduler.from_config(pipe.scheduler.config, tuned=None, solver=None, grid=None)
    driver = Driver(pipe, untuned, Conditions(pipe, call_arguments, "tune"), batch_size, seed)
    # Only a run shows the sample's size.
    with driver.without_caches():
        first = driver.run(0, 1, untuned.plan)
    # The references for img2img have other step numbers than the real runs, so nothing may switch at one.
    prompted = driver.conditions.name in ("prompt", "prompt_embeds") and not first.request.caller.on_source_levels
    costs = Costs.within(budget, counts, batch_size, first.samples[0].numel() // batch_size, prompted)
    if progress:
        tqdm.write(
            f"Tuning will take up to {costs.calls:,} model calls, as many as {costs.calls // 25:,} images of 25 steps, "
            "and up to a few minutes of fitting for each step count."
        )
    with tqdm(total=costs.calls // process_count(), desc="Tuning", unit="call", disable=not progress) as bar:
        driver.on_calls = bar.update
        bar.update(batch_size)
        tuner = _Tuner(driver, first, costs)
        fitted = {count: tuner.sampler(count) for count in counts}
    samplers = {count: sampler for count, (sampler, errors) in fitted.items() if errors["after"] < errors["before"]}
    tuning = stored.Tuning(tuner.scope, samplers, {count: errors for count, (_, errors) in fitted.items()})
    scheduler = TunedScheduler.from_config(untuned.config, tuned=stored.write(tuning))
    if progress:
        tqdm.write(repr(scheduler))
    return scheduler
