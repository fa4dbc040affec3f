"""Data in its own units. The network sees each channel standardised, and a config keeps the mean and deviation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps

import torch
from torch import Tensor

from diffusers_schedules.interop import sampling
from diffusers_schedules.interop.sampling import Solution
from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.interop.stock import Config
from diffusers_schedules.solvers.denoiser import Model


@dataclass(frozen=True)
class Units:
    """One mean and deviation for each channel, which is the axis after the batch's; or one for all."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, config: Config) -> "Units | None":
        return cls(tuple(config["data_mean"]), tuple(config["data_std"])) if config.get("data_std") else None

    def config(self) -> dict[str, list[float]]:
        return {"data_mean": list(self.mean), "data_std": list(self.std)}

    def _beside(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        if len(self.std) > 1 and batch.shape[1:2] != (len(self.std),):
            raise ValueError(f"The data has {len(self.std)} channels, but this batch has shape {tuple(batch.shape)}.")
        both = torch.tensor([self.mean, self.std], dtype=torch.promote_types(batch.dtype, torch.float32))
        mean, std = both.to(batch.device).reshape(2, -1, *[1] * (batch.ndim - 2))
        return mean, std

    def standardised(self, data: Tensor) -> Tensor:
        mean, std = self._beside(data)
        return (data - mean) / std

    def restored(self, samples: Tensor) -> Tensor:
        mean, std = self._beside(samples)
        return samples * std + mean


Solve = Callable[..., Solution]


def _giving_data(solve: Solve) -> Solve:
    @wraps(solve)
    def in_units(model: Model, scheduler: LogSNRScheduler, *arguments: object, **options: object) -> Solution:
        value, report = solve(model, scheduler, *arguments, **options)
        return Solution(units.restored(value) if (units := Units.of(scheduler.config)) else value, report)

    return in_units


def _taking_data(solve: Solve, is_density: bool = False) -> Solve:
    @wraps(solve)
    def in_units(model: Model, scheduler: LogSNRScheduler, images: Tensor, **options: object) -> Solution:
        if (units := Units.of(scheduler.config)) is None:
            return solve(model, scheduler, images, **options)
        if is_density and options.get("levels", True) is not None:
            raise ValueError("This model's data is not on [−1, 1]; pass `levels=None` for its density.")
        value, report = solve(model, scheduler, units.standardised(images).to(images.dtype), **options)
        return Solution(value + torch.tensor(units.std).log2().mean().item() if is_density else value, report)

    return in_units


sample = _giving_data(sampling.sample)
invert = _taking_data(sampling.invert)
bits_per_dim = _taking_data(sampling.bits_per_dim, is_density=True)
