"""Using a pipeline as a denoiser, so that its guidance, conditioning and latent packing all stay its own."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffusers_schedules.interop.planning import Planned
from diffusers_schedules.interop.request import Request
from diffusers_schedules.interop.run import Run
from diffusers_schedules.interop.scheduler import CPU, LogSNRScheduler
from diffusers_schedules.interop.step_output import StepOutput
from diffusers_schedules.interop.tuned import request_of
from diffusers_schedules.solvers.denoiser import Estimate

DENOISERS = ("unet", "transformer")
CONDITIONS = ("prompt", "prompt_embeds", "class_labels")
SET_BY_TUNING = ("generator", "latents", "timesteps", "sigmas", "num_images_per_prompt", "tolerance")

OnStep = Callable[[Tensor, Tensor], Tensor]


class _Finished(Exception):
    """Leaves the pipeline before it decodes anything."""


class _Spy(LogSNRScheduler):
    """Hands the pipeline chosen timesteps, and each (model output, sample) to a function that gives the next sample."""

    on_step: OnStep
    on_request: Callable[[Request], Tensor]

    def start(self, request: Request, planned: Planned) -> Run:
        run = super().start(request, planned)
        run.shown = self.on_request(request).to(request.device)
        return run

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        raise ValueError("`tune` needs a pipeline that starts from pure noise; tune the text-to-image pipeline.")

    def step(  # type: ignore[override]
        self,
        model_output: Tensor,
        timestep: Any,
        sample: Tensor,
        eta: float = 0.0,
        generator: Any = None,
        return_dict: bool = True,
    ) -> Any:
        return StepOutput(self.on_step(model_output, sample).to(sample), lambda: sample)


class Driver:
    """Runs numbered batches through a shallow copy of a pipeline; the user's own is never changed."""

    def __init__(
        self,
        pipe: Any,
        config: Any,
        batch_size: int,
        seed: int,
        arguments: dict[str, Any],
        on_calls: Callable[[int], Any],
    ) -> None:
        takes = inspect.signature(pipe.__call__).parameters
        for name in arguments:
            if name in SET_BY_TUNING or name not in takes:
                reason = "sets it itself" if name in SET_BY_TUNING else f"cannot pass it to {type(pipe).__name__}"
                raise ValueError(f"Leave `{name}` out: tuning {reason}.")
        self.arguments = {k: [v] if k == "prompt" and isinstance(v, str) else v for k, v in arguments.items()}
        given = [len(self.arguments[name]) for name in CONDITIONS if self.arguments.get(name) is not None]
        if given == [0] or (not given and "batch_size" not in takes):
            wanted = " or ".join(f"`{name}`" for name in CONDITIONS if name in takes)
            raise ValueError(f"Pass {wanted} to `tune`: a list like those that you will sample with.")
        self.conditions = given[0] if given else 0
        self.batch_size, self.seed, self.on_calls = batch_size, seed, on_calls
        self.shape_can_change = "height" in takes
        self.request: list[float] = []
        self.pipe = copy.copy(pipe)
        self.pipe.set_progress_bar_config(disable=True)
        self.pipe.scheduler = self.spy = _Spy.from_config(config)
        self._skipping = False
        for name in DENOISERS:
            if isinstance(model := getattr(pipe, name, None), torch.nn.Module):
                vars(self.pipe)[name] = self._skippable(model)

    def _skippable(self, model: torch.nn.Module) -> torch.nn.Module:
        """The same weights, behind a `forward` that repeats its last answer while nobody is listening."""
        twin = copy.copy(model)
        last: list[Any] = []

        def forward(*args: Any, **kwargs: Any) -> Any:
            if not (self._skipping and last):
                last[:] = [model.forward(*args, **kwargs)]
            return last[0]

        vars(twin)["forward"] = forward
        return twin

    def _batch_arguments(self, batch: int) -> dict[str, Any]:
        """Held-out batches have negative numbers, and keep a quarter of the prompts to themselves if there are 8."""
        entropy = np.random.SeedSequence([self.seed, abs(batch), batch < 0]).generate_state(1)[0]
        arguments = {**self.arguments, "generator": torch.Generator().manual_seed(int(entropy))}
        if not self.conditions:
            return arguments | {"batch_size": self.batch_size}
        pool = list(range(self.conditions))
        if self.conditions >= 8 and "class_labels" not in self.arguments:
            pool = [index for index in pool if (index % 4 == 3) == (batch < 0)]
        chosen = [pool[(batch * self.batch_size + place) % len(pool)] for place in range(self.batch_size)]
        for name, value in self.arguments.items():
            listed = isinstance(value, list | tuple | Tensor) and len(value) == self.conditions
            if listed and ("prompt" in name or name in ("class_labels", "image", "control_image")):
                arguments[name] = value[chosen] if isinstance(value, Tensor) else [value[index] for index in chosen]
        if isinstance(arguments.get("negative_prompt"), str):
            arguments["negative_prompt"] = [arguments["negative_prompt"]] * self.batch_size
        return arguments

    def _drive(self, batch: int, steps: int, on_request: Callable[..., Tensor], on_step: OnStep) -> None:
        self.spy.on_request, self.spy.on_step = on_request, on_step
        with suppress(_Finished):
            self.pipe(num_inference_steps=steps, **self._batch_arguments(batch))
            raise ValueError(f"{type(self.pipe).__name__} did not run all its steps, so it cannot be tuned this way.")

    def run(
        self, batch: int, scheduler: LogSNRScheduler, steps: int, own_grid: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The samples and model outputs at each call of a whole run, and its result.

        With `own_grid` the scheduler places its steps, whatever `sigmas` the pipeline asks for.
        """
        samples: list[Tensor] = []
        outputs: list[Tensor] = []

        def on_request(request: Request) -> Tensor:
            self.request = request_of(request)
            request = replace(
                request, device=CPU, num_inference_steps=steps, sigmas=None if own_grid else request.sigmas
            )
            return scheduler.start(request, scheduler.plan(request)).timesteps

        def on_step(output: Tensor, sample: Tensor) -> Tensor:
            result = scheduler.step(output, scheduler.timesteps[len(outputs)], sample).prev_sample
            samples.append(sample.float().cpu())
            outputs.append(output.float().cpu())
            self.on_calls(self.batch_size)
            if len(outputs) < len(scheduler.timesteps):
                return result
            if not result.isfinite().all() and own_grid:
                raise FloatingPointError("The pipeline gave a non-finite result; check its weights and its precision.")
            samples.append(result.float().cpu())
            raise _Finished

        self._skipping = False
        self._drive(batch, steps, on_request, on_step)
        self.batch_rows = len(samples[-1])
        return torch.stack(samples[:-1]), torch.stack(outputs), samples[-1]

    def __call__(self, sample: Tensor, log_snr: Tensor) -> Estimate:
        """The pipeline as a `Denoiser` of the first batches' samples."""
        timestep = self.spy.clock.timesteps(log_snr).item()
        outputs = [self.output_at(batch, part, timestep) for batch, part in enumerate(sample.split(self.batch_rows))]
        return Estimate(self.spy.prediction, torch.cat(outputs), sample, log_snr)

    def output_at(self, batch: int, sample: Tensor, timestep: float) -> Tensor:
        """The model's output for any sample: a two-step run whose first step is skipped and leads to `sample`."""
        answer = []

        def on_step(output: Tensor, _: Tensor) -> Tensor:
            if self._skipping:
                self._skipping = False
                return sample
            answer.append(output.float().cpu())
            raise _Finished

        self._skipping = True
        self._drive(batch, 2, lambda *_: torch.tensor([timestep, timestep]), on_step)
        self.on_calls(self.batch_size)
        return answer[0]
