"""The defaults that depend on the data, the device or the length of the run, and the objective that they describe."""

import math
from dataclasses import fields, replace
from inspect import signature
from typing import Any

import torch
from diffusers import DiffusionPipeline, SchedulerMixin

from diffusers_schedules import plugins
from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.interop.tuned import TunedScheduler
from diffusers_schedules.interop.variants import VEGeometricScheduler
from diffusers_schedules.losses.objective import DiffusionLoss
from diffusers_schedules.losses.training_noise import TrainingNoise
from diffusers_schedules.schedules.base import resolution_shift
from diffusers_schedules.schedules.modifiers import Shifted, Truncated
from diffusers_schedules.training.data import Data
from diffusers_schedules.training.parts import Parts
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.sources import Stream
from diffusers_schedules.training.specs import parse_spec, parse_specs, plugin_spec
from diffusers_schedules.training.split_names import TRAIN
from diffusers_schedules.training.survey import bit_depth_of, data_scales
from diffusers_schedules.training.tasks import Task, scale_batches

SAMPLE_STEPS = 300
BASE_RESOLUTION = 32
CONDITION_DROPOUT = 0.1
DISTILLED_GUIDANCE = 3.5
KEPT_CHECKPOINTS = 5
# (GiB of GPU memory, the side that the base model trains at with a batch of 16), largest first.
SIDES_BY_MEMORY = ((70, 256), (20, 128), (0, 64))


def with_defaults(settings: TrainingSettings, **defaults: Any) -> TrainingSettings:
    return replace(settings, **{name: value for name, value in defaults.items() if getattr(settings, name) is None})


def steps_per_epoch(data: Data, total_batch: int) -> int | None:
    return None if isinstance(data.training, Stream) else math.ceil(len(data.training) / total_batch)


def largest_side(device: torch.device) -> int:
    memory = torch.cuda.get_device_properties(device).total_memory / 2**30 if device.type == "cuda" else 0
    return next(side for needed, side in SIDES_BY_MEMORY if memory >= needed)


def default_learning_rate(settings: TrainingSettings, fine_tuning: bool) -> float:
    assert settings.max_train_steps is not None
    if fine_tuning:
        return 1e-4 if settings.rank else 1e-5
    # Longer runs want smaller steps.
    length = (250 / max(settings.max_train_steps, 250)) ** (1 / 3)
    if settings.optimizer == "muon":
        return 6e-3 * length
    return 2e-3 * length if settings.model_size == "small" else 1e-4


def _with_scheduler_arguments(settings: TrainingSettings) -> TrainingSettings:
    """`--scheduler ve-geometric:sigma_max=80` says what `--sigma_max 80` says."""
    names = {setting.name for setting in fields(settings)} - {"resolution"}
    given = {name: value for name, value in parse_spec(settings.scheduler or "")[1].items() if name in names}
    for name, value in given.items():
        if getattr(settings, name) not in (None, False, value):
            raise ValueError(f"`{name}` is {getattr(settings, name)!r}, but {value!r} in `scheduler`; keep one.")
    return replace(settings, **given)


