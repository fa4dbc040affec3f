"""The half of a scheduler that belongs to the model: its config, its clock, and noising for training."""

from collections.abc import Mapping
from os import PathLike
from typing import ClassVar, TypeVar

import diffusers
import torch
from diffusers import ConfigMixin, SchedulerMixin
from torch import Tensor

from diffusers_schedules.checks import check_count
from diffusers_schedules.interop import config as stored
from diffusers_schedules.interop import keywords, stock
from diffusers_schedules.interop.config import LiveConfig
from diffusers_schedules.interop.spec import DEFAULTS, SchedulerSpec
from diffusers_schedules.interop.stock import Config
from diffusers_schedules.losses.noise_samplers import low_discrepancy
from diffusers_schedules.losses.training_noise import TrainingNoise, training_noise
from diffusers_schedules.schedules.base import Schedule
from diffusers_schedules.schedules.clock import Clock
from diffusers_schedules.schedules.predictions import Prediction

Self = TypeVar("Self", bound="NoisingScheduler")
HUB_KEYS = ("cache_dir", "force_download", "proxies", "token", "local_files_only", "revision", "local_dir")
# A modular pipeline hands its loading options to every component. These are about weights, and a scheduler has none.
WEIGHT_KEYS = (
    *("variant", "dtype", "torch_dtype", "use_safetensors", "device_map", "low_cpu_mem_usage", "trust_remote_code"),
    *("quantization_config", "disable_mmap"),
)


