"""A run's losses, step by step, as a CSV file that grows while it trains."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

HISTORY_FILE = "history.csv"


class Entry(NamedTuple):
    """A row has the training loss and learning rate, or the validation loss."""

    step: int
    loss: float | None = None
    learning_rate: float | None = None
    validation_loss: float | None = None

    def line(self) -> str:
        return ",".join([str(self.step), *("" if value is None else f"{value:.6g}" for value in self[1:])]) + "\n"


HEADER = ",".join(Entry._fields) + "\n"


def read_history(folder: Path) -> list[Entry]:
    """Empty if there is none. A last line that a kill cut short is left out."""
    entries = []
    with suppress(OSError):
        for line in (folder / HISTORY_FILE).read_text(errors="replace").split("\n")[1:-1]:
            with suppress(ValueError, TypeError):
                step, *values = line.split(",")
                entries.append(Entry(int(step), *(float(value) if value else None for value in values)))
    return entries
