"""A network's two passes as CUDA graphs, which need no compiler and are recorded in the time of one step."""

from collections.abc import Callable

import torch
from torch import Tensor

from diffusers_schedules.graphs import GradientReplay, Replay


def has_room(device: torch.device) -> bool:
    """A graph keeps its activations' memory to itself, so the rest of a run needs as much again at worst."""
    free, _ = torch.cuda.mem_get_info(device)
    return 2 * torch.cuda.max_memory_allocated(device) < free + torch.cuda.memory_reserved(device)


class ReplayedCall:
    """`call` on batches of one shape, once between updates. A backward pass sets the gradients of `weights`."""

    def __init__(self, call: Callable[..., Tensor], weights: list[Tensor]) -> None:
        self.call, self.weights = call, weights
        self.passes: tuple[Replay[Tensor], GradientReplay] | None = None

    def __call__(self, sample: Tensor, timesteps: Tensor, **conditioning: Tensor) -> Tensor:
        inputs = sample, timesteps, *conditioning.values()
        if self.passes is None:
            forward = Replay(lambda x, t, *rest: self.call(x, t, **dict(zip(conditioning, rest))), *inputs)
            with torch.autocast("cuda", enabled=False):
                self.passes = (
                    forward,
                    GradientReplay(forward.output.backward, self.weights, forward.output, after=forward),
                )
        forward, backward = self.passes
        output = forward(*inputs).detach().requires_grad_()
        output.register_hook(backward)
        return output
