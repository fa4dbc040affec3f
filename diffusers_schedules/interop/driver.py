"""Whole runs of a pipeline, so that its guidance, conditioning, offloading and step numbers all stay its own."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import TypeVar

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object, parse_flag_from_env
from diffusers import DiffusionPipeline
from torch import Tensor

from diffusers_schedules.interop.callers import GUIDANCES
from diffusers_schedules.interop.conditions import Conditions, wearing
from diffusers_schedules.interop.planning import Planned
from diffusers_schedules.interop.request import Request
from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.solvers import stepping
from diffusers_schedules.solvers.plan import Plan

# From this many prompts up, a quarter are kept for the held-out batches.
FEWEST_SPLIT = 8

Planner = Callable[[Request], Planned]
# The sample that a run has at its second call, in place of what its first step gave.
Restart = Callable[[Plan], Tensor]
Kept = TypeVar("Kept")


class _Finished(Exception):
    """Leaves the pipeline before it decodes anything."""


@dataclass
class Record:
    """The sample at each call and then the result, and x̂₀ at each call, on the CPU."""

    request: Request
    plan: Plan
    samples: list[Tensor] = field(default_factory=list)
    denoised: list[Tensor] = field(default_factory=list)


class _Recorder(LogSNRScheduler):
    """Follows the plan that `planner` makes, and keeps a `record` of the run."""

    def __init__(
        self, like: LogSNRScheduler, planner: Planner, restart: Restart | None, on_call: Callable[[], object]
    ) -> None:
        super().__init__()
        self._adopt(like.spec)
        self.planner, self.restart, self.on_call = planner, restart, on_call

    def plan(self, request: Request) -> Planned:
        if request.timesteps or request.caller.strength < 1:
            raise _cannot_tune()
        planned = self.planner(request)
        self.record = Record(request, planned.plan)
        return planned

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        raise _cannot_tune()

    @wraps(LogSNRScheduler.step)
    def step(self, model_output, timestep, sample, *args, **kwargs):  # type: ignore[no-untyped-def]
        record, output = self.record, super().step(model_output, timestep, sample, *args, **kwargs)
        if self.step_index != len(record.samples) + 1 or kwargs.get("per_token_timesteps") is not None:
            raise ValueError("`tune` needs a pipeline that takes each step once, at one noise level.")
        record.denoised.append(stepping.denoised(record.plan, len(record.samples), model_output, sample).float().cpu())
        record.samples.append(sample.float().cpu().clone())
        self.on_call()
        if self.restart and len(record.samples) == 1:
            output[0].copy_(self.restart(record.plan))
            self._restart(self._running(), 1)
        if len(record.samples) == record.plan.calls:
            record.samples.append(output[0].float().cpu())
            raise _Finished
        return output


def _cannot_tune() -> ValueError:
    return ValueError(
        "`tune` needs a pipeline that starts from pure noise and leaves the timesteps to its scheduler. "
        "A text-to-image pipeline's fit serves img2img too."
    )


def _replaying(encode: Callable[..., object], answers: list[object]) -> Callable[..., object]:
    """A pipeline encodes the same prompts in the same order on every run, so the first run's answers serve."""
    known = list(answers)

    def replay(*args: object, **kwargs: object) -> object:
        if not known:
            answers.append(encode(*args, **kwargs))
        return known.pop(0) if known else answers[-1]

    return replay


class Driver:
    """Runs numbered batches, each with its own noise, prompts and guidance. Held-out ones have negative numbers."""

    def __init__(
        self, pipe: DiffusionPipeline, scheduler: LogSNRScheduler, conditions: Conditions, batch_size: int, seed: int
    ) -> None:
        self.pipe, self.scheduler, self.conditions = pipe, scheduler, conditions
        self.batch_size, self.seed = batch_size, seed
        self.encoded: dict[tuple[int, ...], list[object]] = {}
        self.on_calls: Callable[[int], object] = lambda _: None

    def _chosen(self, batch: int) -> tuple[int, ...]:
        """The prompts go round in fixed groups, so that each group is encoded once."""
        pool = list(range(max(1, self.conditions.count)))
        if len(pool) >= FEWEST_SPLIT and self.conditions.name != "class_labels":
            pool = [index for index in pool if (index % 4 == 3) == (batch < 0)]
        first = batch % math.ceil(len(pool) / self.batch_size) * self.batch_size
        return tuple(pool[(first + place) % len(pool)] for place in range(self.batch_size))

    def run(self, batch: int, steps: int, planner: Planner, restart: Restart | None = None) -> Record:
        recorder = _Recorder(self.scheduler, planner, restart, lambda: self.on_calls(self.batch_size))
        attributes: dict[str, object] = {"scheduler": recorder, "_progress_bar_config": {"disable": True}}
        chosen, entropy = self._chosen(batch), np.random.SeedSequence([self.seed, abs(batch), batch < 0])
        generator = torch.Generator().manual_seed(int(entropy.generate_state(1)[0]))
        if hasattr(self.pipe, "encode_prompt"):
            attributes["encode_prompt"] = _replaying(self.pipe.encode_prompt, self.encoded.setdefault(chosen, []))
        arguments = self.conditions.of(chosen)
        for name in GUIDANCES:
            if isinstance(scales := arguments.get(name), list | tuple) and scales:
                arguments[name] = scales[batch % len(scales)]
        with wearing(self.pipe, **attributes), suppress(_Finished):
            self.pipe(**arguments, num_inference_steps=steps, generator=generator)
            raise ValueError(f"{type(self.pipe).__name__} did not run all its steps, so it cannot be tuned.")
        return recorder.record

    def runs(
        self,
        batches: Sequence[int],
        steps: int,
        planner: Planner,
        keep: Callable[[int, Record], Kept],
        restart: Callable[[int, Plan], Tensor] | None = None,
    ) -> list[Kept]:
        """What `keep` takes from each batch. Under `accelerate launch`, each process runs a share and gets them all."""
        rank, processes = 0, process_count()
        if processes > 1:
            rank = PartialState().process_index
        own = batches[rank::processes]
        kept = [
            (batch, keep(batch, self.run(batch, steps, planner, restart and partial(restart, batch)))) for batch in own
        ]
        by_batch = dict(gather_object(kept) if processes > 1 else kept)
        return [by_batch[batch] for batch in batches]

    @contextmanager
    def without_caches(self) -> Iterator[None]:
        """A cache of a transformer's blocks is an approximation, which a reference must not share."""
        parts = self.pipe.components.values()
        cached = {part: part._cache_config for part in parts if getattr(part, "is_cache_enabled", False)}
        for part in cached:
            part.disable_cache()
        try:
            yield
        finally:
            for part, config in cached.items():
                part.enable_cache(config)


def process_count() -> int:
    # Making accelerate's state is not undone, so a lone process leaves it alone.
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    return PartialState(parse_flag_from_env("ACCELERATE_USE_CPU")).num_processes if launched else 1
