"""Which timestep the network is told for a noise level."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import Schedule, as_float64
from diffusers_schedules.schedules.curves import FlowSchedule, GeometricSchedule

Warp = Literal["exp", "atan"]
# From an even position to the timestep, and back.
WARPS: dict[Warp, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "exp": (torch.exp, torch.log),
    "atan": (lambda position: position.exp().atan() * 2 / math.pi, lambda told: (told * math.pi / 2).tan().log()),
}


@dataclass(frozen=True)
class Clock:
    """A position runs evenly along `schedule` from `first` to `last`. The timestep is that, or a `warp` of it."""

    schedule: Schedule
    first: float
    last: float
    warp: Warp | None = None

    @classmethod
    def flow(cls, scale: int, inverted: bool = False) -> "Clock":
        """Flow models are told σ times `scale`, or if `inverted`, 1 − σ times it."""
        curve, first = (FlowSchedule(1 / scale), 1) if scale > 1 else (FlowSchedule(), FlowSchedule.sigma_min)
        return cls(curve, scale - first, 0.0) if inverted else cls(curve, first, scale if scale > 1 else 1.0)

    @classmethod
    def log_sigma(cls, sigma_min: float, sigma_max: float, factor: float = 1, warp: Warp | None = None) -> "Clock":
        """The position is `factor` · ln σ; EDM's factor is ¼."""
        schedule = GeometricSchedule(sigma_min, sigma_max)
        return cls(schedule, math.log(sigma_min) * factor, math.log(sigma_max) * factor, warp)

    @property
    def counts_steps(self) -> bool:
        """Whether whole timesteps are the steps of a discrete chain."""
        return isinstance(self.last, int)

    @property
    def counts_from_zero(self) -> bool:
        return self.counts_steps and self.first == 0

    def log_snr(self, timesteps: object) -> Tensor:
        position = as_float64(timesteps)
        if self.warp:
            position = WARPS[self.warp][1](position)
        if self.first:
            position = position - self.first
        return self.schedule.curve(position / (self.last - self.first))

    def timesteps_at(self, t: Tensor) -> Tensor:
        position = self.first + (self.last - self.first) * t
        return WARPS[self.warp][0](position) if self.warp else position

    def timesteps(self, log_snr: object) -> Tensor:
        return self.timesteps_at(self.schedule.time(log_snr))

    def checked(self, timesteps: object) -> Tensor:
        """Timesteps in float64, refused if past the ends of a chain. On a GPU that would cost a synchronisation."""
        values = as_float64(timesteps)
        if not self.counts_steps:
            return values
        if isinstance(timesteps, Tensor) and timesteps.dtype in (torch.float16, torch.bfloat16):
            # Half precision may round the last timestep up.
            rounded = torch.tensor(self.last, dtype=timesteps.dtype).item()
            values = values.masked_fill(values == rounded, self.last)
        if values.is_cpu and values.numel() and not torch.compiler.is_compiling():
            low, high = values.aminmax()
            if not (low.item() >= 0 and high.item() <= self.last):
                raise ValueError(f"`timesteps` run from {low:g} to {high:g}; keep them between 0 and {self.last}.")
        return values
