"""Examples that are numbers of any shape: in memory, or in .npy files."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from diffusers_schedules.interop.units import Units
from diffusers_schedules.training.images import Frame, Record

SUFFIX = ".npy"
# Data on [−1, 1] that varies less than this would drown in the noise of most levels.
LEAST_SPREAD = 0.05


def is_array(record: Record) -> bool:
    return isinstance(record.image, np.ndarray) or (
        isinstance(record.image, str) and record.image.lower().endswith(SUFFIX)
    )


def read_array(record: Record) -> np.ndarray:
    values = record.image
    if not isinstance(values, np.ndarray):
        try:
            # Mapping a file never unpickles it, and never believes a header that claims more than the file holds.
            values = np.lib.format.open_memmap(str(values), mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise ValueError(f"Cannot read {record.name} ({error}); save a plain array with numpy.save.") from None
    if values.dtype.kind not in "biuf" or not values.size:
        raise ValueError(f"{record.name} holds {values.size} values of type {values.dtype}; pass real numbers.")
    return values


@dataclass
class Moments:
    """The shape, range and channel statistics of the examples that have been added."""

    shape: tuple[int, ...] = ()
    first: str = ""
    count: int = 0
    largest: float = 0.0
    mean: np.ndarray = field(default_factory=lambda: np.zeros(1))
    variance: np.ndarray = field(default_factory=lambda: np.zeros(1))

    def add(self, names: list[str], examples: list[np.ndarray]) -> None:
        if not self.count:
            self.shape, self.first = examples[0].shape, names[0]
        for name, example in zip(names, examples):
            if example.shape != self.shape:
                raise ValueError(
                    f"{name} has shape {example.shape}, but {self.first} has {self.shape}; give all the same shape."
                )
        rows = np.array(examples, dtype=np.float64).reshape(len(examples), *self.shape[:1] or (1,), -1)
        peaks = np.abs(rows).max((1, 2))
        if not (sound := peaks < np.finfo(np.float32).max).all():
            raise ValueError(f"{names[sound.argmin()]} holds NaN or infinite values; fill them in, or remove it.")
        self.count += len(rows)
        share, step = len(rows) / self.count, rows.mean((0, 2)) - self.mean
        self.variance = (1 - share) * self.variance + share * rows.var((0, 2)) + share * (1 - share) * step**2
        self.mean, self.largest = self.mean + share * step, max(self.largest, peaks.max())

    @property
    def is_bounded(self) -> bool:
        """Whether the data lies on [−1, 1], give or take rounding."""
        return self.largest <= 1.001

    @property
    def suits_a_network(self) -> bool:
        return self.is_bounded and self.variance.mean() + self.mean.var() >= LEAST_SPREAD**2

    def units(self, pooled: bool = False) -> Units:
        """`pooled` takes all channels for one."""
        mean, variance = self.mean, self.variance
        if pooled:
            mean, variance = mean.mean(keepdims=True), variance.mean(keepdims=True) + mean.var()
        # A constant channel comes back constant.
        std = np.maximum(np.sqrt(variance), np.maximum(1e-9 * np.abs(mean), 1e-30))
        return Units(tuple(mean.tolist()), tuple(std.tolist()))


@dataclass(frozen=True)
class ArrayFormat:
    """How a run turns arrays into the numbers that its network sees."""

    shape: tuple[int, ...]
    units: Units | None = None
    encoded: ClassVar[bool] = False

    @cached_property
    def _mean_and_std(self) -> np.ndarray:
        assert self.units
        return np.array([self.units.mean, self.units.std]).reshape(2, *(-1, *[1] * len(self.shape))[: len(self.shape)])

    def example(self, record: Record, place: float = 0.5, flip: bool = False) -> tuple[np.ndarray, Frame]:
        if self.shape not in ((values := read_array(record)).shape, (1, *values.shape)):
            raise ValueError(f"{record.name} has shape {values.shape}, but the model's samples have {self.shape}.")
        values = values.reshape(self.shape)
        if self.units:
            # In float64, which keeps small changes on a large offset.
            values = (values - self._mean_and_std[0]) / self._mean_and_std[1]
        size = (1, 1, *self.shape)[-2:]
        return np.asarray(values[..., ::-1] if flip else values, dtype=np.float32), (*size, 0, 0, *size)
