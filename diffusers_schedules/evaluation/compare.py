"""`compare`: schedulers against the converged images, on the user's own model."""

import copy
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from diffusers import DiffusionPipeline, SchedulerMixin
from torch import Tensor
from tqdm.auto import tqdm

from diffusers_schedules.checks import check_count
from diffusers_schedules.evaluation.comparison import Comparison, Failure, Kind, Result
from diffusers_schedules.interop.conditions import Conditions, default_batch_size, wearing
from diffusers_schedules.interop.prompts import NEVER_FITTED
from diffusers_schedules.interop.rivals import stock_rivals
from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.interop.stock import CONSISTENCY
from diffusers_schedules.interop.tuned import TunedScheduler
from diffusers_schedules.interop.units import Units
from diffusers_schedules.tuning.errors import rmse

REFERENCE_STEPS = 64
DEFAULT_IMAGES = 8


@dataclass(frozen=True)
class _Sampler:
    """Image i always has the noise of seed + i, and condition i, going round."""

    pipe: DiffusionPipeline
    conditions: Conditions
    count: int
    batch_size: int
    seed: int

    def images(self, scheduler: SchedulerMixin, steps: int) -> Tensor:
        with wearing(self.pipe, scheduler=scheduler, _progress_bar_config={"disable": True}):
            batches = [range(self.count)[first:][: self.batch_size] for first in range(0, self.count, self.batch_size)]
            return torch.cat([self._batch(batch, steps) for batch in batches])

    def _batch(self, numbers: range, steps: int) -> Tensor:
        generators = [torch.Generator().manual_seed(self.seed + number) for number in numbers]
        form = {"output_type": "np"} if "output_type" in self.conditions.takes else {}
        output = self.pipe(**self.conditions.of(numbers), **form, num_inference_steps=steps, generator=generators)
        samples = torch.as_tensor(output[0]).float().cpu()
        is_picture = samples.ndim >= 4 and next(iter(output.keys())) in ("images", "frames", "videos")
        if is_picture:
            return 2 * samples.movedim(-1, -3) - 1
        return units.standardised(samples) if (units := Units.of(self.pipe.config)) else samples

    def result(self, name: str, kind: Kind, scheduler: SchedulerMixin, steps: int, converged: Tensor) -> Result:
        start = time.perf_counter()
        images = self.images(scheduler, steps)
        seconds = (time.perf_counter() - start) / self.count
        # A run that blew up is as far off as can be.
        error = rmse(images, converged) if images.isfinite().all() else math.inf
        calls = len(scheduler.timesteps) - (steps - round(steps * _strength(self.conditions))) * scheduler.order
        return Result(name, kind, steps, calls, error, seconds, images)


def _strength(conditions: Conditions) -> float:
    """The share of its steps that an img2img pipeline runs."""
    default = getattr(conditions.takes.get("strength"), "default", 1.0)
    return strength if isinstance(strength := conditions.arguments.get("strength", default), float) else 1.0


def _contenders(
    pipe: DiffusionPipeline, default: LogSNRScheduler, tuned: TunedScheduler | None, steps: int
) -> Iterator[tuple[str, Kind, SchedulerMixin]]:
    own = pipe.scheduler
    if not isinstance(own, LogSNRScheduler):
        # A stock scheduler keeps its run on itself.
        yield type(own).__name__, "own", copy.deepcopy(own)
    elif not isinstance(own, TunedScheduler):
        yield type(own).__name__, "own", copy.copy(own)
    yield "LogSNRScheduler", "default", default
    if tuned is not None and steps in tuned.report:
        yield "TunedScheduler", "tuned", copy.copy(tuned)


