"""`LogSNRScheduler`: diffusers' sampling interface over any schedule, prediction, solver and grid."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor

from diffusers_schedules import plugins
from diffusers_schedules.checks import check_choice, check_count, check_number
from diffusers_schedules.interop import custom_grids, export
from diffusers_schedules.interop.noising import NoisingScheduler
from diffusers_schedules.interop.run import Run
from diffusers_schedules.interop.stock import flow_shift
from diffusers_schedules.schedules.base import Schedule
from diffusers_schedules.schedules.modifiers import Shifted
from diffusers_schedules.schedules.processes import PROCESSES
from diffusers_schedules.solvers.clipping import Clip
from diffusers_schedules.solvers.grids import NOISY_ENOUGH, Span
from diffusers_schedules.solvers.single_step import DDIM, DDPM

MAX_INFERENCE_STEPS = 100_000
VARIANCE_TYPES = ("fixed_small", "fixed_small_log", "fixed_large", "fixed_large_log", "learned", "learned_range")
Numbers = Sequence[float] | Tensor


class LogSNRScheduler(NoisingScheduler):
    """One scheduler for any checkpoint: `LogSNRScheduler.from_config(pipe.scheduler.config)`.

    A plugin argument is a name, or a dict of a "name" and its arguments.

    Args:
        schedule: The noise schedule, as a plugin or a `Schedule`. By default the checkpoint's, else "shifted-cosine".
        **options: Any of these keywords, which every other scheduler class takes too.

    Keywords:
        prediction_type: "epsilon", "sample", "v_prediction", "flow_prediction" or "edm". The default is the last three
            for the "vp", "flow" and "ve" `process`.
        process: "vp", "ve" or "flow". By default "ve" for the geometric schedule, "flow" for flow's, else "vp".
        sigma_data: The data's standard deviation, for the "ve" process and "edm" prediction.
        num_train_timesteps: The network is told timesteps from 0 to this minus 1.
        discrete_time: Train on whole timesteps only.
        resolution, base_resolution: Shift a schedule that suits `base_resolution` to `resolution`.
        rescale_betas_zero_snr: End in pure noise.
        trained_betas, beta_schedule, beta_start, beta_end: Take the curve as `DDPMScheduler` would.
        solver: "adams", "dpm-solver++", "sde-dpm-solver++", "ddim", "ddpm", "euler" or "heun".
        grid: "auto", "schedule", "log-snr" or "karras".
        clip_sample, clip_sample_range: Clamp the denoised estimate. For pixel models only.
        thresholding, dynamic_thresholding_ratio, sample_max_value: Threshold it dynamically instead.
        variance_type: The "ddpm" solver's variance, as in `DDPMScheduler`.
    """

    def __init__(self, schedule: Schedule | plugins.Spec | None = None, **options: Any) -> None:
        super().__init__(**options if schedule is None else {"schedule": schedule, **options})

    def _prepare(self, config: dict[str, Any]) -> None:
        check_choice("`variance_type`", config["variance_type"] or "fixed_small", VARIANCE_TYPES)
        check_number("clip_sample_range", config["clip_sample_range"], above=0)
        check_number("sample_max_value", config["sample_max_value"], above=0)
        check_number("dynamic_thresholding_ratio", config["dynamic_thresholding_ratio"], 0, 1 + 1e-12)
        self.solver = plugins.build("solver", config["solver"])
        self.grid = plugins.build("grid", config["grid"])
        self.order = self.solver.calls_per_step
        self.num_inference_steps: int | None = None
        self.timesteps = self.clock.timesteps_at(torch.linspace(1, 0, len(self), dtype=torch.float64)).float()
        self._run: Run | None = None
        self.step_index: int | None = None
        self.begin_index: int | None = None

    @property
    def init_noise_sigma(self) -> float:
        """1, because the state between steps is the network's input; only NCSN++ takes that unscaled."""
        return math.exp(-self.span().noisy / 2) if self.prediction.prediction_type == "score" else 1.0

    @property
    def sigmas(self) -> Tensor:
        """The level of each call and then the final one, as diffusers states them: σ for flow, else σ/α."""
        process = PROCESSES["flow" if self.prediction.process == "flow" else "ve"]
        return process.alpha_sigma(self._started().log_snr)[1].float()

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        """The sample unchanged: it is always kept as the network's input."""
        return sample

    def span(self, mu: float | None = None) -> Span:
        """The noise levels that sampling covers."""
        span = Span(*self._known_range(self.config), self.schedule)
        if self.config.get("use_dynamic_shifting") and self.prediction.process == "flow" and mu is not None:
            span = span._replace(schedule=Shifted(span.schedule, flow_shift(self.config, mu)))
        return span._replace(noisy=span.capped(NOISY_ENOUGH)) if self.prediction.prediction_type == "epsilon" else span

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: torch.device | str | None = None,
        timesteps: Numbers | None = None,
        sigmas: Numbers | None = None,
        mu: float | None = None,
    ) -> None:
        """Plan a run of `num_inference_steps` steps, or over falling `timesteps`, or over falling `sigmas`.

        `sigmas` means what it does in diffusers: for flow models, unshifted σ; otherwise σ/α, ending with the final
        level, usually 0. `mu` is the dynamic shift that flow pipelines pass.
        """
        if self.config.get("use_dynamic_shifting") and self.prediction.process == "flow":
            check_number("mu", mu)
        with torch.no_grad():
            if timesteps is not None or sigmas is not None:
                grid = custom_grids.from_user(self, timesteps, sigmas, mu)
            else:
                check_count("num_inference_steps", num_inference_steps, most=MAX_INFERENCE_STEPS)
                span = self.span(mu)
                levels = self.grid.levels(num_inference_steps, span)
                levels[0] = span.noisy
                grid = custom_grids.to_clean_end(custom_grids.stretched_to_terminal(levels, self.config))
        self.plan_levels(grid, device)

    def plan_levels(self, grid: Tensor, device: torch.device | str | None = None) -> Run:
        """Plan a run over the log-SNR of each step and then the final one."""
        # Work from the levels that the float32 timesteps really stand for, so that the network is told the truth.
        timesteps = self.clock.timesteps(grid[:-1]).float()
        grid = torch.cat([self.clock.log_snr(timesteps), grid[-1:]])
        if not (grid.diff() > 0).all():
            raise ValueError(
                f"These {len(timesteps)} steps do not all fall on distinct noise levels that the model knows; "
                "pass fewer steps, in falling order."
            )
        calls = self.solver.calls(grid)
        self._told = self.clock.timesteps(calls[:-1]).float().tolist() if self.order > 1 else timesteps.tolist()
        self.timesteps = torch.tensor(self._told).to(device, non_blocking=True)
        self.num_inference_steps = len(timesteps)
        variance_type = self.config["variance_type"] or "fixed_small"
        self._run = Run(self.solver, self.prediction, calls, 0, self._clip(), variance_type, self.timesteps.device)
        self.step_index = self.begin_index = None
        return self._run

    def _clip(self) -> Clip | None:
        config = self.config
        if config["thresholding"]:
            return Clip(config["sample_max_value"], config["dynamic_thresholding_ratio"])
        if config["clip_sample"] and (config["clip_all_solvers"] or isinstance(self.solver, DDIM | DDPM)):
            return Clip(config["clip_sample_range"])
        return None

    def _started(self) -> Run:
        if self._run is not None:
            return self._run
        if self.order > 1:
            raise ValueError("Call `set_timesteps` before sampling.")
        # Like DDPMScheduler, go through every training timestep unless told otherwise.
        return self.plan_levels(custom_grids.to_clean_end(self.log_snr(self.timesteps)))

    def _restart(self, index: int) -> Run:
        run = self._started()
        self._run = run = run if index == run.first else replace(run, first=index)
        run.history = ()
        return run

    def set_begin_index(self, begin_index: int = 0) -> None:
        """Start at this place in `timesteps`, as img2img pipelines do."""
        self.begin_index, self.step_index = begin_index, None
        if self._run is not None and begin_index < len(self._told):
            self._restart(begin_index)

    def _view_index(self, timestep: Any) -> int | None:
        """Pipelines pass views of `timesteps`, whose address gives their place without reading a GPU's memory."""
        if isinstance(timestep, Tensor):
            index = (timestep.data_ptr() - self.timesteps.data_ptr()) // 4
            if 0 <= index < len(self._told):
                return index
        return None

    def _index_of(self, timestep: Any, expected: int) -> int:
        if (index := self._view_index(timestep)) is not None:
            return index
        told = torch.as_tensor(timestep).flatten()
        value, slack = told[0].item(), max(1e-6, torch.finfo(told.dtype).eps if told.is_floating_point() else 0)
        for index in (expected, *range(len(self._told))):
            if index < len(self._told) and math.isclose(self._told[index], value, rel_tol=slack, abs_tol=1e-9):
                return index
        raise ValueError(f"`timestep` {value} is not one of `scheduler.timesteps`; pass those unchanged.")

    def _locate(self, timestep: Any) -> int:
        """The place of this call. One that does not follow the last call starts a new run from there."""
        run = self._started()
        expected = run.first if self.step_index is None else self.step_index
        if torch.compiler.is_compiling():
            return expected
        index = self._index_of(timestep, expected)
        if index != expected:
            self._restart(index)
        return index

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor | float,
        sample: Tensor,
        eta: float = 0.0,
        generator: torch.Generator | list[torch.Generator] | None = None,
        return_dict: bool = True,
    ) -> Any:
        """The next sample, in this one's dtype. An `eta` other than 0 overrides the "ddim" solver's."""
        index = self._locate(timestep)
        run = self._started()
        if eta and isinstance(run.solver, DDIM) and eta != run.solver.eta:
            self._run = run = replace(run, solver=DDIM(eta))
        result = run.step(index, model_output, sample, generator)
        self.step_index = index + 1
        return self._output(result, return_dict)

    @staticmethod
    def _output(sample: Tensor, return_dict: bool) -> Any:
        return SchedulerOutput(sample) if return_dict else (sample,)

    def to_diffusers(self, scheduler_class: Any, **options: Any) -> Any:
        """A stock scheduler that tells the network the same noise levels, or an error saying why there is none."""
        return export.to_diffusers(self, scheduler_class, options)