def _resolution(settings: TrainingSettings, data: Data, parts: Parts, device: torch.device) -> int | None:
    """None for arrays, and for a model that is not square."""
    if data.survey.arrays:
        return None
    step = 4 * parts.downscale
    side = min(largest_side(device) * parts.downscale, max(step, data.survey.usual_side // step * step))
    height, width = parts.image_size(settings) or (side, side)
    return height if height == width else None


def _with_conditioning(settings: TrainingSettings, data: Data, parts: Parts) -> TrainingSettings:
    distilled, streamed = bool(parts.family and parts.family.takes_guidance), isinstance(data.training, Stream)
    if settings.guidance_scale and not distilled:
        raise ValueError("`guidance_scale` is only for a Flux that is told its guidance; leave it out.")
    if settings.cache_latents and (parts.vae is None or streamed):
        raise ValueError("`cache_latents` needs an autoencoder, and data that is no stream; leave it out.")
    return with_defaults(
        settings,
        condition_dropout=0.0 if distilled or settings.instance_prompt else CONDITION_DROPOUT,
        guidance_scale=DISTILLED_GUIDANCE if distilled else None,
        cache_latents=None if parts.vae is None else parts.pipe is None and not streamed,
    )


def resolve(
    settings: TrainingSettings, data: Data, parts: Parts, device: torch.device, processes: int
) -> TrainingSettings:
    """Fill in the settings that the user left open, but for those that follow from the task's samples."""
    on_gpu, from_scratch = device.type != "cpu", parts.pipe is None
    own_data = bool(settings.dataset_name or settings.train_data_dir or data.partition.in_memory)
    settings = _with_conditioning(_with_scheduler_arguments(settings), data, parts)
    stock_betas = not from_scratch or settings.ddpm_beta_schedule is not None
    is_flow = parts.family and LogSNRScheduler.from_config(parts.pipe.scheduler.config).prediction.process == "flow"
    settings = with_defaults(
        settings,
        split=TRAIN,
        resolution=_resolution(settings, data, parts, device),
        bit_depth=bit_depth_of(data.survey, settings.bit_depth),
        checkpoints_total_limit=KEPT_CHECKPOINTS,
        train_batch_size=parts.family.batch_size if parts.family else 16 if own_data else 64,
        optimizer="muon" if from_scratch else "adamw",
        # Data in memory has nothing to decode, and each worker might copy it.
        dataloader_num_workers=6 if on_gpu and not (data.partition.in_memory and data.survey.arrays) else 0,
        eval_batch_size=4 if parts.family else 16,
        scheduler="log-snr" if stock_betas or settings.schedule else "shifted-cosine",
        # min-SNR would give a flow almost no weight at the noisy levels that its shift spends the steps on.
        callback="none" if is_flow and not settings.snr_gamma else "min-snr",
    )
    if parts.model is None and parts.config is None:
        settings = with_defaults(settings, model_size="base" if on_gpu and own_data else "small")
    assert settings.train_batch_size
    epoch = steps_per_epoch(data, settings.train_batch_size * settings.gradient_accumulation_steps * processes) or 0
    by_epochs = epoch * (settings.num_epochs or 100) if own_data or settings.num_epochs else SAMPLE_STEPS
    steps = settings.max_train_steps or by_epochs
    settings = replace(settings, max_train_steps=steps)
    rate = default_learning_rate(settings, not from_scratch)
    return with_defaults(settings, learning_rate=rate, lr_warmup_steps=min(500, steps // 20))


def _scheduler_class(settings: TrainingSettings) -> Any:
    return plugins.scheduler_class(parse_spec(str(settings.scheduler))[0])


def with_noise_scales(settings: TrainingSettings, data: Data, parts: Parts, task: Task) -> TrainingSettings:
    """A new model's noise suits what it sees: σ is measured on its samples, and the shift follows their size."""
    if settings.base_resolution and len(task.shape) != 3:
        raise ValueError(f"Samples of shape {task.shape} have no resolution; leave `base_resolution` out.")
    if parts.pipe is None and issubclass(_scheduler_class(settings), VEGeometricScheduler):
        batches = scale_batches(task.codec, data, settings.train_batch_size or 1)
        sigma_data, sigma_max = data_scales(torch.cat([task.codec.encode(b, torch.zeros_like).cpu() for b in batches]))
        return with_defaults(settings, sigma_data=sigma_data, sigma_max=sigma_max)
    if parts.pipe is not None or settings.ddpm_beta_schedule is not None or len(task.shape) != 3:
        return settings
    # Small pictures want less noise; nothing says that small latents or arrays do.
    on_pixels = parts.vae is None and not data.survey.arrays
    shifts = on_pixels or math.prod(task.shape[1:]) > BASE_RESOLUTION**2 or settings.aspect_ratio_buckets
    return with_defaults(settings, base_resolution=BASE_RESOLUTION) if shifts else settings


def reads_sigma_data(scheduler: SchedulerMixin) -> bool:
    return scheduler.prediction.process == "ve" or "edm" in scheduler.prediction.prediction_type


def build_scheduler(settings: TrainingSettings, parts: Parts, task: Task) -> SchedulerMixin:
    scheduler_class, size = _scheduler_class(settings), task.shape[1:]
    if issubclass(scheduler_class, TunedScheduler):
        raise ValueError("A tuned scheduler only samples; train with another, then run `tune`.")
    given = parse_spec(str(settings.scheduler))[1] | {"sigma_data": None}
    flags = {
        "schedule": settings.schedule and plugin_spec(settings.schedule),
        "prediction_type": settings.prediction_type,
        "num_train_timesteps": settings.ddpm_num_steps,
        "beta_schedule": settings.ddpm_beta_schedule,
        "rescale_betas_zero_snr": settings.rescale_betas_zero_snr or None,
        "discrete_time": settings.discrete_time,
        "sigma_min": settings.sigma_min,
        "sigma_max": settings.sigma_max,
        "base_resolution": settings.base_resolution,
        "resolution": settings.base_resolution and (size[0] if size[0] == size[1] else size),
    }
    options = {name: value for name, value in (flags | given).items() if value is not None}

    def build() -> SchedulerMixin:
        if parts.pipe is None:
            return scheduler_class(**options)
        return scheduler_class.from_config(parts.pipe.scheduler.config, **options)

    first = build()
    if settings.sigma_data is not None and reads_sigma_data(first):
        options["sigma_data"] = settings.sigma_data
    if first.config["source"] and first.prediction.process == "vp" and first.clock.counts_steps:
        options.setdefault("discrete_time", not hasattr(first, "learned_curve"))
    scheduler = build()
    if task.codec.units and not parts.family:
        # `sample` gives the data's units, or the autoencoder's, from the scheduler alone.
        scheduler.register_to_config(**task.codec.units.config())
    return scheduler


def noise_at(size: tuple[int, int], parts: Parts, task: Task, scheduler: SchedulerMixin) -> TrainingNoise:
    """The levels to draw for samples of this (height, width), on the one clock that the network knows."""
    training, nominal = scheduler.training, math.sqrt(math.prod(task.shape[1:]))
    if parts.family and scheduler.spec.flow.dynamic:
        shift = scheduler.spec.flow.log_snr(parts.family.mu(size))
    else:
        follows = scheduler.schedule.log_snr_shift or scheduler.spec.resolution is not None
        shift = resolution_shift(size, nominal) if follows else 0.0
    return replace(training, fixed=Truncated.within(Shifted(training.fixed, shift), *training.model.log_snr_range))


def build_objective(settings: TrainingSettings, scheduler: SchedulerMixin, resuming: bool) -> DiffusionLoss:
    callbacks, unread = [], {"snr_gamma"} | (set() if resuming or reads_sigma_data(scheduler) else {"sigma_data"})
    for name, options in [] if settings.callback == "none" else parse_specs(str(settings.callback)):
        takes = signature(plugins.callback_class(name)).parameters.keys() - options.keys()
        for key, flag in (("gamma", "snr_gamma"), ("sigma_data", "sigma_data")):
            if key in takes and getattr(settings, flag) is not None:
                options[key] = getattr(settings, flag)
                unread.discard(flag)
        callbacks.append({"name": name, **options})
    for flag in sorted(unread):
        if getattr(settings, flag) is not None:
            raise ValueError(
                f"`{flag}` has no effect on this scheduler and the callback {settings.callback!r}; leave it out."
            )
    return DiffusionLoss(scheduler, callbacks, plugin_spec(settings.noise_sampler))


def scheduler_to_save(
    settings: TrainingSettings, scheduler: SchedulerMixin, pretrained: DiffusionPipeline
) -> SchedulerMixin:
    """A fine-tuned pipeline keeps the scheduler it came with, unless the run asked for something else."""
    changes = (settings.prediction_type, settings.ddpm_beta_schedule, settings.ddpm_num_steps, settings.schedule)
    unchanged = settings.scheduler == "log-snr" and not any(changes) and not settings.rescale_betas_zero_snr
    # A tuned sampler was fitted to the old weights.
    keep = pretrained is not None and unchanged and not isinstance(pretrained.scheduler, TunedScheduler)
    return pretrained.scheduler if keep else scheduler