@torch.no_grad()
def compare(
    pipe: DiffusionPipeline,
    num_inference_steps: int | Sequence[int] = (5, 10),
    *,
    tuned: TunedScheduler | None = None,
    stock: bool = True,
    num_images: int | None = None,
    batch_size: int | None = None,
    reference_steps: int | None = None,
    seed: int = 0,
    progress: bool = True,
    **call_arguments: object,
) -> Comparison:
    """Run the model's scheduler, the stock ones that suit it, our default and a tuned one on the same noise.

    Args:
        pipe: Any supported pipeline. It is left as it was.
        num_inference_steps: One or more step counts.
        tuned: What `tune` returned. By default the pipeline's scheduler, if that is a tuned one.
        stock: False leaves the stock schedulers out, which take most of the time.
        num_images: By default one for each prompt or class, and at least 8.
        reference_steps: The steps of the converged run. By default 64, or four times the largest count.
        progress: Show a bar, and print the table at the end.
        **call_arguments: What you call the pipeline with: `prompt` or `class_labels`, `guidance_scale` and so on.
            Without `prompt`, a text-to-image or text-to-video pipeline gets some that `tune` never fits to.

    Returns:
        A `Comparison`: `print` it, read its `results`, or save its `picture()`. A stock scheduler that raised an
        error is named in its `failures`, and under the printed table.
    """
    counts = sorted(set(num_inference_steps if isinstance(num_inference_steps, Sequence) else [num_inference_steps]))
    for count in counts or [0]:
        check_count("num_inference_steps", count)
    if num_images is not None:
        check_count("num_images", num_images)
    prompts = NEVER_FITTED[: num_images or DEFAULT_IMAGES]
    conditions = Conditions(pipe, call_arguments, "compare", prompts, also_refused=("output_type", "return_dict"))
    sampler = _Sampler(
        pipe,
        conditions,
        max(DEFAULT_IMAGES, conditions.count) if num_images is None else num_images,
        default_batch_size(pipe) if batch_size is None else batch_size,
        seed,
    )
    reference_steps = max(REFERENCE_STEPS, 4 * counts[-1]) if reference_steps is None else reference_steps
    check_count("batch_size", sampler.batch_size)
    check_count("reference_steps", reference_steps, least=counts[-1] + 1)
    strength = _strength(conditions)
    if uneven := [
        count for count in (*counts, reference_steps) if abs(count * strength - int(count * strength)) > 1e-9
    ]:
        raise ValueError(
            f"At `strength` {strength}, {uneven[0]} steps start at another noise level than the other runs; "
            "make its product with each step count, and with `reference_steps`, a whole number."
        )
    tuned = pipe.scheduler if tuned is None and isinstance(pipe.scheduler, TunedScheduler) else tuned
    default = LogSNRScheduler.from_config(pipe.scheduler.config, solver=None, grid=None)
    if default.spec.source in CONSISTENCY or default.config.get("stochastic_sampling"):
        raise ValueError("This model's steps add fresh noise, so it has no converged image to compare with.")

    with tqdm(desc="Comparing", total=1, unit="run", disable=not progress, leave=False) as bar:
        converged = sampler.images(default, reference_steps)
        if not converged.isfinite().all():
            raise FloatingPointError("The pipeline gave a non-finite result; check its weights and its precision.")
        scales_input = hasattr(pipe, "prepare_latents")
        rivals = list(stock_rivals(default.spec, default.request.mu, scales_input)) if stock else []
        runs = [(*contender, steps) for steps in counts for contender in _contenders(pipe, default, tuned, steps)]
        bar.total = 1 + len(runs) + len(rivals) * len(counts)
        results, failures = [], []
        for run in runs:
            bar.update()
            results.append(sampler.result(*run, converged))
        for steps in counts:
            for name, rival in rivals:
                bar.update()
                try:
                    results.append(sampler.result(name, "stock", rival, steps, converged))
                except (IndexError, ValueError, TypeError, AttributeError, AssertionError) as error:
                    # Some stock grids break down on some curves, or in some pipelines, and are then no rivals.
                    failures.append(Failure(name, steps, f"{type(error).__name__}: {error}".splitlines()[0]))
    comparison = Comparison(converged, results, failures)
    if progress:
        tqdm.write(str(comparison))
    return comparison
