"""`LogSNRScheduler`: diffusers' sampling interface over a `Plan` and a `State`."""

import copy
import math
from dataclasses import replace
from functools import partial

import torch
from diffusers import SchedulerMixin
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from diffusers_schedules import plugins
from diffusers_schedules.checks import check_count
from diffusers_schedules.interop import export, planning
from diffusers_schedules.interop.callers import find_caller
from diffusers_schedules.interop.noising import NoisingScheduler
from diffusers_schedules.interop.planning import Planned
from diffusers_schedules.interop.request import Numbers, Request, numbers
from diffusers_schedules.interop.run import Run, Runs
from diffusers_schedules.interop.spec import SchedulerSpec
from diffusers_schedules.interop.step_output import StepOutput, StepTuple
from diffusers_schedules.interop.tokens import step_tokens
from diffusers_schedules.schedules.base import Schedule, as_float64, to_device
from diffusers_schedules.schedules.processes import PROCESSES
from diffusers_schedules.solvers import stepping
from diffusers_schedules.solvers.distilled import Overshoot
from diffusers_schedules.solvers.grids import Span
from diffusers_schedules.solvers.plan import Plan, starting_at
from diffusers_schedules.solvers.stepping import State

CPU = torch.device("cpu")
Generators = torch.Generator | list[torch.Generator]


