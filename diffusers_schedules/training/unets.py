"""New UNets."""

from typing import Any

from diffusers import UNet2DModel
from torch import nn

WIDTHS = {"small": (16, 32, 64, 64, 64), "base": (128, 128, 256, 256, 512, 512)}
SMALLEST_SIDE = {"small": 7, "base": 2}


def unet_config(size: str, resolution: int, channels: int) -> dict[str, Any]:
    """ "base" is the UNet of diffusers' train_unconditional.py, with as many levels as the resolution can halve."""
    levels = 1
    while levels < len(WIDTHS[size]) and resolution % 2**levels == 0 and resolution >> levels >= SMALLEST_SIDE[size]:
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


def new_unet(config: dict[str, Any]) -> UNet2DModel:
    """Every residual branch and the output start at zero, so training begins from a shallow, well-scaled network."""
    unet = UNet2DModel.from_config(config)
    for name, module in unet.named_modules():
        if name == "conv_out" or name.endswith((".conv2", ".to_out.0")):
            for parameter in module.parameters():
                nn.init.zeros_(parameter)
    return unet
