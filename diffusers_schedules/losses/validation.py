"""A repeatable loss by noise level that means the same for every schedule and prediction type."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from diffusers_schedules.schedules.predictions import call_model, without_variance

LEVELS = (-6.0, -4.0, -2.0, 0.0, 2.0, 4.0, 6.0)


@torch.no_grad()
def validation_loss(
    model: Callable[..., Any],
    scheduler: Any,
    images: Tensor,
    log_snrs: Sequence[float] = LEVELS,
    seed: int = 0,
    batch_size: int = 64,
    **conditioning: Any,
) -> dict[float, float]:
    """(1 + SNR)·‖x̂₀ − x₀‖² per dimension at each log-SNR, on noise fixed by `seed`.

    That is the v-prediction error, which stays near 1 or below at every level. Levels that the model does not know are
    left out. Tensors in `conditioning` have one row for each image.
    """
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(seed)).to(images)
    noisy_end, clean_end = scheduler.clock.schedule.log_snr_range
    losses = {}
    for level in log_snrs:
        if noisy_end <= level <= clean_end:
            timesteps = scheduler.clock.timesteps([level]).float().to(images.device).expand(len(images))
            log_snr, noisy = scheduler.log_snr(timesteps), scheduler.add_noise(images, noise, timesteps)
            outputs = []
            for start in range(0, len(images), batch_size):
                part = slice(start, start + batch_size)
                given = {k: v[part] if isinstance(v, Tensor) else v for k, v in conditioning.items()}
                outputs.append(call_model(model, noisy[part], timesteps[part], **given))
            output = without_variance(torch.cat(outputs), noisy)
            error = (scheduler.prediction.to_x0(output, noisy, log_snr) - images).square().mean()
            losses[level] = error.item() * (1 + log_snr[0].exp().item())
    return losses
