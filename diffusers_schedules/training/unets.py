"""New UNets and DiTs."""

from typing import Any

import torch
from diffusers import DiTTransformer2DModel, ModelMixin, UNet2DModel
from torch import nn

WIDTHS = {"small": (16, 32, 64, 64, 64), "base": (128, 128, 256, 256, 512, 512)}
SMALLEST_SIDE = {"small": 7, "base": 2}
BINOMIAL, DOWN_GAIN = torch.tensor([0.25, 0.5, 0.25]), 1.3


def unet_config(size: str, resolution: int | tuple[int, int], channels: int) -> dict[str, Any]:
    """ "base" is the UNet of diffusers' train_unconditional.py, with as many levels as the resolution can halve."""
    levels, sides = 1, (resolution,) if isinstance(resolution, int) else resolution
    while levels < len(WIDTHS[size]) and all(s % 2**levels == 0 and s >> levels >= SMALLEST_SIDE[size] for s in sides):
        levels += 1
    attention = [size == "base" and level == levels - 2 for level in range(levels)]
    return {
        "sample_size": resolution,
        "in_channels": channels,
        "out_channels": channels,
        "block_out_channels": WIDTHS[size][:levels],
        "layers_per_block": 1 if size == "small" else 2,
        "norm_num_groups": 8 if size == "small" else 32,
        "down_block_types": ["AttnDownBlock2D" if attends else "DownBlock2D" for attends in attention],
        "up_block_types": ["AttnUpBlock2D" if attends else "UpBlock2D" for attends in reversed(attention)],
    }


def _zeroed(model: ModelMixin, *endings: str) -> ModelMixin:
    """Every residual branch and the output start at zero, so training begins from a shallow, well-scaled network."""
    for name, module in model.named_modules():
        if name.endswith(endings):
            for parameter in module.parameters():
                nn.init.zeros_(parameter)
    return model


def new_unet(config: dict[str, Any]) -> UNet2DModel:
    unet = UNet2DModel.from_config(config)
    for name, module in unet.named_modules():
        if name.endswith("samplers.0.conv") and isinstance(module, nn.Conv2d):
            # Starting near a blur, the deep levels see the picture at once, and with less of its noise.
            blur = torch.eye(module.in_channels)[:, :, None, None] * BINOMIAL.outer(BINOMIAL)
            module.weight.data.mul_(0.15).add_(blur, alpha=DOWN_GAIN if "down" in name else 1)
        elif name.endswith(".conv1") and isinstance(module, nn.Conv2d):
            # A normalisation follows, so smaller weights change nothing but how fast they turn.
            module.weight.data.mul_(0.4)
    return _zeroed(unet, "conv_out", ".conv2", ".to_out.0")


def new_dit(config: dict[str, Any]) -> DiTTransformer2DModel:
    """With adaLN-Zero (Peebles & Xie 2023), which diffusers' class does not set up."""
    return _zeroed(DiTTransformer2DModel.from_config(config), ".norm1.linear", "proj_out_1", "proj_out_2")
