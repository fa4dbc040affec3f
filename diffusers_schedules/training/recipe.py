"""The defaults that depend on the data, the device or the length of the run."""

import math
from dataclasses import fields, replace
from typing import Any

import torch

from diffusers_schedules.training.data import Data
from diffusers_schedules.training.parts import Parts
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.sources import Stream
from diffusers_schedules.training.specs import parse_spec
from diffusers_schedules.training.split_names import TRAIN
from diffusers_schedules.training.survey import bit_depth_of

SAMPLE_STEPS = 300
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
    if settings.optimizer != "adamw":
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
    settings = with_defaults(
        settings,
        split=TRAIN,
        resolution=_resolution(settings, data, parts, device),
        bit_depth=bit_depth_of(data.survey, settings.bit_depth),
        checkpoints_total_limit=KEPT_CHECKPOINTS,
        train_batch_size=parts.family.batch_size if parts.family else 16 if own_data else 64,
        optimizer="tensor-muon" if from_scratch else "adamw",
        # Data in memory has nothing to decode, and each worker might copy it.
        dataloader_num_workers=6 if on_gpu and not (data.partition.in_memory and data.survey.arrays) else 0,
        eval_batch_size=4 if parts.family else 16,
        scheduler="log-snr" if stock_betas or settings.schedule else "shifted-cosine",
    )
    if parts.model is None and parts.config is None:
        settings = with_defaults(settings, model_size="base" if on_gpu and own_data else "small")
    assert settings.train_batch_size
    epoch = steps_per_epoch(data, settings.train_batch_size * settings.gradient_accumulation_steps * processes) or 0
    by_epochs = epoch * (settings.num_epochs or 100) if own_data or settings.num_epochs else SAMPLE_STEPS
    steps = settings.max_train_steps or by_epochs
    settings = replace(settings, max_train_steps=steps)
    rate = default_learning_rate(settings, not from_scratch)
    decay = "linear" if settings.optimizer == "adamw" else "trapezoid"
    return with_defaults(settings, learning_rate=rate, lr_scheduler=decay, lr_warmup_steps=min(500, steps // 20))
