"""The half of a scheduler that belongs to the model: its config, its clock, and noising for training."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import diffusers
import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.configuration_utils import FrozenDict
from torch import Tensor

from diffusers_schedules.checks import check_choice, check_count
from diffusers_schedules.interop import config as stored
from diffusers_schedules.interop import stock
from diffusers_schedules.losses.levels import stock_prediction
from diffusers_schedules.losses.noise_samplers import low_discrepancy
from diffusers_schedules.schedules.base import MAX_TRAIN_TIMESTEPS, Schedule, as_float64
from diffusers_schedules.schedules.clock import Clock, StepTable
from diffusers_schedules.schedules.curves import FlowSchedule, GeometricSchedule
from diffusers_schedules.schedules.modifiers import Shifted, Truncated, ZeroTerminalSNR
from diffusers_schedules.schedules.predictions import Prediction
from diffusers_schedules.schedules.processes import mix
from diffusers_schedules.schedules.specs import build_schedule, spec_of

DEFAULT_PREDICTIONS = {"vp": "v_prediction", "ve": "edm", "flow": "flow_prediction"}


class NoisingScheduler(SchedulerMixin, ConfigMixin):
    """Builds the clock, prediction and training schedule from a config."""

    has_compatibles = False
    # Config keys that a subclass adds, with their defaults, and defaults that it changes.
    own_defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, **options: Any) -> None:
        source = options.get("source")
        if source is None and any(key in options for key in stock.BETA_KEYS):
            source = "DDPMScheduler"
            options = {key: stock.defaults_of(source)[key] for key in (*stock.BETA_KEYS, "prediction_type")} | options
        self._configure({}, options | {"source": source})

    @classmethod
    def from_config(cls, config: Any = None, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """Build from any scheduler's config, without changing what the network is told.

        The config supplies the clock, process, range and prediction type. This class supplies the training
        distribution, grid and solver, unless the config is its own. Keywords win over both.
        """
        if not isinstance(config, Mapping):
            raise TypeError("`config` must be a dict such as `pipe.scheduler.config`; for a path use from_pretrained.")
        scheduler = cls.__new__(cls)
        scheduler._configure(stored.carried_over(config, cls.__name__), kwargs)
        return (scheduler, {}) if return_unused_kwargs else scheduler

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any = None, subfolder: str | None = None, **kwargs: Any
    ) -> Any:
        """Load from a folder or a Hub id."""
        hub_keys = ("cache_dir", "force_download", "proxies", "token", "local_files_only", "revision", "local_dir")
        hub = {key: kwargs.pop(key) for key in (*hub_keys, "dduf_entries") if key in kwargs}
        return cls.from_config(cls.load_config(pretrained_model_name_or_path, subfolder=subfolder, **hub), **kwargs)

    def _configure(self, inherited: dict[str, Any], options: dict[str, Any]) -> None:
        name, source = type(self).__name__, options.get("source") or inherited.get("source")
        if source:
            check_choice("`source`", source, stock.IMPORTABLE)
        stored.check_options(name, options, tuple(self.own_defaults), source)
        if "clip_sample" in options:
            options = {"clip_all_solvers": True} | options
        config = stored.plain(stored.DEFAULTS | self.own_defaults | inherited | options)
        if config.get("trained_betas") is not None:
            config["num_train_timesteps"] = len(config["trained_betas"])
        check_count("num_train_timesteps", config["num_train_timesteps"], 2, MAX_TRAIN_TIMESTEPS)

        if source:
            self.prediction = stock_prediction(config)
            clock = stock.stock_clock(config, self.prediction)
        else:
            clock = self._own_clock(config)
            kind = config["prediction_type"] or DEFAULT_PREDICTIONS.get(config["process"], "epsilon")
            self.prediction = Prediction(kind, config["process"], config["sigma_data"])
        self.clock = replace(clock, schedule=self._with_terminal(clock.schedule, config))
        if self.clock.schedule.log_snr_range[0] == -math.inf and self.prediction.predicts_noise_only:
            raise ValueError(
                "At zero terminal SNR the input is the noise, so `prediction_type` 'epsilon' says nothing about the "
                "image; train with v-prediction, `prediction_type='v_prediction'`."
            )
        config["process"] = self.prediction.process
        config["prediction_type"] = config["prediction_type"] or self.prediction.prediction_type
        config.setdefault("beta_schedule", stored.NOT_BETAS)
        config |= {"format_version": stored.FORMAT_VERSION, "_class_name": name}
        self._internal_dict = FrozenDict(config)
        self._discrete_time = config["discrete_time"]
        if self._discrete_time and not self.clock.counts_steps:
            raise ValueError(f"`discrete_time` needs whole timesteps, and a model of {source} has none; leave it off.")
        self._input_scales = StepTable()
        self._schedule = self._training_schedule(config)
        self._prepare(config)

    def _prepare(self, config: dict[str, Any]) -> None:
        """A subclass's own set-up, once the clock exists."""

    def _chosen_curve(self, config: dict[str, Any]) -> Schedule | None:
        """The curve that this class stands for, before any resolution shift. None means the clock's own."""
        return None if config["schedule"] is None else build_schedule(config["schedule"])

    @staticmethod
    def _shifted(curve: Schedule, config: dict[str, Any]) -> Schedule:
        if config["resolution"] is None:
            return curve
        return Shifted.to_resolution(curve, config["resolution"], config["base_resolution"])

    def _with_terminal(self, curve: Schedule, config: dict[str, Any]) -> Schedule:
        if not config["rescale_betas_zero_snr"] or curve.log_snr_range[0] == -math.inf:
            return curve
        if self.prediction.process != "vp":
            raise ValueError("`rescale_betas_zero_snr` needs a variance-preserving process; leave it off.")
        return ZeroTerminalSNR(curve)

    def _own_clock(self, config: dict[str, Any]) -> Clock:
        """The clock is fixed in the config at construction, so that no later keyword can move it."""
        if config["clock"] is None:
            usual = {"ve": "geometric", "flow": "flow"}.get(config["process"], "shifted-cosine")
            curve = self._chosen_curve(config) or build_schedule(usual)
            config["clock"] = stored.plain(spec_of(self._shifted(curve, config)))
            natural = {GeometricSchedule: "ve", FlowSchedule: "flow"}.get(type(curve), "vp")
            config["process"] = config["process"] or natural
            if config["resolution"] is not None and config["schedule"] is None:
                config["schedule"] = stored.plain(spec_of(curve))
        steps = config["num_train_timesteps"]
        return Clock(build_schedule(config["clock"]).on_steps(steps), 0, steps - 1)

    def _training_schedule(self, config: dict[str, Any]) -> Schedule:
        chosen = self._chosen_curve(config)
        if chosen is None:
            shift = stock.flow_shift(config, None) if config["source"] and self.prediction.process == "flow" else 0
            curve = self._shifted(Shifted(self.clock.schedule, shift) if shift else self.clock.schedule, config)
        else:
            curve = self._with_terminal(self._shifted(chosen, config).on_steps(config["num_train_timesteps"]), config)
        if curve == self.clock.schedule:
            curve = self.clock.schedule
        return Truncated.within(curve, *self._known_range(config))

    def _known_range(self, config: Mapping[str, Any]) -> tuple[float, float]:
        """The noise levels that the network was trained on."""
        noisy, clean = config["log_snr_range"] or self.clock.schedule.log_snr_range
        return noisy, clean

    @property
    def schedule(self) -> Schedule:
        """The training distribution, as a curve over t in [0, 1]."""
        return self._schedule

    @property
    def alphas_cumprod(self) -> Tensor:
        """ᾱ at each of the `num_train_timesteps` timesteps."""
        return self.clock.schedule.alpha_bar(torch.linspace(0, 1, len(self), dtype=torch.float64)).float()

    @property
    def betas(self) -> Tensor:
        """β at each of the `num_train_timesteps` timesteps."""
        return self.clock.schedule.betas(len(self)).float()

    def __len__(self) -> int:
        return int(self.config["num_train_timesteps"])

    def log_snr(self, timesteps: Tensor | float | list[float]) -> Tensor:
        """ln(α²/σ²), in float64, at each timestep that the network is told; fractions are allowed."""
        timesteps = as_float64(timesteps)
        self.clock.check(timesteps)
        return self.clock.log_snr(timesteps)

    def timesteps_for(self, distribution: Schedule, quantiles: Tensor) -> Tensor:
        """The float32 timesteps at these quantiles of a distribution of noise levels."""
        t = (
            quantiles
            if distribution is self.clock.schedule
            else self.clock.schedule.time(distribution.curve(quantiles))
        )
        if self._discrete_time:
            count = self.clock.last - self.clock.first + 1
            return (self.clock.first + (t * count).floor().clamp(max=count - 1)).float()
        return self.clock.timesteps_at(t).float()

    @torch.no_grad()
    def sample_timesteps(
        self, batch_size: int, generator: torch.Generator | None = None, device: torch.device | str | None = None
    ) -> Tensor:
        """Training timesteps that cover the schedule evenly. They are detached, also for a learned schedule."""
        check_count("batch_size", batch_size)
        return self.timesteps_for(self.schedule, low_discrepancy(batch_size, generator)).to(device)

    def _stacked_scales(self, timesteps: Tensor) -> Tensor:
        return torch.stack(self.prediction.input_scales(self.log_snr(timesteps)), dim=1).float()

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """What the network is fed at `timesteps`: one for all samples, or one for each."""
        if StepTable.serves(timesteps) and self.clock.counts_from_zero and original_samples.dtype != torch.float64:
            scales = self._input_scales.look_up(self._stacked_scales, int(self.clock.last) + 1, timesteps, self.clock)
            signal_scale, noise_scale = scales.unbind(1)
        else:
            signal_scale, noise_scale = self.prediction.input_scales(self.log_snr(timesteps))
        return mix(signal_scale, original_samples, noise_scale, noise).to(original_samples.dtype)

    def scale_noise(self, sample: Tensor, timestep: Tensor, noise: Tensor) -> Tensor:
        """`add_noise`, as flow pipelines spell it."""
        return self.add_noise(sample, noise, timestep)

    def training_target(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """What the network should output."""
        return self.prediction.target(original_samples, noise, self.log_snr(timesteps)).to(original_samples.dtype)

    def get_velocity(self, sample: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """The v-prediction target, as diffusers' training scripts spell it."""
        return Prediction("v_prediction").target(sample, noise, self.log_snr(timesteps)).to(sample.dtype)

    def register_to_config(self, **kwargs: Any) -> None:
        """Rebuild with changed keys, as training scripts expect of `register_to_config(prediction_type=...)`."""
        options = {key: kwargs.pop(key) for key in (*stored.DEFAULTS, *self.own_defaults) if key in kwargs}
        self._configure(stored.carried_over(self.config, type(self).__name__) | kwargs, options)

    @property
    def compatibles(self) -> list[Any]:
        """The stock classes whose own `from_config` keeps this curve."""
        on_betas = self.config["beta_schedule"] != stored.NOT_BETAS and self.clock.counts_from_zero
        return [getattr(diffusers, name) for name in ("DDPMScheduler", "DDIMScheduler") if on_betas]