class NoisingScheduler(SchedulerMixin, ConfigMixin):
    """Keeps a `SchedulerSpec` and diffusers' `config` in step with each other."""

    has_compatibles = False
    # Config keys that a subclass adds, with their defaults, and defaults that it changes.
    own_defaults: ClassVar[Config] = {}
    # The schedule plugin that the class stands for.
    class_curve: ClassVar[str | None] = None

    def __init__(self, **options: object) -> None:
        betas: Config = {}
        if "source" not in options and any(key in options for key in stock.BETA_KEYS):
            defaults = stock.defaults_of("DDPMScheduler")
            betas = {key: defaults[key] for key in (*stock.BETA_KEYS, "prediction_type")} | {"source": "DDPMScheduler"}
        self._configure(betas, options)

    @classmethod
    def from_config(
        cls: type[Self], config: Config | None = None, return_unused_kwargs: bool = False, **kwargs: object
    ) -> Self:
        """Build from any scheduler's config, without changing what the network is told.

        The config supplies the clock, process, range and prediction type. This class supplies the training
        distribution, grid and solver, unless the config is its own. Keywords win over both.
        """
        if not isinstance(config, Mapping):
            raise TypeError("`config` must be a dict such as `pipe.scheduler.config`; for a path use from_pretrained.")
        scheduler = cls.__new__(cls)
        scheduler._configure(stored.carried_over(config, cls.__name__), kwargs)
        return (scheduler, {}) if return_unused_kwargs else scheduler  # type: ignore[return-value]

    @classmethod
    def from_pretrained(
        cls: type[Self], pretrained_model_name_or_path: str | PathLike, subfolder: str | None = None, **kwargs: object
    ) -> Self:
        """Load from a folder or a Hub id."""
        hub = {key: kwargs.pop(key) for key in (*HUB_KEYS, "dduf_entries") if key in kwargs}
        options: Config = {key: value for key, value in kwargs.items() if key not in WEIGHT_KEYS}
        return cls.from_config(cls.load_config(pretrained_model_name_or_path, subfolder=subfolder, **hub), **options)

    def _configure(self, inherited: Config, options: Config) -> None:
        name, options = type(self).__name__, stored.plain(options)
        keywords.check_names(name, options, self.own_defaults, options.get("source") or inherited.get("source"))
        before = {**self.own_defaults, **stored.plain(inherited)}
        by_hand = {"clip_all_solvers": True} if "clip_sample" in options else {}
        spec = SchedulerSpec.parse({**before, **by_hand, **options}, self.class_curve)
        keywords.check_effects(spec, options, before)
        self._adopt(spec)

    def _adopt(self, spec: SchedulerSpec) -> None:
        self._training = self._training_for(spec)
        self._write(spec)

    def _write(self, spec: SchedulerSpec) -> None:
        self._spec = spec
        self._written = self._internal_dict = stored.written(spec, type(self).__name__)

    def _training_for(self, spec: SchedulerSpec) -> TrainingNoise:
        return TrainingNoise(spec.noise, spec.training_schedule, discrete=spec.discrete_time)

    def _edits(self) -> Config:
        """Users assign to the config's keys, and Stable Diffusion's constructor replaces it whole."""
        config, written = self._internal_dict, self._written
        if config is written:
            return written._edits
        return {key: value for key, value in config.items() if key[0] != "_" and value != written.get(key)}

    def _obey_edits(self) -> None:
        if edits := self._edits():
            self._write(self._spec)
            self.register_to_config(**edits)

    def register_to_config(self, **kwargs: object) -> None:
        """Rebuild with changed keys, as training scripts expect of `register_to_config(prediction_type=...)`."""
        spec = self.spec
        stock_keys = stock.defaults_of(spec.source).keys() - {"steps_offset", "skip_prk_steps"} if spec.source else ()
        options = {key: kwargs.pop(key) for key in (*DEFAULTS, *self.own_defaults, *stock_keys) if key in kwargs}
        self._configure({**spec.as_config(), **kwargs}, options)

    @property
    def spec(self) -> SchedulerSpec:
        self._obey_edits()
        return self._spec

    @property
    def config(self) -> LiveConfig:
        _ = self.spec
        return self._internal_dict

    def to_json_string(self) -> str:
        _ = self.spec
        return super().to_json_string()

    @property
    def training(self) -> TrainingNoise:
        self._obey_edits()
        return self._training

    @property
    def clock(self) -> Clock:
        return self.training.model.clock

    @property
    def prediction(self) -> Prediction:
        return self.training.model.prediction

    @property
    def schedule(self) -> Schedule:
        """The training distribution, as a curve over t in [0, 1]."""
        return self.training.schedule

    @property
    def alphas_cumprod(self) -> Tensor:
        """ᾱ at each of the `num_train_timesteps` timesteps."""
        return self.clock.schedule.alpha_bar(torch.linspace(0, 1, len(self), dtype=torch.float64)).float()

    @property
    def betas(self) -> Tensor:
        """β at each of the `num_train_timesteps` timesteps."""
        return self.clock.schedule.betas(len(self)).float()

    def __len__(self) -> int:
        return self.spec.num_train_timesteps

    def log_snr(self, timesteps: Tensor | float | list[float]) -> Tensor:
        """ln(α²/σ²), in float64, at each timestep that the network is told; fractions are allowed."""
        return self.training.model.log_snr(timesteps)

    def timesteps_for(self, distribution: Schedule, quantiles: Tensor) -> Tensor:
        """The timesteps at these quantiles of a distribution of noise levels."""
        return self.training.timesteps(distribution, quantiles)

    @torch.no_grad()
    def sample_timesteps(
        self, batch_size: int, generator: torch.Generator | None = None, device: torch.device | str | None = None
    ) -> Tensor:
        """Training timesteps that cover the schedule evenly. They are detached, also for a learned schedule."""
        check_count("batch_size", batch_size)
        return self.timesteps_for(self.schedule, low_discrepancy(batch_size, generator)).to(device)

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """What the network is fed at `timesteps`: one for all samples, or one for each."""
        return self.training.model.add_noise(original_samples, noise, timesteps)

    def scale_noise(self, sample: Tensor, timestep: Tensor, noise: Tensor) -> Tensor:
        """`add_noise`, as flow pipelines spell it."""
        return self.add_noise(sample, noise, timestep)

    def training_target(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """What the network should output."""
        return self.prediction.target(original_samples, noise, self.log_snr(timesteps)).to(original_samples.dtype)

    def get_velocity(self, sample: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """The v-prediction target, as diffusers' training scripts spell it."""
        prediction = Prediction("v_prediction", baseline=self.prediction.baseline)
        return prediction.target(sample, noise, self.log_snr(timesteps)).to(sample.dtype)

    @property
    def compatibles(self) -> list[type]:
        """The stock classes whose own `from_config` keeps this curve."""
        others = self.spec.others
        on_betas = "beta_schedule" in others and self.clock.counts_from_zero and "snr_shift_scale" not in others
        return [getattr(diffusers, name) for name in ("DDPMScheduler", "DDIMScheduler") if on_betas]


training_noise.register(NoisingScheduler, lambda scheduler: scheduler.training)
