"""A run's scheduler and objective, and the defaults that are measured on the samples that its network sees."""

import math
from dataclasses import replace
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
from diffusers import DiffusionPipeline, SchedulerMixin
from torch import Tensor

from diffusers_schedules import plugins
from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.interop.stock import BETA_KEYS, Config
from diffusers_schedules.interop.tuned import TunedScheduler
from diffusers_schedules.interop.variants import LearnedScheduler, VEGeometricScheduler
from diffusers_schedules.losses.objective import DiffusionLoss
from diffusers_schedules.losses.training_noise import TrainingNoise
from diffusers_schedules.schedules.base import resolution_shift
from diffusers_schedules.schedules.baseline import Baseline
from diffusers_schedules.schedules.modifiers import Shifted, Truncated
from diffusers_schedules.training.codecs import fixed_noise
from diffusers_schedules.training.data import Data
from diffusers_schedules.training.parts import Parts
from diffusers_schedules.training.recipe import with_defaults
from diffusers_schedules.training.scales import colour_share, data_scales, spectral_shift
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.specs import parse_spec, parse_specs, plugin_spec
from diffusers_schedules.training.tasks import Task, scale_batches

# Of ln σ, and about the cosine schedule's. Even draws over a geometric range spend most steps where little is learned.
VE_DEVIATION = 1.7
# The eye forgives small errors in a picture's finest detail; nothing says so of other data. Cosine seldom draws the
# cleanest levels, so only a learned schedule can afford to weigh them fully.
PICTURE_GAMMA, VECTOR_GAMMA, LEARNED_VECTOR_GAMMA = 3, 50, 500
# Stable targets take most of the noise out of the noisiest levels' gradients, so those levels can weigh more.
STABLE_BOOST = 5
# A baseline knows no classes. Where they decide more of the mean colour than this, the network would have to undo it.
MOST_COLOUR_SHARE = 0.25


def _scheduler_class(settings: TrainingSettings) -> Any:
    return plugins.scheduler_class(parse_spec(str(settings.scheduler))[0])


def _check(settings: TrainingSettings, parts: Parts, task: Task) -> None:
    if settings.base_resolution and len(task.shape) != 3:
        raise ValueError(f"Samples of shape {task.shape} have no resolution; leave `base_resolution` out.")
    if settings.base_resolution and settings.log_snr_shift:
        raise ValueError("`base_resolution` and `log_snr_shift` both set the shift; keep one.")
    if settings.stable_targets and (parts.family or settings.aspect_ratio_buckets):
        raise ValueError("`stable_targets` needs examples of one shape, without captions; leave it out.")
    if parts.pipe is not None and settings.baseline not in (None, bool(parts.pipe.scheduler.config.get("baseline"))):
        raise ValueError("A pretrained network keeps the `baseline` that it has, or lacks; leave it out.")


def measured(
    settings: TrainingSettings, data: Data, parts: Parts, task: Task, resumed: Config | None
) -> tuple[TrainingSettings, Baseline | Config | None]:
    """The settings and the baseline that suit a new model's samples. `resumed` is a checkpoint's baseline."""
    _check(settings, parts, task)
    scheduler_class, seen = _scheduler_class(settings), cache(partial(_samples, settings, data, task))
    # A plugin's class may take other arguments and other steps.
    given, ours = parse_spec(str(settings.scheduler))[1], scheduler_class.__module__.startswith("diffusers_schedules.")
    is_new = parts.pipe is None
    own_clock = is_new and ours and settings.ddpm_beta_schedule is None and not given.keys() & set(BETA_KEYS)
    if own_clock and settings.base_resolution is None and settings.log_snr_shift is None:
        settings = replace(settings, log_snr_shift=spectral_shift(seen()[0]))
    settings = _with_loss(settings, parts, task, own_clock)
    if is_new and issubclass(scheduler_class, VEGeometricScheduler):
        sigma_data, sigma_max = data_scales(seen()[0])
        sampler = None if settings.schedule else _ve_sampler(_added_noise(settings))
        settings = with_defaults(settings, sigma_data=sigma_data, sigma_max=sigma_max, noise_sampler=sampler)
    if own_clock and settings.baseline is None:
        # Whoever names a prediction type means the network's own output.
        suits = Baseline.suits(task.shape) and not settings.prediction_type
        settings = replace(settings, baseline=suits and colour_share(*seen()) <= MOST_COLOUR_SHARE)
    settings = with_defaults(settings, noise_sampler="low-discrepancy")
    return settings, (resumed or Baseline.fit(seen()[0])) if is_new and settings.baseline else None


def _added_noise(settings: TrainingSettings) -> float:
    """How far the shift lowers the noisy end's log-SNR."""
    return max(0.0, -(settings.log_snr_shift or 0.0))


