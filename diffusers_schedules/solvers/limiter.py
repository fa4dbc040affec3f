"""How far each sample follows the trend of its estimates: in full while it holds, and not at all once it turns.

The limit is the share of the last slope that this one keeps, times `GAIN`, held to [0, 1].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffusers_schedules.schedules.base import to_device

# The trend is judged on about this many values of a sample, so that its cost does not grow with the image.
PROBES = 1024
GAIN = 4


class Limited(NamedTuple):
    """Weights on the history: `slope` gives the trend, and `now` and `before` are scaled by this limit and the last."""

    slope: Sequence[float]
    now: Sequence[float]
    before: Sequence[float]


class Trend(NamedTuple):
    """What one call leaves for the next. `slope` and `limit` lack the factors that `limit_table` moves elsewhere."""

    probes: Tensor
    slope: Tensor
    limit: Tensor


class Column(NamedTuple):
    """One call's weights, the last probes' factor in its slope, and the bounds of its limit."""

    fixed: Tensor
    now: Tensor
    before: Tensor
    older: Tensor
    least: Tensor
    most: Tensor


def limit_table(calls: Sequence[tuple[Sequence[float], Limited]]) -> Tensor:
    """A `Column` for each call's unlimited weights and `Limited`. Each factor that it absorbs saves an operation."""
    columns, last_unit, last_gain = [], 0.0, 1.0
    for fixed, ((unit, older, *_), now, before) in calls:
        gain = GAIN * unit / last_unit if unit and last_unit else 1.0
        scaled = [*(gain * weight for weight in now), *(last_gain * weight for weight in before)]
        columns.append([*fixed, *scaled, older / unit if unit else 0.0, 0.0, 1 / gain])
        last_unit, last_gain = unit, gain
    return torch.from_numpy(np.array(columns, dtype=np.float32)[..., None])


def split_column(column: Tensor) -> Column:
    """Of one row of `limit_table`, or of several."""
    return Column(*column.split_with_sizes([column.shape[-2] // 3 - 1] * 3 + [1] * 3, dim=-2))


@dataclass(frozen=True, eq=False)
class Limits:
    """A run's `limit_table`, and its first rows already split: those that are limited, and one that takes that back."""

    table: Tensor
    columns: Sequence[Column]

    @classmethod
    def of(cls, calls: Sequence[tuple[Sequence[float], Limited]], device: torch.device) -> "Limits | None":
        """None if no call has a slope to limit."""
        if not (limited := sum(any(part.slope) for _, part in calls)):
            return None
        table = to_device(limit_table(calls), device)
        return cls(table, [*map(Column, *(part.unbind() for part in split_column(table[: limited + 1])))])

    def column(self, place: int) -> Column | None:
        """None for a call that is not limited. A compiled step is the same for all calls, and limits each."""
        if torch.compiler.is_compiling():
            return split_column(self.table[place])
        return self.columns[place] if place < len(self.columns) else None


def limited_weights(column: Column, entries: Sequence[Tensor], last: Trend | None) -> tuple[Trend, Sequence[Tensor]]:
    """Each sample's weight on each of `entries`."""
    newest, depth, count = entries[0], len(entries), entries[0].shape[0]
    if column.fixed.device != newest.device:
        column = Column(*(to_device(part, newest.device) for part in column))
    fixed, now, before, older, least, most = column
    # An odd stride visits every channel of a packed latent.
    probes = newest.reshape(count, -1)[:, :: newest.numel() // count // PROBES | 1]
    last = last or Trend(probes, probes, least)
    slope = torch.addcmul(probes, last.probes, older)
    kept, whole = (slope * last.slope).sum(1), (last.slope * last.slope).sum(1)
    limit = (kept / whole).nan_to_num().clamp(least, most)
    weights = torch.addcmul(fixed, limit, now).addcmul_(last.limit, before)
    return Trend(probes, slope, limit), weights.view(depth, count, *[1] * (newest.ndim - 1)).unbind()
