"""Stable targets (Xu 2023): at high noise, many examples could have given a noisy sample, so aim at their mean.

Each is weighted by its chance of being the one. The expected gradient is unchanged, and its noise is far smaller.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import to_device

# At less noise only the true example counts, and rounding in the distances would be magnified in the target.
CLEANEST = 0.0
# Smaller chances would be denormal numbers, which a CPU multiplies very slowly.
LEAST_LOG_CHANCE = -20.0


class Others(NamedTuple):
    """Other examples from the data, one in each of `rows`, and their squared norms.

    If the model is conditioned, `alike[sample, row]` says which of them have a sample's condition.
    """

    rows: Tensor
    squares: Tensor
    alike: Tensor | None = None

    @torch.no_grad()
    def pooled(self, clean: Tensor, noise: Tensor, log_snr: Tensor) -> tuple[Tensor, Tensor]:
        """The mean x₀ and ε that give the same noisy sample as `clean` and `noise`."""
        log_snr = to_device(log_snr.float(), clean.device)[:, None]
        x0, eps, gain = clean.flatten(1).float(), noise.flatten(1).float(), (log_snr.clamp(max=CLEANEST) / 2).exp()
        with torch.autocast(clean.device.type, enabled=False):
            seen = gain * x0 + eps
            own = (seen * x0).sum(1, keepdim=True) - gain / 2 * x0.square().sum(1, keepdim=True)
            odds = gain * (seen @ self.rows.T - gain / 2 * self.squares - own)
            barred = log_snr > CLEANEST if self.alike is None else (log_snr > CLEANEST) | ~self.alike
            odds = torch.nn.functional.pad(odds.masked_fill(barred, -torch.inf), (1, 0))
            odds = odds - odds.amax(1, keepdim=True)
            chances = odds.masked_fill(odds < LEAST_LOG_CHANCE, -torch.inf).softmax(1)
            mean = torch.addmm(chances[:, :1] * x0, chances[:, 1:], self.rows)
        return mean.view(clean.shape).to(clean.dtype), (eps + gain * (x0 - mean)).view(noise.shape).to(noise.dtype)
