"""Squared errors, and how a batch of losses is reduced."""

from typing import Literal, get_args

import torch
from torch import Tensor

from diffusers_schedules.checks import check_choice
from diffusers_schedules.schedules.predictions import Prediction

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
    mask, differences = mask.to(output), output - target
    # Padding may hold NaN, which a product with 0 would keep. A CPU looks for it far faster than it fills.
    if not differences.is_cpu or torch.compiler.is_compiling() or not (errors := differences.square()).sum().isfinite():
        errors = differences.masked_fill(mask == 0, 0).square()
    return _sample_means(mask * errors) / _sample_means(mask).clamp(min=1e-30)


def output_errors(
    prediction: Prediction, output: Tensor, target: Tensor, log_snr: Tensor, mask: Tensor | None
) -> Tensor:
    """`mean_squared_errors` of the plain output, which is what a weight on the error in x₀ is converted for."""
    if prediction.baseline is None or output.shape != target.shape:
        return mean_squared_errors(output, target, mask)
    error = output.to(torch.promote_types(output.dtype, torch.float32)) - target
    # The spectrum has the same mean square, so only a mask needs the pixels.
    error = prediction.plain_error(error, log_snr, in_pixels=mask is not None)
    return mean_squared_errors(error, torch.zeros_like(error), mask)


def _sample_means(values: Tensor) -> Tensor:
    return values.mean(tuple(range(1, values.ndim))) if values.ndim > 1 else values


def reduced(losses: Tensor, reduction: Reduction) -> Tensor:
    if reduction == "mean":
        return losses.mean()
    check_choice("`reduction`", reduction, get_args(Reduction))
    return losses.sum() if reduction == "sum" else losses
