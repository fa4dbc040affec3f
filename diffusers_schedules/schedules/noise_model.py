"""All that a checkpoint knows about noise."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import to_device
from diffusers_schedules.schedules.clock import Clock
from diffusers_schedules.schedules.predictions import Prediction
from diffusers_schedules.schedules.processes import mix


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """The clock, the process and prediction type, and the levels (noisy, clean) that the network was trained on."""

    clock: Clock
    prediction: Prediction
    log_snr_range: tuple[float, float]

    def log_snr(self, timesteps: object) -> Tensor:
        return self.clock.log_snr(self.clock.checked(timesteps))

    def add_noise(self, x0: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """The sample at `timesteps`, in the dtype of `x0`."""
        if x0.shape != noise.shape:
            x0, noise = torch.broadcast_tensors(x0, noise)
        check_one_each(timesteps, len(x0))
        if x0.dtype != torch.float64 and self.is_tabulated_at(timesteps):
            signal_scale, noise_scale = self.look_up(timesteps, self._stacked_scales).unbind(1)
        else:
            signal_scale, noise_scale = self.prediction.input_scales(self.log_snr(timesteps))
        return mix(signal_scale, x0, noise_scale, noise).to(x0.dtype)

    def _stacked_scales(self, timesteps: Tensor) -> Tensor:
        return torch.stack(self.prediction.input_scales(self.log_snr(timesteps)), dim=1).float()

    def is_tabulated_at(self, timesteps: object) -> bool:
        whole = isinstance(timesteps, Tensor) and timesteps.dtype == torch.long and timesteps.ndim == 1
        return whole and self.clock.counts_from_zero and not torch.compiler.is_compiling()

    def look_up(self, timesteps: Tensor, function: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
        """function(timesteps, *arguments) from a table, which is far quicker than its many tiny operations."""
        table = _table(int(self.clock.last) + 1, timesteps.device, function, *arguments)
        try:
            return table.index_select(0, timesteps)
        except IndexError:
            raise ValueError(f"`timesteps` are {timesteps.tolist()}; keep them from 0 to {self.clock.last}.") from None

    @property
    def ends_in_pure_noise(self) -> bool:
        return self.clock.schedule.log_snr_range[0] == -math.inf


@lru_cache(32)
@torch.inference_mode(False)
def _table(count: int, device: torch.device, function: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
    return to_device(function(torch.arange(count, dtype=torch.float64), *arguments), device)


def check_one_each(timesteps: object, batch_size: int) -> None:
    if isinstance(timesteps, Tensor) and timesteps.ndim and timesteps.shape[0] not in (1, batch_size):
        raise ValueError(f"There are {len(timesteps)} `timesteps` for a batch of {batch_size}; pass one for each.")
