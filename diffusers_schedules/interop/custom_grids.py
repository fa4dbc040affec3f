"""Grids that the user or the pipeline dictates, in diffusers' conventions."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import as_float64

# Published grids round their ends, so a level this little outside the model's range is moved onto it.
ROUNDING = 0.05


def to_clean_end(levels: Tensor) -> Tensor:
    return torch.nn.functional.pad(levels, (0, 1), value=math.inf)


def stretched_to_terminal(levels: Tensor, config: Mapping[str, Any]) -> Tensor:
    """Honour a flow config's `shift_terminal`: the σ of the last call."""
    if not config.get("shift_terminal") or len(levels) < 2:
        return levels
    alpha = torch.sigmoid(levels / 2)
    return 2 * torch.logit(alpha * (1 - config["shift_terminal"]) / alpha[-1])


def _falling(name: str, values: Any) -> Tensor:
    numbers = as_float64(values).cpu()
    if numbers.ndim != 1 or not len(numbers) or not numbers.isfinite().all() or not (numbers.diff() < 0).all():
        raise ValueError(f"`{name}` must be a list of finite numbers in strictly falling order.")
    return numbers


def from_user(scheduler: Any, timesteps: Any, sigmas: Any, mu: float | None) -> Tensor:
    """The level of each step, then the final one."""
    if timesteps is not None and sigmas is not None:
        raise ValueError("Pass `timesteps` or `sigmas`, not both.")
    if timesteps is not None:
        name, grid = "timesteps", to_clean_end(scheduler.log_snr(_falling("timesteps", timesteps)))
    elif scheduler.prediction.process == "flow":
        sigmas = _falling("sigmas", sigmas)
        shift = scheduler.span(mu).schedule.log_snr_shift
        levels = -2 * torch.logit(sigmas[sigmas != 0]) + shift
        name, grid = "sigmas", to_clean_end(stretched_to_terminal(levels, scheduler.config))
    else:
        name, grid = "sigmas", -2 * _falling("sigmas", sigmas).log()
    noisy, clean = scheduler.clock.schedule.log_snr_range
    if len(grid) < 2 or grid.isnan().any() or grid[0] < noisy - ROUNDING or grid[-2] > clean + ROUNDING:
        raise ValueError(
            f"`{name}` must give at least one step, within the noise levels that the model knows "
            f"(σ/α from {math.exp(-noisy / 2):.4g} to {math.exp(-clean / 2):.4g})."
        )
    return grid
