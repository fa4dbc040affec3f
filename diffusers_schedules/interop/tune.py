"""`tune`: a fit to a pipeline's references for each step count, and a check on held-out noise."""

from collections.abc import Sequence

import torch
from diffusers import DiffusionPipeline
from torch import Tensor
from tqdm.auto import tqdm

from diffusers_schedules.checks import check_count
from diffusers_schedules.interop.conditions import Conditions, default_batch_size
from diffusers_schedules.interop.driver import Driver, Planner, Record, process_count
from diffusers_schedules.interop.prompts import PROMPTS
from diffusers_schedules.interop.references import References
from diffusers_schedules.interop.request import Request
from diffusers_schedules.interop.tuned import TunedScheduler, fitted_plan, sigmas_of
from diffusers_schedules.tuning import stored
from diffusers_schedules.tuning.costs import Costs
from diffusers_schedules.tuning.errors import rmse
from diffusers_schedules.tuning.fit import Bounds, Trajectories, fit_sampler
from diffusers_schedules.tuning.sampler import Fit

# At a lower log-SNR than this, a first call sees next to nothing in its noise.
NEARLY_BLIND = -6.0


def _following(references: References, fit: Fit) -> Planner:
    return lambda request: fitted_plan(references.spec, request, references.scope, fit)


def _part(references: References, batches: range) -> Trajectories:
    def keep(batch: int, record: Record) -> Tensor:
        return references.tiles(batch, record.denoised)

    def run(fit: Fit) -> Tensor:
        return torch.cat(references.driver.runs(batches, len(fit.log_snr), _following(references, fit), keep), dim=1)

    each = len(references.fitted.results) // len(references.costs.fitting)
    return Trajectories(references.fitted.part(slice(each * batches.start, each * batches.stop)), run)


def _bounds(references: References, request: Request) -> Bounds:
    (plan, noise_scale), span = references.teacher(request), references.spec.span(request.mu)
    first, blind = max(plan.levels[0].log_snr, stored.PURE_NOISE), NEARLY_BLIND + span.shift
    if "height" not in references.driver.conditions.takes and first < blind - 1 and noise_scale == 1:
        # The first call gets the raw noise but is told of less, and then shows far more of the image.
        first = max(first, blind - max(0, request.count - 5) ** 0.5 / 2)
    # A flow's pipeline does not scale its noise to a later start.
    may_move = first >= blind - 2 and noise_scale == 1 and plan.prediction.process == "vp"
    return Bounds(first, may_move, span.clean)


def _sampler(references: References, count: int) -> tuple[stored.Sampler, dict[str, float]]:
    """The sampler for a step count, and the held-out errors without and with it."""
    driver, costs = references.driver, references.costs
    untuned = driver.runs(costs.held_out, count, driver.scheduler.plan, lambda _, run: (run.request, run.samples[-1]))
    request, before = untuned[0][0], rmse(torch.cat([result for _, result in untuned]), references.truth)
    tried, taught = costs.fitting[: costs.trial], 2 * costs.trial // 3
    trial = (_part(references, tried[:taught]), _part(references, tried[taught:])) if tried else None
    data, bounds = _part(references, costs.fitting), _bounds(references, request)
    fits = fit_sampler(data, trial, references.entries(request), references.scope.side, count, bounds)
    after = rmse(references.held_out(count, _following(references, fits[0])), references.truth)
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
            Without `prompt`, a text-to-image or text-to-video pipeline gets 192 varied ones.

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
    driver = Driver(pipe, untuned, Conditions(pipe, call_arguments, "tune", PROMPTS), batch_size, seed)
    # Only a run shows the sample's size.
    with driver.without_caches():
        first = driver.run(0, 1, untuned.plan)
    # The references for img2img have other step numbers than the real runs, so nothing may switch at one.
    prompted = driver.conditions.name in ("prompt", "prompt_embeds") and not first.request.caller.on_source_levels
    costs = Costs.within(budget, counts, batch_size, first.samples[0].numel() // batch_size, prompted)
    if progress:
        tqdm.write(
            f"Tuning will take up to {costs.calls:,} model calls, as many as {costs.calls // 25:,} images of 25 steps, "
            "and for each step count a few minutes of fitting, or more with a large `budget`."
        )
    with tqdm(total=costs.calls // process_count(), desc="Tuning", unit="call", disable=not progress) as bar:
        driver.on_calls = bar.update
        bar.update(batch_size)
        references = References(driver, first, costs)
        fitted = {count: _sampler(references, count) for count in counts}
    samplers = {count: sampler for count, (sampler, errors) in fitted.items() if errors["after"] < errors["before"]}
    tuning = stored.Tuning(references.scope, samplers, {count: errors for count, (_, errors) in fitted.items()})
    scheduler = TunedScheduler.from_config(untuned.config, tuned=stored.write(tuning))
    if progress:
        tqdm.write(repr(scheduler))
    return scheduler