def _ve_sampler(added: float) -> str:
    """The sampler follows the whole shift. Like a `Stretched` curve, this takes it back at the clean end."""
    return f"log-normal:mean={0 - added / 4:g},std={VE_DEVIATION + added / 6:.3g}"


def _with_loss(settings: TrainingSettings, parts: Parts, task: Task, own_clock: bool) -> TrainingSettings:
    # The sigmoid weight divides by the density of the draws, which would undo a choice of them.
    even = settings.noise_sampler in (None, "low-discrepancy", "independent", "adaptive")
    chosen = settings.callback or settings.snr_gamma or settings.schedule or settings.prediction_type
    if chosen or not (own_clock and even):
        # min-SNR would give a flow little weight at the noisy levels that its shift spends the steps on.
        flow = parts.family and LogSNRScheduler.from_config(parts.pipe.scheduler.config).prediction.process == "flow"
        callback = "none" if flow and not settings.snr_gamma else "min-snr"
        return with_defaults(settings, stable_targets=False, callback=callback)
    if len(task.shape) < 3:
        gamma = LEARNED_VECTOR_GAMMA if issubclass(_scheduler_class(settings), LearnedScheduler) else VECTOR_GAMMA
        return with_defaults(settings, stable_targets=False, callback=f"sigmoid:gamma={gamma}")
    settings = with_defaults(settings, stable_targets=not (settings.aspect_ratio_buckets or settings.learn_ends))
    boost = f",boost={STABLE_BOOST}" if settings.stable_targets else ""
    # The weight follows the whole shift. Its clean end is taken half of the way back, or photographs come out grainy.
    gamma_text = f"{PICTURE_GAMMA * math.exp(_added_noise(settings) / 2):.3g}"
    return with_defaults(settings, callback=f"sigmoid:gamma={gamma_text}{boost}")


def _samples(settings: TrainingSettings, data: Data, task: Task) -> tuple[Tensor, Tensor]:
    """Samples from all over the data, and their classes, which are all 0 if there are none."""
    noise_like = fixed_noise()
    batches = scale_batches(task.codec, data, settings.train_batch_size or 1)
    samples = torch.cat([task.codec.encode(batch, noise_like).cpu() for batch in batches])
    if not task.conditioner.classes:
        return samples, torch.zeros(len(samples), dtype=torch.long)
    return samples, torch.cat([task.conditioner(batch, 0.0)["class_labels"].cpu() for batch in batches])


def reads_sigma_data(scheduler: SchedulerMixin) -> bool:
    return scheduler.prediction.process == "ve" or "edm" in scheduler.prediction.prediction_type


def build_scheduler(
    settings: TrainingSettings, parts: Parts, task: Task, baseline: Baseline | Config | None
) -> SchedulerMixin:
    scheduler_class, size = _scheduler_class(settings), task.shape[1:]
    if issubclass(scheduler_class, TunedScheduler):
        raise ValueError("A tuned scheduler only samples; train with another, then run `tune`.")
    given = parse_spec(str(settings.scheduler))[1] | {"sigma_data": None, "baseline": baseline}
    flags = {
        "schedule": settings.schedule and plugin_spec(settings.schedule),
        "prediction_type": settings.prediction_type,
        "num_train_timesteps": settings.ddpm_num_steps,
        "beta_schedule": settings.ddpm_beta_schedule,
        "rescale_betas_zero_snr": settings.rescale_betas_zero_snr or None,
        "discrete_time": settings.discrete_time,
        "sigma_min": settings.sigma_min,
        "sigma_max": settings.sigma_max,
        "log_snr_shift": settings.log_snr_shift or None,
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
    sampler = plugin_spec(str(settings.noise_sampler))
    objective = DiffusionLoss(
        scheduler, callbacks, sampler, shift_weights=settings.shift_weights, learn_ends=settings.learn_ends
    )
    if settings.stable_targets and (objective.is_bound or objective.learn_ends):
        raise ValueError("With `stable_targets` the loss is not the variational bound; leave it out.")
    return objective


def scheduler_to_save(
    settings: TrainingSettings, scheduler: SchedulerMixin, pretrained: DiffusionPipeline
) -> SchedulerMixin:
    """A fine-tuned pipeline keeps the scheduler it came with, unless the run asked for something else."""
    changes = (settings.prediction_type, settings.ddpm_beta_schedule, settings.ddpm_num_steps, settings.schedule)
    unchanged = settings.scheduler == "log-snr" and not any(changes) and not settings.rescale_betas_zero_snr
    # A tuned sampler was fitted to the old weights.
    keep = pretrained is not None and unchanged and not isinstance(pretrained.scheduler, TunedScheduler)
    return pretrained.scheduler if keep else scheduler
