"""The latest training examples, over which the loss pools its targets."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from diffusers_schedules.losses.stable_targets import Others

# Twice as many would only reach a little further towards the clean levels. The numbers bound a checkpoint's growth.
MOST_STEPS, MOST_EXAMPLES, MOST_NUMBERS = 32, 2048, 2**25


class RecentExamples:
    """A ring of the examples of earlier steps. It is the same however a step is divided among batches and processes."""

    def __init__(self, shape: tuple[int, ...], total_batch: int, device: torch.device) -> None:
        size = max(1, min(MOST_STEPS * total_batch, MOST_EXAMPLES, MOST_NUMBERS // math.prod(shape)))
        self.rows = torch.empty(size, math.prod(shape), device=device)
        self.squares, self.labels = self.rows.new_empty(size), self.rows.new_empty(size, dtype=torch.long)
        self.seen, self._waiting = 0, list[tuple[Tensor, Tensor, Tensor]]()

    def others(self, samples: Tensor, labels: Tensor | None, first_place: int) -> Others:
        """For a batch, which joins the ring when its step ends. `first_place` is its place within the step."""
        places = torch.arange(first_place, first_place + len(samples), device=samples.device)
        self._waiting.append((places, samples.flatten(1).float(), 0 * places if labels is None else labels))
        alike = None if labels is None else labels[:, None] == self.labels[: self.seen]
        return Others(self.rows[: self.seen], self.squares[: self.seen], alike)

    def end_step(self, gather: Callable[[Tensor], Tensor]) -> None:
        """`gather` joins the tensors of all processes."""
        places, rows, labels = (gather(torch.cat(parts)) for parts in zip(*self._waiting))
        order = places.argsort()[: len(self.rows)]
        self._waiting.clear()
        slots, rows = (self.seen + places[order]) % len(self.rows), rows[order]
        self.rows[slots], self.squares[slots], self.labels[slots] = rows, rows.square().sum(1), labels[order]
        self.seen += len(order)

    def state_dict(self) -> dict[str, Tensor]:
        filled = {name: getattr(self, name)[: self.seen].to("cpu", copy=True) for name in ("rows", "squares", "labels")}
        return filled | {"seen": torch.tensor(self.seen)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.seen = int(state["seen"])
        for name in ("rows", "squares", "labels"):
            getattr(self, name)[: self.seen] = state[name]
