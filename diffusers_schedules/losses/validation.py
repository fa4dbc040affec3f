"""A repeatable loss by noise level that means the same for every schedule and prediction type."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffusers_schedules.losses.training_noise import Scheduler, training_noise
from diffusers_schedules.solvers.denoiser import Estimate, Model, call_model

LEVELS = (-6.0, -4.0, -2.0, 0.0, 2.0, 4.0, 6.0)


@torch.no_grad()
def validation_loss(
    model: Model,
    scheduler: Scheduler,
    images: Tensor,
    log_snrs: Sequence[float] = LEVELS,
    seed: int = 0,
    batch_size: int = 64,
    **conditioning: object,
) -> dict[float, float]:
    """(1 + SNR)·‖x̂₀ − x₀‖² per dimension at each log-SNR, on noise fixed by `seed`.

    That is the v-prediction error, which stays near 1 or below at every level. Levels that the model does not know are
    left out. Tensors in `conditioning` have one row for each image.
    """
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(seed)).to(images)
    training = training_noise(scheduler)
    known = training.model
    noisy_end, clean_end = known.clock.schedule.log_snr_range
    losses = {}
    for level in log_snrs:
        if noisy_end <= level <= clean_end:
            timesteps = training.timesteps(known.clock.schedule, known.clock.schedule.time([level]))
            timesteps = timesteps.to(images.device).expand(len(images))
            log_snr, noisy = known.log_snr(timesteps), known.add_noise(images, noise, timesteps)
            outputs = []
            for start in range(0, len(images), batch_size):
                part = slice(start, start + batch_size)
                given = {k: v[part] if isinstance(v, Tensor) else v for k, v in conditioning.items()}
                outputs.append(call_model(model, noisy[part], timesteps[part], **given))
            error = (Estimate(known.prediction, torch.cat(outputs), noisy, log_snr).x0 - images).square().mean()
            losses[level] = error.item() * (1 + log_snr[0].exp().item())
    return losses