class LogSNRScheduler(NoisingScheduler):
    """One scheduler for diffusion and flow checkpoints: `LogSNRScheduler.from_config(pipe.scheduler.config)`.

    A plugin argument is a name, or a dict of a "name" and its arguments.

    Args:
        schedule: The noise schedule, as a plugin or a `Schedule`. By default the checkpoint's, else "shifted-cosine".
        **options: Any of these keywords, which every other scheduler class takes too.

    Keywords:
        prediction_type: "epsilon", "sample", "v_prediction", "flow_prediction" or "edm". The default is the last three
            for the "vp", "flow" and "ve" `process`.
        process: "vp", "ve" or "flow". By default "ve" for the geometric schedule, "flow" for flow's, else "vp".
        sigma_data: The data's standard deviation, for the "ve" process and "edm" prediction.
        baseline: A `Baseline` of the data's colours and spectrum. The network then only corrects its denoiser.
        num_train_timesteps: The network is told timesteps from 0 to this minus 1.
        discrete_time: Train and sample on whole timesteps only.
        resolution, base_resolution: Shift a schedule that suits `base_resolution` to `resolution`.
        log_snr_shift: Shift it by this much. A negative one adds noise, but leaves the clean end (see `Stretched`).
            Loss weights move with either shift.
        rescale_betas_zero_snr: End in pure noise.
        trained_betas, beta_schedule, beta_start, beta_end: Take the curve as `DDPMScheduler` would.
        solver: "adams", "dpm-solver++", "sde-dpm-solver++", "ddim", "ddpm", "euler" or "heun". By default "adams",
            or the source's own steps where the model may be distilled.
        grid: "auto", "schedule", "log-snr" or "karras".
        clip_sample, clip_sample_range: Clamp the denoised estimate. For pixel and action models only.
        thresholding, dynamic_thresholding_ratio, sample_max_value: Threshold it dynamically instead.
        variance_type: The "ddpm" solver's variance, as in `DDPMScheduler`.
    """

    def __init__(self, schedule: Schedule | plugins.Spec | None = None, **options: object) -> None:
        super().__init__(**options if schedule is None else {"schedule": schedule, **options})

    def _adopt(self, spec: SchedulerSpec) -> None:
        super()._adopt(spec)
        self.order = spec.chosen_solver.calls_per_step if spec.chosen_solver else 1
        # A run that is under way keeps its plan.
        self.__dict__.setdefault("_runs", Runs([]))

    def __copy__(self) -> "LogSNRScheduler":
        twin = type(self).__new__(type(self))
        twin.__dict__.update(vars(self), _runs=copy.copy(self._runs))
        twin._write(self.spec)
        return twin

    def span(self, mu: float | None = None) -> Span:
        """The noise levels that sampling covers."""
        return self.spec.span(mu)

    @property
    def shift(self) -> float:
        return self.spec.flow.factor

    def set_shift(self, shift: float) -> None:
        """Set a flow model's fixed shift, for the next run and in the config."""
        spec = self.spec
        if spec.process != "flow" or spec.flow.dynamic:
            raise ValueError("`set_shift` is for a flow model without `use_dynamic_shifting`.")
        # A new spec would lose the plans that are kept for this one.
        if not (isinstance(shift, int | float) and shift == spec.others.get(spec.flow.key)):
            self.register_to_config(**{spec.flow.key: shift})

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: torch.device | str | None = None,
        timesteps: Numbers | None = None,
        sigmas: Numbers | None = None,
        mu: float | None = None,
        original_inference_steps: int | None = None,
        strength: float | None = None,
    ) -> None:
        """Plan a run of `num_inference_steps` steps, or over falling `timesteps`, or over falling `sigmas`.

        `sigmas` means what it does in diffusers: for flow models, unshifted σ; otherwise σ/α, ending with the final
        level, usually 0. `mu` is the dynamic shift that flow pipelines pass. The last two are LCM's and TCD's.
        """
        if timesteps is None and sigmas is None:
            check_count("num_inference_steps", num_inference_steps)
        extra = {"original_inference_steps": original_inference_steps, "strength": strength}
        request = Request(
            num_inference_steps,
            CPU if device is None else torch.device(device),
            numbers("timesteps", timesteps),
            numbers("sigmas", sigmas),
            mu if mu is None else float(mu),
            find_caller(),
            tuple((name, value) for name, value in extra.items() if value is not None),
        )
        self.start(request, self.plan(request))

    def plan(self, request: Request) -> Planned:
        return planning.plan_run(self.spec, request)

    def start(self, request: Request, planned: Planned) -> Run:
        timesteps = to_device(planned.plan.timesteps.clone(), request.device)
        self._runs.start(run := Run(self.spec, request, *planned, timesteps, timesteps))
        return run

    def _running(self) -> Run:
        """Like DDPMScheduler, go through every training timestep unless told otherwise."""
        if (run := self._runs.run) is not None:
            return run
        if self.order > 1:
            raise ValueError("Call `set_timesteps` before sampling.")
        request = Request(None, CPU)
        return self.start(request, self.plan(request))

    @property
    def timesteps(self) -> Tensor:
        """What the network is told at each call. Before `set_timesteps`, every training timestep."""
        run = self._runs.run
        return planning.training_stops(self.spec).timesteps if run is None else run.shown

    @timesteps.setter
    def timesteps(self, timesteps: Tensor) -> None:
        self._running().shown = timesteps

    @property
    def sigmas(self) -> Tensor:
        """The level of each call and then the final one, as diffusers states them: σ for flow, else σ/α."""
        run, prediction = self._runs.run, self.prediction
        levels = planning.training_stops(self.spec).log_snr if run is None else run.plan.log_snr
        alpha, sigma = PROCESSES["flow" if prediction.process == "flow" else "ve"].alpha_sigma(levels)
        sigmas = (alpha if prediction.prediction_type == "negated_flow" else sigma).float()
        # diffusers' flow classes keep them on the device, and its others on the CPU.
        return to_device(sigmas, run.request.device) if run and prediction.process == "flow" else sigmas

    @property
    def init_noise_sigma(self) -> float:
        """The factor on the initial noise. It is 1 or nearly so, unless the network or pipeline takes x₀ + σ·ε."""
        if run := self._runs.run:
            return run.init_noise_sigma
        return math.exp(-self.span().noisy / 2) if self.prediction.prediction_type == "score" else 1.0

    @property
    def request(self) -> Request:
        return self._running().request

    @property
    def num_inference_steps(self) -> int | None:
        run = self._runs.run
        return run and -(-run.plan.calls // self.order)

    @property
    def begin_index(self) -> int | None:
        return self._runs.run and self._runs.run.begin_index

    @property
    def step_index(self) -> int | None:
        run = self._runs.run
        return run.state.place if run and run.started else None

    def index_for_timestep(self, timestep: Tensor | float) -> int:
        return self._running().place_of(timestep)

    def set_begin_index(self, begin_index: int = 0) -> None:
        """Start at this place in `timesteps`, as img2img pipelines do."""
        run = self._running()
        if begin_index >= run.plan.calls:
            raise _no_steps_left(run)
        self._restart(run, begin_index)
        run.begin_index, run.started = begin_index, False

    def _restart(self, run: Run, place: int) -> None:
        run.plan, run.state = starting_at(run.plan, place), State(place)

    def _enter_part_way(self, run: Run, place: int) -> None:
        """Move the run's start to the source's level. The loop holds a view of `timesteps`, and so follows."""
        before, run.request = run.plan.timesteps[place].item(), replace(run.request, entry=place // self.order)
        run.plan = starting_at(self.plan(run.request).plan, place)
        run.moved = before, run.plan.timesteps[place].item()
        with torch.inference_mode(run.timesteps.is_inference()):
            run.timesteps.copy_(to_device(run.plan.timesteps, run.timesteps.device))

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """What the network is fed at `timesteps`: one for all samples, or one for each."""
        model = self.training.model
        if (run := self._runs.run) is not None and run.state.place < run.plan.calls:
            if isinstance(timesteps, Tensor) and not timesteps.numel():
                raise _no_steps_left(run)
            if run.begin_index and not run.started:
                if not (run.request.entry or run.request.caller.hands_over):
                    self._enter_part_way(run, run.begin_index)
                if run.moved:
                    timesteps = torch.as_tensor(timesteps)
                    timesteps = torch.where(timesteps == run.moved[0], run.moved[1], timesteps)
            if run.plan.prediction is not model.prediction and find_caller().is_pipeline:
                model = replace(model, prediction=run.plan.prediction)
        return model.add_noise(original_samples, noise, timesteps)

    def scale_model_input(self, sample: Tensor, timestep: Tensor | float | None = None) -> Tensor:
        """The sample unchanged, since it is kept as the network's input, except in pipelines that need x₀ + σ·ε."""
        run = self._runs.run
        if run is None or not run.plan.prediction.unscaled or timestep is None:
            return sample
        return sample * self._get_conditioning_c_in(run.plan.levels[run.place_of(timestep)].b).item()

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor | float,
        sample: Tensor,
        eta: float | None = None,
        generator: Generators | None = None,
        return_dict: bool = True,
        per_token_timesteps: Tensor | None = None,
        pred_original_sample: Tensor | None = None,
        prev_timestep: Tensor | float | None = None,
        use_clipped_model_output: bool | None = None,
    ) -> SchedulerOutput:
        """The next sample, in this one's dtype, and the denoised estimate.

        An `eta` other than 0 takes DDIM's steps with that share of fresh noise. Without a `generator`, fresh noise
        follows from the run's first sample. The last four arguments are LTX's, Cosmos's, unCLIP's and DDIM's.
        """
        run = self._at(timestep, sample, eta)
        plan, place, output = run.plan, run.state.place, model_output
        if prev_timestep is not None and run.place_of(prev_timestep) != place + 1:
            raise ValueError("`prev_timestep` must be the next of `scheduler.timesteps`.")
        if use_clipped_model_output is False and plan.clip:
            raise ValueError("A clipped estimate is always used; leave `use_clipped_model_output` out.")
        if pred_original_sample is not None:
            output = plan.prediction.from_x0(pred_original_sample, sample, plan.log_snr[place])
        elif per_token_timesteps is not None:
            if self.order > 1:
                raise ValueError("`per_token_timesteps` needs a solver with one model call in each step.")
            # diffusers takes the output with the opposite sign in this case.
            output = -output
        noise = None
        if generator is not None and plan.stochastic and stepping.draws_noise(plan.row(place)):
            dtype = torch.promote_types(sample.dtype, torch.float32) if self._spec.process == "flow" else output.dtype
            noise = randn_tensor(sample.shape, generator=generator, device=sample.device, dtype=dtype)
        run.state, result = stepping.step(plan, run.state, output, sample, noise)
        run.started = True
        if per_token_timesteps is not None:
            result = step_tokens(run, place, per_token_timesteps / len(self), output, sample, result)
        estimate = partial(_estimate, plan, place, output, sample)
        if torch.compiler.is_compiling() and not return_dict:
            return result, estimate()
        return StepOutput(result, estimate) if return_dict else StepTuple((result, estimate))

    def _at(self, timestep: Tensor | float, sample: Tensor, eta: float | None) -> Run:
        """The run, ready for this call. One that does not follow the last call starts afresh from there."""
        run = self._running()
        place, history = run.place_of(timestep), run.state.history
        if run.plan.prediction.unscaled:
            run.before = run.plan, run.state
        if place != run.state.place or (history and history[0].shape != sample.shape):
            self._restart(run, place)
        # Pipelines pass 0 when nobody chose, and only TCD reads that as a choice.
        eta = eta if isinstance(run.plan.solver, Overshoot) else eta or None
        starts = place == run.plan.first and not torch.compiler.is_compiling()
        if eta != run.request.eta or (starts and run.spec is not self.spec):
            self._replan(run, replace(run.request, eta=eta))
        return run

    def _replan(self, run: Run, request: Request) -> None:
        """Obey `eta`, or a config that was edited after `set_timesteps`, on the levels that the loop already holds."""
        plan, place = self.plan(request).plan, run.state.place
        if plan.calls != run.plan.calls:
            raise ValueError("The config has changed the number of model calls; call `set_timesteps` again.")
        run.plan = replace(plan, log_snr=run.plan.log_snr, timesteps=run.plan.timesteps, first=place)
        run.spec, run.request, run.state = self.spec, request, State(place)

    # ChronoEdit crops UniPC's history when it crops the sample. Here a new shape starts the history afresh.
    model_outputs, last_sample = (), None

    # Cosmos reaches into its scheduler for these two: it steps once to read x̂₀, and then takes that step back.
    @property
    def _step_index(self) -> int | None:
        return self.step_index

    @_step_index.setter
    def _step_index(self, place: int | None) -> None:
        run = self._running()
        if run.before and place == run.before[1].place:
            run.plan, run.state = run.before
        else:
            self._restart(run, (run.begin_index or 0) if place is None else place)

    def _get_conditioning_c_in(self, sigma: Tensor | float) -> Tensor:
        scale = self.prediction.input_scales(-2 * as_float64(sigma).log())[0]
        return scale.to(sigma) if isinstance(sigma, Tensor) else scale

    def to_diffusers(self, scheduler_class: type, **options: object) -> SchedulerMixin:
        """A stock scheduler that tells the network the same noise levels, or an error saying why there is none."""
        return export.to_diffusers(self.spec, scheduler_class, options)


def _estimate(plan: Plan, place: int, output: Tensor, sample: Tensor) -> Tensor:
    x0 = stepping.denoised(plan, place, output, sample)
    return (plan.clip.bounded(x0) if plan.clip else x0).to(sample.dtype)


def _no_steps_left(run: Run) -> ValueError:
    count = run.request.count
    return ValueError(f"This `strength` leaves none of the {count} steps; raise it to {1 / count:.3g}, or add steps.")
