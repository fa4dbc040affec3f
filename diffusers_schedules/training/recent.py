"""The latest training examples, over which the loss pools its targets."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from diffusers_schedules.losses.stable_targets import Others

# Twice as many would only reach a little further towards the clean levels.
MOST_STEPS, MOST_EXAMPLES, MOST_NUMBERS = 32, 2048, 2**25


class RecentExamples:
    """A ring of the examples of the last `steps`, which is the same however they were divided among processes.

    A checkpoint may be shared, so it must not hold them. A resumed run reads those steps again.
    """

    def __init__(self, shape: tuple[int, ...], total_batch: int, device: torch.device) -> None:
        most = max(1, min(MOST_EXAMPLES, MOST_NUMBERS // math.prod(shape)))
        self.each = min(total_batch, most)
        self.steps = min(MOST_STEPS, most // self.each)
        self.rows = torch.empty(self.steps * self.each, math.prod(shape), device=device)
        self.squares, self.labels = (self.rows.new_empty(len(self.rows), dtype=kind) for kind in (None, torch.long))
        self.filled, self._waiting = 0, list[tuple[Tensor, Tensor, Tensor]]()

    def others(self, labels: Tensor | None) -> Others:
        alike = None if labels is None else labels[:, None] == self.labels[: self.filled]
        return Others(self.rows[: self.filled], self.squares[: self.filled], alike)

    def add(self, samples: Tensor, labels: Tensor | None, first_place: int) -> None:
        """A batch joins the ring when its step ends. `first_place` is its place within the step."""
        places = torch.arange(first_place, first_place + len(samples), device=samples.device)
        self._waiting.append((places, samples.flatten(1).float(), 0 * places if labels is None else labels))

    def end_step(self, step: int, gather: Callable[[Tensor], Tensor]) -> None:
        """`gather` joins the tensors of all processes."""
        places, rows, labels = (gather(torch.cat(parts)) for parts in zip(*self._waiting))
        order, start = places.argsort()[: self.each], step % self.steps * self.each
        slots, rows = slice(start, start + self.each), rows[order]
        self.rows[slots], self.squares[slots], self.labels[slots] = rows, rows.square().sum(1), labels[order]
        self.filled, self._waiting = min(step + 1, self.steps) * self.each, []
