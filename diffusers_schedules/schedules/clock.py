"""Which timestep the network is told for a noise level."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import Schedule, as_float64
from diffusers_schedules.schedules.curves import FlowSchedule, GeometricSchedule


@dataclass(frozen=True)
class Clock:
    """Timesteps run evenly along `schedule` from `first` to `last`; with `exponential`, their logarithms do."""

    schedule: Schedule
    first: float
    last: float
    exponential: bool = False

    @classmethod
    def flow(cls, num_train_timesteps: int) -> "Clock":
        """diffusers' flow models are told σ times the number of timesteps."""
        return cls(FlowSchedule(1 / num_train_timesteps), 1, num_train_timesteps)

    @classmethod
    def log_sigma(cls, sigma_min: float, sigma_max: float, factor: float = 0.25, exponential: bool = False) -> "Clock":
        """EDM models are told ¼ ln σ."""
        schedule = GeometricSchedule(sigma_min, sigma_max)
        noisy, clean = schedule.log_snr_range
        return cls(schedule, -clean / 2 * factor, -noisy / 2 * factor, exponential)

    @property
    def counts_steps(self) -> bool:
        """Whether whole timesteps are the steps of a discrete chain."""
        return isinstance(self.last, int)

    @property
    def counts_from_zero(self) -> bool:
        return self.counts_steps and self.first == 0

    def log_snr(self, timesteps: object) -> Tensor:
        position = as_float64(timesteps)
        if self.exponential:
            position = position.log()
        if self.first:
            position = position - self.first
        return self.schedule.curve(position / (self.last - self.first))

    def timesteps_at(self, t: Tensor) -> Tensor:
        position = self.first + (self.last - self.first) * t
        return position.exp() if self.exponential else position

    def timesteps(self, log_snr: object) -> Tensor:
        return self.timesteps_at(self.schedule.time(log_snr))

    def check(self, timesteps: Tensor) -> None:
        """Refuse timesteps past the ends of a chain. On a GPU that would cost a synchronisation, so it is skipped."""
        if self.counts_steps and timesteps.is_cpu and timesteps.numel() and not torch.compiler.is_compiling():
            low, high = timesteps.aminmax()
            if not (low.item() >= 0 and high.item() <= self.last):
                raise ValueError(f"`timesteps` run from {low:g} to {high:g}; keep them between 0 and {self.last}.")


class StepTable:
    """A function of whole timesteps, tabulated: one look-up is far quicker than its many tiny operations."""

    def __init__(self) -> None:
        self._depends_on: tuple[object, ...] = ()
        self._values = torch.empty(0)

    @staticmethod
    def serves(timesteps: object) -> bool:
        whole = isinstance(timesteps, Tensor) and timesteps.dtype == torch.long and timesteps.ndim == 1
        return whole and not torch.compiler.is_compiling()

    def look_up(
        self, function: Callable[[Tensor], Tensor], count: int, timesteps: Tensor, *depends_on: object
    ) -> Tensor:
        """function(timesteps). The table is rebuilt when any object in `depends_on` is replaced."""
        fresh = self._depends_on and all(map(operator.is_, depends_on, self._depends_on))
        if not fresh or self._values.device != timesteps.device:
            with torch.inference_mode(False):
                values = function(torch.arange(count, dtype=torch.float64))
                self._values, self._depends_on = values.to(timesteps.device, non_blocking=True), depends_on
        try:
            return self._values.index_select(0, timesteps)
        except IndexError:
            raise ValueError(f"`timesteps` are {timesteps.tolist()}; keep them between 0 and {count - 1}.") from None
