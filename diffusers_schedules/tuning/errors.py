"""How far samples are from their references."""

import torch
from torch import Tensor

from diffusers_schedules.solvers.error_control import root_mean_square
from diffusers_schedules.tuning.refiner import blurred

LOCAL_SHARE = 0.5


def rmse(samples: Tensor, reference: Tensor) -> float:
    """The mean over samples of each one's root mean squared error."""
    return float(root_mean_square((samples - reference).reshape(len(samples), -1)).mean())


def mean_square(pictures: Tensor) -> Tensor:
    return pictures.square().mean((1, 2, 3), keepdim=True)


def whole_error(error: Tensor, floor: float) -> Tensor:
    """The logarithm of the squared RMSE."""
    return 2 * (mean_square(error) + floor).sqrt().mean().log()


def visible_error(error: Tensor, floor: float) -> Tensor:
    """A mean logarithm of squared errors: of each whole picture, of each 3×3 area, and of its fine detail.

    Halving a faint error in a flat area, where it shows, then gains as much as halving a large one in a busy area.
    Squared errors below `floor` hardly count.
    """
    local = blurred(torch.stack([error, error - blurred(error)], dim=1).square().mean(2))
    return whole_error(error, floor).lerp((local + floor).log().mean(), LOCAL_SHARE)
