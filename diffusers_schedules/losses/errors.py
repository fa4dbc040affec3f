"""Squared errors, and how a batch of losses is reduced."""

from typing import Literal, get_args

import torch
from torch import Tensor

from diffusers_schedules.checks import check_choice

Reduction = Literal["mean", "sum", "none"]


def mean_squared_errors(output: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Each sample's mean squared error over what `mask` keeps, in at least float32. It is 0 if nothing is kept."""
    if output.shape != target.shape:
        raise ValueError(f"The model output has shape {tuple(output.shape)} but its target {tuple(target.shape)}.")
    dtype = torch.promote_types(output.dtype, torch.float32)
    output, target = output.to(dtype), target.to(dtype)
    if mask is None:
        return _sample_means(torch.nn.functional.mse_loss(output, target, reduction="none"))
    if mask.ndim != output.ndim or any(size not in (1, full) for size, full in zip(mask.shape, output.shape)):
        raise ValueError(
            f"`mask` has shape {tuple(mask.shape)}; give it the output's, {tuple(output.shape)}, or 1 along any axis."
        )
    mask = mask.to(output).expand_as(output)
    # Padding may hold NaN, which a product with 0 would keep.
    errors = (output - target).masked_fill(mask == 0, 0).square()
    return _sample_means(mask * errors) / _sample_means(mask).clamp(min=1e-30)


def _sample_means(values: Tensor) -> Tensor:
    return values.mean(tuple(range(1, values.ndim))) if values.ndim > 1 else values


def reduced(losses: Tensor, reduction: Reduction) -> Tensor:
    if reduction == "mean":
        return losses.mean()
    check_choice("`reduction`", reduction, get_args(Reduction))
    return losses.sum() if reduction == "sum" else losses
