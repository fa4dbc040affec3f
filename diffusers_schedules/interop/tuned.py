"""`TunedScheduler`: a sampler fitted to one model by `tune`."""

from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from diffusers_schedules.interop import planning
from diffusers_schedules.interop.planning import Planned
from diffusers_schedules.interop.request import Request
from diffusers_schedules.interop.run import Run
from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.interop.source import Stops
from diffusers_schedules.interop.spec import SchedulerSpec
from diffusers_schedules.interop.stock import Config
from diffusers_schedules.interop.stops import on_clock, to_clean_end
from diffusers_schedules.schedules.base import as_float64
from diffusers_schedules.solvers.single_step import Euler
from diffusers_schedules.tuning import stored
from diffusers_schedules.tuning.sampler import Fit


def request_of(request: Request) -> list[float]:
    """What a flow pipeline asked for besides the step count. It changes with the image size."""
    return [round(value, 5) for value in [*(request.sigmas or ()), *([] if request.mu is None else [request.mu])]]


def first_order_plan(spec: SchedulerSpec, request: Request, log_snr: list[float]) -> Planned:
    """The steps that a fit corrects. Clipping that only came with an imported config is no part of them."""
    plan, scale = planning.plan_over(
        spec, request, on_clock(spec.noise.clock, to_clean_end(as_float64(log_snr))), Euler()
    )
    return Planned(plan if spec.clip_all_solvers or spec.thresholding else replace(plan, clip=None), scale)


class TunedScheduler(LogSNRScheduler):
    """What `tune` returns. It saves, loads and pushes like any scheduler.

    With a step count, sample shape or img2img strength that it was not fitted for, it is the untuned `LogSNRScheduler`.
    """

    own_defaults: ClassVar[Config] = {"tuned": None}

    def _adopt(self, spec: SchedulerSpec) -> None:
        self._fits = {} if spec.others["tuned"] is None else stored.read(spec.others["tuned"])
        super()._adopt(spec)

    @property
    def report(self) -> stored.Report:
        """For each step count, the RMSE "before" and "after" tuning, on noise that the fit never saw."""
        return {int(calls): dict(errors) for calls, errors in (self.config["tuned"] or {}).get("report", {}).items()}

    def plan(self, request: Request) -> Planned:
        spec, fit = self.spec, self._fits.get(request.count)
        changed = request.timesteps or request.first_step or request.eta or request.caller.hands_over
        if fit is None or changed or fit.request != request_of(request):
            return super().plan(request)
        plan, scale = first_order_plan(spec, request, fit.log_snr)
        return Planned(replace(plan, correction=fit), scale)

    def _at(self, timestep: Tensor | float, sample: Tensor, eta: float | None) -> Run:
        run = super()._at(timestep, sample, eta)
        plan, fit = run.plan, run.plan.correction
        if isinstance(fit, Fit) and (plan.first or sample.shape[1:] != fit.shape):
            # The network has been told the fit's first timestep, so the untuned solver takes the same levels.
            stops, solver = Stops(plan.log_snr, plan.timesteps), super().plan(run.request).plan.solver
            run.plan = planning.plan_over(self.spec, run.request, stops, solver).plan
            self._restart(run, run.state.place)
        return run

    def __repr__(self) -> str:
        lines = [f"TunedScheduler for {self.prediction.prediction_type} on '{self.prediction.process}'"]
        for calls, errors in sorted(self.report.items()):
            line = f"  {calls} steps: held-out RMSE {errors['before']:.4f} untuned"
            if calls in self._fits:
                timesteps = self.clock.timesteps(self._fits[calls].log_snr).tolist()
                told = ", ".join(f"{timestep:.4g}" for timestep in timesteps)
                line += f", {errors['after']:.4f} tuned; shape {self._fits[calls].shape}; timesteps {told}"
            lines.append(line if calls in self._fits else line + ", which tuning did not beat")
        return "\n".join(lines)
