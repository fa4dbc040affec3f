"""CUDA graphs. Python takes longer to start a small operation than a GPU takes to do it; a graph starts thousands."""

import gc
from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

Output = TypeVar("Output")


class Replay(Generic[Output]):
    """`function`, recorded for inputs like these without being run. It must have run once, and never wait for the GPU.

    Each call overwrites the one `output`. Every other tensor that it reads must stay where it is.
    torch's `make_graphed_callables` fails if a data loader pins memory meanwhile, and cannot record an optimiser.
    """

    def __init__(self, function: Callable[..., Output], *inputs: Tensor, after: "Replay | None" = None) -> None:
        self.inputs, self.graph = [values.detach().clone() for values in inputs], torch.cuda.CUDAGraph()
        # Collecting an old graph would end the recording.
        gc.collect()
        device, pool = inputs[0].device, after.graph.pool() if after else None
        with torch.cuda.device(device), torch.cuda.graph(self.graph, pool, _stream(device), "thread_local"):
            self.output = function(*self.inputs)

    def __call__(self, *inputs: Tensor) -> Output:
        torch._foreach_copy_(self.inputs, [values.detach() for values in inputs])
        self.graph.replay()
        return self.output


class GradientReplay(Replay[None]):
    """A `backward` pass. The gradients of `weights` must be unset, and each call sets them to the same tensors."""

    def __init__(
        self, backward: Callable[..., None], weights: list[Tensor], *inputs: Tensor, after: Replay | None = None
    ) -> None:
        super().__init__(backward, *inputs, after=after)
        self.gradients = [(weight, weight.grad) for weight in weights]

    def __call__(self, *inputs: Tensor) -> None:
        super().__call__(*inputs)
        for weight, gradient in self.gradients:
            weight.grad = gradient


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """torch's own is on whichever device recorded first."""
    return torch.cuda.Stream(device)
