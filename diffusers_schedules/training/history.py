"""A run's losses and its learned schedule, as CSV files that grow while it trains."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from diffusers_schedules.schedules.base import Schedule

HISTORY_FILE, CURVES_FILE = "history.csv", "learned_schedule.csv"
QUANTILES = [index / 128 for index in range(129)]


def _line(step: int, *values: float | None) -> str:
    return ",".join([str(step), *("" if value is None else f"{value:.6g}" for value in values)]) + "\n"


class Entry(NamedTuple):
    """A row has the training loss and learning rate, or the validation loss."""

    step: int
    loss: float | None = None
    learning_rate: float | None = None
    validation_loss: float | None = None

    def line(self) -> str:
        return _line(*self)


class Curve(NamedTuple):
    """A learned schedule after `step` steps: its log-SNR at `QUANTILES`."""

    step: int
    log_snr: list[float]

    @classmethod
    def of(cls, step: int, schedule: Schedule) -> "Curve":
        with torch.no_grad():
            return cls(step, schedule.log_snr(QUANTILES).tolist())

    @staticmethod
    def is_due(step: int) -> bool:
        """Four times in each doubling, so a million steps give 76 rows, and a resumed run gives the same ones."""
        return step % 2 ** max(0, step.bit_length() - 3) == 0

    def line(self) -> str:
        return _line(self.step, *self.log_snr)


HEADER = ",".join(Entry._fields) + "\n"
CURVES_HEADER = ",".join(["step", *(f"t={t}" for t in QUANTILES)]) + "\n"


def _rows(path: Path) -> list[list[str]]:
    """Empty if there is no file. A last line that a kill cut short is left out."""
    try:
        return [line.split(",") for line in path.read_text(errors="replace").split("\n")[1:-1]]
    except OSError:
        return []


def read_history(folder: Path) -> list[Entry]:
    entries = []
    for step, *values in _rows(folder / HISTORY_FILE):
        with suppress(ValueError, TypeError):
            entries.append(Entry(int(step), *(float(value) if value else None for value in values)))
    return entries


def read_curves(folder: Path) -> list[Curve]:
    curves = []
    for step, *values in _rows(folder / CURVES_FILE):
        with suppress(ValueError):
            curves.append(Curve(int(step), [*map(float, values)]))
    return [curve for curve in curves if len(curve.log_snr) == len(QUANTILES)]
