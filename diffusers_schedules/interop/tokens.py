"""Steps for flow models whose tokens are at different levels, as in LTX's conditioning."""

import torch
from torch import Tensor

from diffusers_schedules.interop.run import Run
from diffusers_schedules.schedules.base import to_device

TOLERANCE = 1e-6


def step_tokens(run: Run, place: int, sigmas: Tensor, velocity: Tensor, sample: Tensor, stepped: Tensor) -> Tensor:
    """`stepped` for the tokens that have followed the run. Any other takes an Euler step to the next level below it."""
    levels = to_device(torch.tensor([level.b for level in run.plan.levels], dtype=torch.float32), sample.device)
    at_level = (sigmas - levels[place]).abs() < 10 * TOLERANCE
    run.on_time = at_level if run.on_time is None or place == run.plan.first else run.on_time & at_level
    below = torch.where(levels < sigmas[..., None] - TOLERANCE, levels, 0).amax(-1)
    euler = sample + (below - sigmas)[..., None] * velocity
    return torch.where(run.on_time[..., None], stepped, euler.to(stepped.dtype))
