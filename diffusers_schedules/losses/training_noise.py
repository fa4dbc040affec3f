"""What a loss needs to know of a scheduler."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import singledispatch
from typing import Protocol

from torch import Tensor

from diffusers_schedules.schedules.base import Schedule
from diffusers_schedules.schedules.learned import LearnedCurve
from diffusers_schedules.schedules.noise_model import NoiseModel


@dataclass(frozen=True, eq=False)
class TrainingNoise:
    """A noise model, and the levels that training draws: from `learned` if there is one, else from `fixed`.

    `fixed` is None for a stock scheduler whose training distribution lives in the training script. Loss weights move
    with our schedulers' shifts, and never with a `stock` one's.
    """

    model: NoiseModel
    fixed: Schedule | None
    learned: LearnedCurve | None = None
    discrete: bool = False
    stock: bool = False

    @property
    def weight_shift(self) -> float:
        return 0.0 if self.stock or self.fixed is None else self.fixed.log_snr_shift

    @property
    def schedule(self) -> Schedule:
        if self.fixed is None:
            raise ValueError("This needs the training distribution; pass `LogSNRScheduler.from_config(config)`.")
        return self.fixed if self.learned is None else self.learned.schedule()

    def timesteps(self, distribution: Schedule, quantiles: Tensor) -> Tensor:
        """The timesteps at these quantiles of a distribution of levels: int64 if `discrete`, else float32."""
        clock = self.model.clock
        t = quantiles if distribution is clock.schedule else clock.schedule.time(distribution.curve(quantiles))
        if not self.discrete:
            return clock.timesteps_at(t).float()
        count = clock.last - clock.first + 1
        return (clock.first + (t * count).floor().clamp(max=count - 1)).long()


class Scheduler(Protocol):
    """One of ours, or one of diffusers' own."""

    @property
    def config(self) -> Mapping[str, object]: ...


@singledispatch
def training_noise(scheduler: object) -> TrainingNoise:
    """The `interop` package registers how to read this from a scheduler, ours or diffusers' own."""
    raise ValueError(f"{type(scheduler).__name__} has no noise levels to weight; pass the training scheduler.")
