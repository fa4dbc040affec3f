"""Thin classes that each stand for one schedule."""

import math
from typing import Any, ClassVar

from diffusers.configuration_utils import FrozenDict

from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.schedules.base import Schedule
from diffusers_schedules.schedules.curves import GeometricSchedule, ShiftedCosineSchedule
from diffusers_schedules.schedules.learned import LearnedCurve
from diffusers_schedules.schedules.modifiers import Reweighted, Truncated, finite_range


class ShiftedCosineScheduler(LogSNRScheduler):
    """The cosine schedule with more noise for larger images (Hoogeboom 2023).

    Args:
        resolution: The side of the images, or (height, width). By default there is no shift.
        base_resolution: The side at which plain cosine is right.
        **options: See `LogSNRScheduler`.
    """

    def __init__(
        self, resolution: float | tuple[int, int] | None = None, base_resolution: float = 64, **options: Any
    ) -> None:
        super().__init__(resolution=resolution, base_resolution=base_resolution, **options)

    def _chosen_curve(self, config: dict[str, Any]) -> Schedule | None:
        return super()._chosen_curve(config) or ShiftedCosineSchedule()


class VEGeometricScheduler(LogSNRScheduler):
    """Variance-exploding noise with geometric σ (Song & Ermon 2019), by default with EDM's scaling.

    Args:
        sigma_min: The least noise.
        sigma_max: The most noise; about the largest distance between two images of the data.
        **options: See `LogSNRScheduler`. With `from_config`, the two bounds default to the checkpoint's range.
    """

    own_defaults: ClassVar[dict[str, Any]] = {"process": "ve", "sigma_min": None, "sigma_max": None}

    def __init__(self, sigma_min: float = 0.01, sigma_max: float = 50.0, **options: Any) -> None:
        super().__init__(sigma_min=sigma_min, sigma_max=sigma_max, **options)

    def _chosen_curve(self, config: dict[str, Any]) -> Schedule | None:
        if None in (config["sigma_min"], config["sigma_max"]) and hasattr(self, "clock"):
            most, least = (math.exp(-end / 2) for end in finite_range(self.clock.schedule))
            bounds = zip((config["sigma_min"], config["sigma_max"]), (least, most))
            return GeometricSchedule(*(known if given is None else given for given, known in bounds))
        return super()._chosen_curve(config) or GeometricSchedule(config["sigma_min"], config["sigma_max"])


class LearnedScheduler(LogSNRScheduler):
    """A schedule that `DiffusionLoss` trains (Kingma 2021), inside the range of a fixed clock.

    It starts equal to `schedule`. Its ends follow the variational bound, and its interior lowers the variance of the
    loss. The config always holds the current values. The arguments are those of `LogSNRScheduler`.
    """

    own_defaults: ClassVar[dict[str, Any]] = {"learned": None}

    def _prepare(self, config: dict[str, Any]) -> None:
        if config["discrete_time"]:
            raise ValueError("A learned schedule needs continuous time; leave `discrete_time` off.")
        # A rebuild keeps the parameters that an optimiser may already hold.
        curve = LearnedCurve(self._schedule, config["learned"])
        if config["learned"] is None and config["log_snr_range"]:
            curve.move_ends(*config["log_snr_range"])
        if "learned_curve" in vars(self):
            self.learned_curve.base = curve.base
            self.learned_curve.load_state_dict(curve.state_dict())
        else:
            self.learned_curve: LearnedCurve = curve
        super()._prepare(config)

    def _training_schedule(self, config: dict[str, Any]) -> Schedule:
        # The stored range is this schedule's own result, so it must not narrow the curve that it came from.
        base = super()._training_schedule(config | {"log_snr_range": None})
        return Truncated.within(base, *finite_range(base))

    @property
    def learned_schedule(self) -> Reweighted:
        return self.learned_curve.schedule()

    @property
    def schedule(self) -> Schedule:
        return self.learned_schedule

    @property
    def config(self) -> Any:
        ends = [end.item() for end in self.learned_curve.ends()]
        current = {"learned": self.learned_curve.values(), "log_snr_range": ends}
        self._internal_dict: Any = FrozenDict({**self._internal_dict, **current})
        return self._internal_dict

    def to_json_string(self) -> str:
        self._internal_dict = self.config
        return super().to_json_string()
