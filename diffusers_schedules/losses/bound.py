"""The two end terms of the variational bound, in nats per dimension."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from diffusers_schedules.schedules.base import as_float64

# The spacing of 8-bit values on [−1, 1].
PIXEL_STEP = 2 / 255


def prior_term(mean_square: Tensor, log_snr: Tensor) -> Tensor:
    """KL divergence from the noisiest marginal to the standard normal, for data of this mean square."""
    return (log_snr.sigmoid() * (mean_square - 1) + softplus(log_snr)) / 2


@cache
def _quadrature(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    noise, weights = np.polynomial.hermite_e.hermegauss(24)
    with torch.inference_mode(False):
        return (
            torch.tensor(noise, device=device)[:, None],
            torch.tensor(weights / weights.sum(), device=device),
            torch.arange(-255, 256, device=device).double() * PIXEL_STEP,
        )


def reconstruction_term(log_snr: Tensor) -> Tensor:
    """−E ln p(x₀ | cleanest sample), for a decoder that weighs each 8-bit value by its likelihood.

    Counting values beyond black and white keeps it an upper bound, and makes it independent of the data.
    """
    noise, weights, offsets = _quadrature(log_snr.device)
    distance = offsets * (log_snr / 2).exp()
    return torch.logsumexp(distance * (noise - distance / 2), dim=1) @ weights


def end_terms(images: Tensor, noisy: Tensor, clean: Tensor) -> Tensor:
    return prior_term(as_float64(images.detach().float().square().mean()), noisy) + reconstruction_term(clean)
