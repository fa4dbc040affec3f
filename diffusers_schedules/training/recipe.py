"""The defaults that depend on the data, the device or the length of the run, and the objective that they describe."""

import math
from dataclasses import replace
from inspect import signature
from typing import Any

import torch

from diffusers_schedules import plugins
from diffusers_schedules.interop.tuned import TunedScheduler
from diffusers_schedules.interop.variants import VEGeometricScheduler
from diffusers_schedules.losses.objective import DiffusionLoss
from diffusers_schedules.training.data import Data
from diffusers_schedules.training.images import ImageFormat
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.sources import Stream, spread_sample
from diffusers_schedules.training.split_names import TRAIN
from diffusers_schedules.training.survey import bit_depth_of, data_scales
from diffusers_schedules.training.tasks import image_size, is_text_to_image

SAMPLE_STEPS = 300
BASE_RESOLUTION = 32
SCALE_SAMPLES = 1024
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


def default_learning_rate(settings: TrainingSettings) -> float:
    assert settings.max_train_steps is not None
    if settings.pretrained_model_name_or_path:
        return 1e-4 if settings.rank else 1e-5
    # Longer runs want smaller steps.
    length = (250 / max(settings.max_train_steps, 250)) ** (1 / 3)
    if settings.optimizer == "muon":
        return 6e-3 * length
    return 2e-3 * length if settings.model_size == "small" else 1e-4


def resolve(
    settings: TrainingSettings, data: Data, pretrained: Any, device: torch.device, processes: int
) -> TrainingSettings:
    """Fill in every setting that the user left open. `resolution` stays None for a model that is not square."""
    on_gpu = device.type != "cpu"
    side = min(largest_side(device), max(4, data.survey.usual_side // 4 * 4))
    height, width = image_size(settings, pretrained) or (side, side)
    own_data = bool(settings.dataset_name or settings.train_data_dir)
    from_scratch = pretrained is None
    stock_betas = not from_scratch or settings.ddpm_beta_schedule is not None
    settings = with_defaults(
        settings,
        split=TRAIN,
        resolution=height if height == width else None,
        bit_depth=bit_depth_of(data.survey, settings.bit_depth),
        checkpoints_total_limit=KEPT_CHECKPOINTS,
        train_batch_size=16 if own_data else 64,
        optimizer="muon" if from_scratch else "adamw",
        dataloader_num_workers=6 if on_gpu else 0,
        eval_batch_size=4 if is_text_to_image(pretrained) else 16,
        scheduler="log-snr" if stock_betas or settings.schedule else "shifted-cosine",
    )
    if from_scratch and not settings.model_config_name_or_path:
        settings = with_defaults(settings, model_size="base" if on_gpu and own_data else "small")
    assert settings.train_batch_size
    epoch = steps_per_epoch(data, settings.train_batch_size * settings.gradient_accumulation_steps * processes) or 0
    by_epochs = epoch * (settings.num_epochs or 100) if own_data or settings.num_epochs else SAMPLE_STEPS
    steps = settings.max_train_steps or by_epochs
    settings = replace(settings, max_train_steps=steps)
    settings = with_defaults(
        settings,
        learning_rate=default_learning_rate(settings),
        lr_warmup_steps=min(500, steps // 20),
        callback="min-snr",
    )
    if from_scratch and issubclass(plugins.scheduler_class(str(settings.scheduler)), VEGeometricScheduler):
        records = spread_sample(data.training, max(2, min(SCALE_SAMPLES, 2**24 // (height * width))))
        image_format = ImageFormat((height, width), data.channels, settings.bit_depth or 16, data.partition.verbatim)
        sigma_data, sigma_max = data_scales(image_format.centred(records))
        return with_defaults(settings, sigma_data=sigma_data, sigma_max=sigma_max)
    return settings if stock_betas else with_defaults(settings, base_resolution=BASE_RESOLUTION)


def build_scheduler(settings: TrainingSettings, pretrained: Any, size: tuple[int, int]) -> Any:
    scheduler_class = plugins.scheduler_class(str(settings.scheduler))
    if issubclass(scheduler_class, TunedScheduler):
        raise ValueError("A tuned scheduler only samples; train with another, then run `tune`.")
    given = {
        "schedule": settings.schedule,
        "prediction_type": settings.prediction_type,
        "num_train_timesteps": settings.ddpm_num_steps,
        "beta_schedule": settings.ddpm_beta_schedule,
        "discrete_time": settings.discrete_time,
        "sigma_min": settings.sigma_min,
        "sigma_max": settings.sigma_max,
        "sigma_data": settings.sigma_data,
        "base_resolution": settings.base_resolution,
        "resolution": settings.base_resolution and (settings.resolution or size),
    }
    options = {name: value for name, value in given.items() if value is not None}

    def build(**defaults: Any) -> Any:
        if pretrained is None:
            return scheduler_class(**defaults | options)
        return scheduler_class.from_config(pretrained.scheduler.config, **defaults | options)

    scheduler = build()
    if scheduler.config["source"] and scheduler.prediction.process == "vp" and scheduler.clock.counts_steps:
        return build(discrete_time=not hasattr(scheduler, "learned_curve"))
    return scheduler


def build_objective(settings: TrainingSettings, scheduler: Any) -> DiffusionLoss:
    names = [] if settings.callback == "none" else [name.strip() for name in str(settings.callback).split(",")]
    given = {"gamma": settings.snr_gamma, "sigma_data": settings.sigma_data}
    takes = {name: signature(plugins.callback_class(name)).parameters for name in names}
    if settings.snr_gamma is not None and not any("gamma" in parameters for parameters in takes.values()):
        raise ValueError(f"`snr_gamma` has no effect on the callback {settings.callback!r}; leave it out.")
    callbacks = [
        {"name": name, **{key: value for key, value in given.items() if value is not None and key in takes[name]}}
        for name in names
    ]
    return DiffusionLoss(scheduler, callbacks, settings.noise_sampler)


def scheduler_to_save(settings: TrainingSettings, scheduler: Any, pretrained: Any) -> Any:
    """A fine-tuned pipeline keeps the scheduler it came with, unless the run asked for something else."""
    changes = (settings.prediction_type, settings.ddpm_beta_schedule, settings.ddpm_num_steps, settings.schedule)
    unchanged = settings.scheduler == "log-snr" and not any(changes)
    # A tuned sampler was fitted to the old weights.
    keep = pretrained is not None and unchanged and not isinstance(pretrained.scheduler, TunedScheduler)
    return pretrained.scheduler if keep else scheduler
