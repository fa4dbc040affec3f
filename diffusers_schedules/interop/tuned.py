"""`TunedScheduler`: a sampler fitted to one model by `tune`."""

import warnings
from dataclasses import replace
from functools import wraps
from typing import ClassVar

import torch
from torch import Tensor

from diffusers_schedules.interop import planning
from diffusers_schedules.interop.planning import Planned
from diffusers_schedules.interop.request import Request
from diffusers_schedules.interop.run import Run
from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.interop.source import Stops, needs_whole_timesteps
from diffusers_schedules.interop.spec import SchedulerSpec
from diffusers_schedules.interop.stock import Config
from diffusers_schedules.interop.stops import on_clock, to_clean_end
from diffusers_schedules.schedules.base import to_device
from diffusers_schedules.solvers.denoiser import Estimate
from diffusers_schedules.solvers.single_step import Euler
from diffusers_schedules.tuning import stored
from diffusers_schedules.tuning.sampler import Corrector, Fit, Scope


def fitted_plan(spec: SchedulerSpec, request: Request, scope: Scope, fit: Fit) -> Planned:
    """First-order steps on the fit's levels, and the fit as their correction."""
    levels, first, clock = fit.log_snr, request.first_step, spec.noise.clock
    if first:
        # img2img enters where it would untuned. That level moves with a flow model's shift, and the fit moves along.
        head = planning.plan_run(spec, request).plan.log_snr[: first + 1]
        levels = torch.cat([head, levels[1:] + (head[-1] - levels[0]) * torch.linspace(1, 0, len(levels))[1:]])
    whole = scope.obedient and needs_whole_timesteps(spec, request)
    plan, scale = planning.plan_over(spec, request, on_clock(clock, to_clean_end(levels), whole), Euler())
    signal = torch.tensor([level.a for level in plan.levels])
    bound = plan.clip.bound if plan.clip and scope.obedient else None
    corrector = Corrector(fit.to(request.device), scope, request.caller.latent_size, first, signal, bound)
    # Clipping that only came with an imported config would bend the path on the way.
    clip = plan.clip if spec.clip_all_solvers or spec.thresholding else None
    return Planned(replace(plan, clip=clip, correction=corrector), scale)


class TunedScheduler(LogSNRScheduler):
    """What `tune` returns. It saves, loads and pushes like any scheduler.

    Where its fit cannot apply, as at another step count, it warns once and is the untuned `LogSNRScheduler`.
    """

    own_defaults: ClassVar[Config] = {"tuned": None}

    def _adopt(self, spec: SchedulerSpec) -> None:
        self._tuning = None if spec.others["tuned"] is None else stored.read(spec.others["tuned"])
        self._told: set[str] = set()
        super()._adopt(spec)

    @property
    def report(self) -> stored.Report:
        """For each step count, the RMSE "before" and "after" tuning, on noise that the fit never saw."""
        return {calls: dict(errors) for calls, errors in self._tuning.report.items()} if self._tuning else {}

    def _tell(self, reason: str) -> None:
        if not torch.compiler.is_compiling() and reason not in self._told:
            self._told.add(reason)
            warnings.warn(f"The tuned sampler {reason}, so the untuned one runs.", stacklevel=2)

    def plan(self, request: Request) -> Planned:
        spec, tuning = self.spec, self._tuning
        if tuning is None:
            return super().plan(request)
        if (sampler := tuning.samplers.get(request.count)) is None:
            self._tell(f"has fits for {sorted(tuning.samplers)} steps and none for {request.count or 'all'}")
        elif request.dictates_steps and (request.timesteps or sigmas_of(request) != sampler.sigmas):
            self._tell("cannot follow given `timesteps` or `sigmas`")
        elif request.eta or request.caller.hands_over:
            self._tell("cannot take `eta`, `denoising_start` or `denoising_end`")
        elif request.caller.on_source_levels and not tuning.scope.switches:
            self._tell("was fitted without anything that switches at a step, such as `control_guidance_end`")
        elif request.caller.is_pipeline and not tuning.scope.suits_guidance(request.caller.guidance):
            self._tell(f"was fitted at guidance {list(tuning.scope.guidance)}, too far from this call's")
        elif request.first_step >= len(sampler.fits):
            self._tell("has no fit for img2img")
        else:
            return fitted_plan(spec, request, tuning.scope, sampler.fits[request.first_step])
        return super().plan(request)

    @wraps(LogSNRScheduler.step)
    def step(self, model_output, timestep, sample, eta=None, *args, **kwargs):  # type: ignore[no-untyped-def]
        run = self._running()
        if isinstance(corrector := run.plan.correction, Corrector):
            place, shape = run.place_of(timestep), tuple(sample.shape[1:])
            if not corrector.scope.suits(shape, corrector.latent_size):
                reason = f"was fitted to samples of shape {corrector.scope.shape} and does not suit {shape}"
            elif place != corrector.first and (place != run.state.place or not run.state.memory):
                reason = "cannot skip steps"
            else:
                reason = "cannot take `eta`" if eta else ""
            if reason:
                self._tell(reason)
                model_output = self._fall_back(run, place, timestep, eta, model_output, sample)
        return super().step(model_output, timestep, sample, eta, *args, **kwargs)

    def _fall_back(
        self, run: Run, place: int, timestep: Tensor | float, eta: float | None, output: Tensor, sample: Tensor
    ) -> Tensor:
        """Hand a run that has begun to the untuned solver, and give the output that this should take."""
        fitted, run.request = run.plan, replace(run.request, eta=eta or None)
        run.spec, run.plan = self.spec, super().plan(run.request).plan
        # A loop that walks through `timesteps` itself will see them change. Any other has to keep the fit's levels.
        walks = isinstance(timestep, Tensor) and not torch.compiler.is_compiling() and _is_view(timestep, run)
        if walks and place == run.request.first_step:
            with torch.inference_mode(run.timesteps.is_inference()):
                run.timesteps.copy_(to_device(run.plan.timesteps, run.timesteps.device))
            told, true = fitted.log_snr[place], run.plan.log_snr[place]
            if told > true + 1e-3:
                # The model was told of less noise than there is, and so saw too much of an image in it.
                x0 = Estimate(fitted.prediction, output, sample, told).x0 * ((true - told) / 2).exp()
                output = fitted.prediction.from_x0(x0, sample, true)
        else:
            stops = Stops(fitted.log_snr, fitted.timesteps)
            run.plan = planning.plan_over(self.spec, run.request, stops, run.plan.solver).plan
        self._restart(run, place)
        return output

    def __repr__(self) -> str:
        lines = [f"TunedScheduler for {self.prediction.prediction_type} on '{self.prediction.process}'"]
        for calls, errors in sorted(self.report.items()):
            line = f"  {calls} steps: held-out RMSE {errors['before']:.4f} untuned"
            if self._tuning and (sampler := self._tuning.samplers.get(calls)):
                told = ", ".join(f"{timestep:.4g}" for timestep in self.clock.timesteps(sampler.fits[0].log_snr))
                lines.append(f"{line}, {errors['after']:.4f} tuned; shape {self._tuning.scope.shape}; timesteps {told}")
            else:
                lines.append(f"{line}, which tuning did not beat")
        return "\n".join(lines)


def sigmas_of(request: Request) -> list[float]:
    return [round(sigma, 5) for sigma in request.sigmas or ()]


def _is_view(timestep: Tensor, run: Run) -> bool:
    return timestep.untyped_storage().data_ptr() == run.timesteps.untyped_storage().data_ptr()
