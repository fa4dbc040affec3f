"""Cheaper ways to the same values and gradients, for diffusers' UNets."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from diffusers import UNet2DModel
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d, conv_transpose2d, silu

# With fewer pixels in a batch for each channel, folding the kernel costs more than it saves.
PIXELS_PER_CHANNEL = 4
# On a CPU, torch normalises channels-last images of fewer pixels so slowly that the convolutions' gain is lost.
CHANNELS_LAST_PIXELS = 1024


class _FoldedUpsample(Upsample2D):
    """Doubling the pixels and then a 3×3 convolution, as one transposed 4×4 convolution with 4/9 of the products."""

    def forward(self, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        pays = hidden_states.is_cpu and hidden_states.numel() >= PIXELS_PER_CHANNEL * self.channels**2
        if output_size is not None or not pays:
            return super().forward(hidden_states, output_size, *args, **kwargs)
        conv: Any = self.conv
        kernel = avg_pool2d(conv.weight.flip(2, 3), 2, stride=1, padding=1, divisor_override=1)
        return conv_transpose2d(hidden_states, kernel.transpose(0, 1), conv.bias, stride=2, padding=1)


class _LeanResnet(ResnetBlock2D):
    """With fewer passes over the pixels: the biases are added once, and the shortcut is a plain product."""

    def forward(self, input_tensor: Tensor, temb: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        offset = self.time_emb_proj(silu(temb)) + self.conv1.bias
        hidden = conv2d(silu(self.norm1(input_tensor)), self.conv1.weight, padding=1).add_(offset[:, :, None, None])
        hidden, shortcut = self.dropout(silu(self.norm2(hidden))), self.conv_shortcut
        if shortcut is None:
            return conv2d(hidden, self.conv2.weight, self.conv2.bias, padding=1) + input_tensor
        hidden = conv2d(hidden, self.conv2.weight, self.conv2.bias + shortcut.bias, padding=1)
        if not (input_tensor.is_cpu and input_tensor.is_contiguous()):
            return hidden.add_(conv2d(input_tensor, shortcut.weight))
        weights = shortcut.weight.flatten(1).expand(len(hidden), -1, -1)
        return hidden.add_((weights @ input_tensor.flatten(2)).view(hidden.shape))


def _is_usual(layer: Any, kind: Any, side: int = 0) -> bool:
    """Whether it may be worked out without being called. A LoRA replaces a layer with a class of its own."""
    if type(layer) is not kind or layer._forward_pre_hooks or layer._forward_hooks or "forward" in vars(layer):
        return False
    usual = (side, side), (side // 2, side // 2), "zeros"
    return not side or ((layer.kernel_size, layer.padding, layer.padding_mode) == usual and layer.bias is not None)


def _is_lean(block: Any) -> bool:
    convs = [(block.conv1, 3), (block.conv2, 3), *([(block.conv_shortcut, 1)] if block.conv_shortcut else [])]
    timed = block.time_emb_proj is not None and block.time_embedding_norm == "default" and not block.skip_time_act
    plain = not (block.up or block.down) and block.output_scale_factor == 1 and _is_usual(block.nonlinearity, nn.SiLU)
    return timed and plain and all(_is_usual(conv, nn.Conv2d, side) for conv, side in convs)


def _cheaper_class(layer: Any) -> type | None:
    if type(layer) is ResnetBlock2D:
        return _LeanResnet if _is_lean(layer) else None
    folds = type(layer) is Upsample2D and layer.interpolate and layer.norm is None
    return _FoldedUpsample if folds and _is_usual(getattr(layer, "conv", None), nn.Conv2d, 3) else None


def suits_channels_first(model: nn.Module, device: torch.device) -> bool:
    size = model.config.sample_size if isinstance(model, UNet2DModel) and device.type == "cpu" else None
    return size is not None and bool(np.broadcast_to(size, 2).prod() < CHANNELS_LAST_PIXELS)


class Shortcuts:
    """They change a training model's layers only while they are `taken`, so its owner gets it back as it was."""

    def __init__(self, model: nn.Module) -> None:
        self.swaps = [(layer, type(layer), cheaper) for layer in model.modules() if (cheaper := _cheaper_class(layer))]

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Keep it open for the backward pass, in which gradient checkpointing calls the layers again."""
        try:
            for layer, _, cheaper in self.swaps:
                layer.__class__ = cheaper
            yield
        finally:
            for layer, own, _ in self.swaps:
                layer.__class__ = own
