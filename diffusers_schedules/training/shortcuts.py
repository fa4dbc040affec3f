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
from torch.nn.functional import avg_pool2d, conv_transpose2d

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


def _folds(layer: nn.Module) -> bool:
    conv = getattr(layer, "conv", None)
    # A LoRA replaces the convolution with a class of its own.
    if type(layer) is not Upsample2D or type(conv) is not nn.Conv2d:
        return False
    hooked = conv._forward_pre_hooks or conv._forward_hooks
    usual = (conv.kernel_size, conv.padding, conv.padding_mode) == ((3, 3), (1, 1), "zeros")
    return usual and bool(layer.interpolate) and layer.norm is None and not hooked


def suits_channels_first(model: nn.Module, device: torch.device) -> bool:
    size = model.config.sample_size if isinstance(model, UNet2DModel) and device.type == "cpu" else None
    return size is not None and bool(np.broadcast_to(size, 2).prod() < CHANNELS_LAST_PIXELS)


class Shortcuts:
    """They change a training model's layers only while they are `taken`, so its owner gets it back as it was."""

    def __init__(self, model: nn.Module) -> None:
        self.blocks = [layer for layer in model.modules() if type(layer) is ResnetBlock2D]
        self.upsamplers = list(filter(_folds, model.modules()))

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Keep it open for the backward pass, in which gradient checkpointing calls the layers again."""
        self._set(False, _FoldedUpsample)
        try:
            yield
        finally:
            self._set(True, Upsample2D)

    def _set(self, training: bool, upsampler: type[Upsample2D]) -> None:
        for block in self.blocks:
            # This flag only copies the input to channels-first, which the convolution then undoes. Dropout has its own.
            block.training = training
        for layer in self.upsamplers:
            layer.__class__ = upsampler
