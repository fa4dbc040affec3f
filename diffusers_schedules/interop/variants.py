"""Thin classes that each stand for one schedule."""

from dataclasses import replace
from typing import ClassVar

from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.interop.spec import SchedulerSpec
from diffusers_schedules.interop.stock import Config
from diffusers_schedules.losses.training_noise import TrainingNoise
from diffusers_schedules.schedules.learned import LearnedCurve


class ShiftedCosineScheduler(LogSNRScheduler):
    """The cosine schedule with more noise for larger images (Hoogeboom 2023).

    Args:
        resolution: The side of the images, or (height, width). By default there is no shift.
        base_resolution: The side at which plain cosine is right.
        **options: See `LogSNRScheduler`.
    """

    class_curve = "shifted-cosine"

    def __init__(
        self, resolution: float | tuple[int, int] | None = None, base_resolution: float = 64, **options: object
    ) -> None:
        super().__init__(**{"resolution": resolution, "base_resolution": base_resolution, **options})  # type: ignore[arg-type]


class VEGeometricScheduler(LogSNRScheduler):
    """Variance-exploding noise with geometric σ (Song & Ermon 2019), by default with EDM's scaling.

    Args:
        sigma_min: The least noise.
        sigma_max: The most noise; about the largest distance between two images of the data.
        **options: See `LogSNRScheduler`. With `from_config`, the two bounds default to the checkpoint's range.
    """

    own_defaults: ClassVar[Config] = {"process": "ve", "sigma_min": None, "sigma_max": None}
    class_curve = "geometric"

    def __init__(self, sigma_min: float = 0.01, sigma_max: float = 50.0, **options: object) -> None:
        super().__init__(**{"sigma_min": sigma_min, "sigma_max": sigma_max, **options})  # type: ignore[arg-type]


class LearnedScheduler(LogSNRScheduler):
    """A schedule that `DiffusionLoss` trains (Kingma 2021), inside the range of a fixed clock.

    It starts equal to `schedule`. Its interior lowers the variance of the gradient. Under the variational bound it
    lowers that of the loss, and its ends move too. The config always holds the current values. The arguments are those
    of `LogSNRScheduler`.
    """

    own_defaults: ClassVar[Config] = {"learned": None}
    learned_curve: LearnedCurve

    def _training_for(self, spec: SchedulerSpec) -> TrainingNoise:
        if spec.discrete_time:
            raise ValueError("A learned schedule needs continuous time; leave `discrete_time` off.")
        curve = spec.learned_curve()
        if "learned_curve" in vars(self):
            # A rebuild keeps the parameters that an optimiser may already hold.
            self.learned_curve.base = curve.base
            self.learned_curve.load_state_dict(curve.state_dict())
        else:
            self.learned_curve = curve
        return TrainingNoise(spec.noise, curve.base, self.learned_curve)

    @property
    def spec(self) -> SchedulerSpec:
        if (values := self.learned_curve.values()) != self._spec.others["learned"]:
            noisy, clean = (end.item() for end in self.learned_curve.ends())
            others = {**self._spec.others, "learned": values}
            self._spec = replace(self._spec, log_snr_range=(noisy, clean), others=others)
            if not self._edits():
                self._write(self._spec)
        return super().spec
