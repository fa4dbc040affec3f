"""`tune`: references, a search over grids, and a check on held-out noise."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from tqdm.auto import tqdm

from diffusers_schedules.checks import check_count
from diffusers_schedules.interop.driver import Driver
from diffusers_schedules.interop.request import Request
from diffusers_schedules.interop.scheduler import CPU, LogSNRScheduler
from diffusers_schedules.interop.tuned import TunedScheduler, first_order_plan
from diffusers_schedules.solvers.plan import Plan
from diffusers_schedules.tuning import stored
from diffusers_schedules.tuning.errors import rmse
from diffusers_schedules.tuning.fit import Fitter
from diffusers_schedules.tuning.reference import Reference
from diffusers_schedules.tuning.sampler import Fit
from diffusers_schedules.tuning.search import search_grid, starting_grids
from diffusers_schedules.tuning.spectrum import Spectrum

DEFAULT_BUDGET = 5000
MAX_STEP_COUNTS = 8
REFERENCE_STEPS = 24
# The share of the budget that goes to reference trajectories.
REFERENCE_SHARE = 0.45
MAX_REFERENCE_BYTES = 2**30
HELD_OUT_SHARE = 1 / 6
# Refiners remove grain, which RMSE barely sees, so a refined fit is kept unless its RMSE is this many times higher.
REFINED_MARGIN = 1.15


def _step_counts(num_inference_steps: int | Sequence[int]) -> list[int]:
    counts = list(num_inference_steps) if isinstance(num_inference_steps, Sequence) else [num_inference_steps]
    check_count("len(num_inference_steps)", len(counts), most=MAX_STEP_COUNTS)
    for count in counts:
        check_count("num_inference_steps", count, most=stored.MAX_STEPS)
    return sorted(set(counts))


def _references(driver: Driver, teacher: LogSNRScheduler, steps: int, batches: int) -> Reference:
    """Up to `batches` batches of trajectories, fewer if they would not fit in memory."""
    samples, outputs, result = driver.run(0, teacher, steps, own_grid=True)
    batches = max(1, min(batches, MAX_REFERENCE_BYTES // (samples.nbytes + outputs.nbytes)))
    stores = [part.repeat_interleave(batches, dim=1) for part in (samples, outputs, result[None])]
    for batch in range(batches):
        if batch:
            samples, outputs, result = driver.run(batch, teacher, steps, own_grid=True)
        for store, part in zip(stores, (samples, outputs, result[None])):
            store.chunk(batches, dim=1)[batch].copy_(part)
    return Reference(
        teacher.prediction, teacher.log_snr(teacher.timesteps), stores[0], stores[1], stores[2][0], len(result)
    )


@torch.no_grad()
def tune(
    pipe: Any,
    num_inference_steps: int | Sequence[int] = 5,
    *,
    budget: int = DEFAULT_BUDGET,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
    **call_arguments: Any,
) -> TunedScheduler:
    """Fit a few-step sampler to a pipeline. It needs no data, and leaves the pipeline and its weights alone.

    Args:
        pipe: Any supported pipeline that starts from pure noise.
        num_inference_steps: One or more step counts, each up to 32. They share one set of reference trajectories.
        budget: About how many model calls to spend, counted per image. More gives a closer fit. Each further step
            count adds about half as many again.
        batch_size: Images for each pipeline call. By default 16, or 2 for a pipeline with an autoencoder.
        **call_arguments: What you will call the pipeline with: a list as `prompt` or `class_labels`, `guidance_scale`,
            `height`, `width` and so on.

    Returns:
        A scheduler whose `report` holds the error before and after, on held-out noise. A step count at which tuning
        did not help is left untuned.
    """
    counts = _step_counts(num_inference_steps)
    check_count("budget", budget)
    check_count("seed", seed, least=0)
    if batch_size is None:
        batch_size = 2 if {"vae", "vqvae"} & pipe.components.keys() else 16
    check_count("batch_size", batch_size)
    untuned = TunedScheduler.from_config(pipe.scheduler.config, tuned=None, solver=None, grid=None)
    teacher = TunedScheduler.from_config(untuned.config, solver="adams", grid="auto")
    steps = max(REFERENCE_STEPS, 3 * counts[-1])
    batches = max(2, round(budget * REFERENCE_SHARE / steps / batch_size))
    held_out = range(-math.ceil(batches * HELD_OUT_SHARE), 0)
    checking = 3 * len(held_out) * batch_size
    allowance = {count: max(0, budget * (1 - REFERENCE_SHARE) - checking * count) for count in counts}
    planned = batches * batch_size * steps + sum(allowance.values()) + checking * sum(counts)

    with tqdm(total=round(planned), desc="Tuning", unit="call", disable=not progress) as bar:
        driver = Driver(pipe, untuned.config, batch_size, seed, call_arguments, bar.update)
        try:
            reference = _references(driver, teacher, steps, batches - len(held_out))
            truth = torch.cat([driver.run(batch, teacher, steps, own_grid=True)[2] for batch in held_out])
            shape = reference.results.shape[1:]
            spectrum = Spectrum(shape, reference.results.device)
            # With prompts or classes, the mean image would pull every picture towards those that were tuned on.
            with_mean = spectrum.bases and not driver.conditions
            mean = spectrum.coarse(spectrum.forward(reference.results.mean(0))) if with_mean else None

            def first_order(log_snr: list[float]) -> Plan:
                return first_order_plan(untuned.spec, Request(len(log_snr), CPU), log_snr).plan

            def held_out_error(scheduler: LogSNRScheduler, count: int) -> float:
                return rmse(torch.cat([driver.run(batch, scheduler, count)[2] for batch in held_out]), truth)

            def checked(fit: Fit) -> tuple[float, float, Fit]:
                fit, count = replace(fit, request=driver.request), len(fit.log_snr)
                alone = TunedScheduler.from_config(untuned.config, tuned=stored.write({count: fit}, {}))
                error = held_out_error(alone, count)
                return error / (REFINED_MARGIN if fit.refiners else 1), error, fit

            fitter, kept, report = Fitter(driver, first_order, reference, batch_size, mean), {}, {}
            for count in counts:
                before = held_out_error(teacher, count)
                levels = teacher.log_snr(teacher.timesteps).tolist()
                fixed_start = driver.shape_can_change or teacher.init_noise_sigma != 1
                fits = search_grid(fitter, starting_grids(levels, teacher.span(), fixed_start), allowance[count])
                helpful = [result for result in map(checked, fits) if result[1] < before]
                _, after, fit = min(helpful, key=lambda result: result[0], default=(0, before, None))
                report[count] = {"before": before, "after": after}
                if fit:
                    kept[count] = fit
        finally:
            pipe.maybe_free_model_hooks()
        bar.total = bar.n
    scheduler = TunedScheduler.from_config(untuned.config, tuned=stored.write(kept, report))
    if progress:
        tqdm.write(repr(scheduler))
    return scheduler
