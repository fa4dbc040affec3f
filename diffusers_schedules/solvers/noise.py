"""Noise for runs that are given no generator: a hash of each sample's start, so a seeded call repeats.

Seeding a `torch.Generator` from the sample would make the CPU wait for the GPU, so the hash runs on the device.
"""

import math

import torch
from torch import Tensor

# SplitMix64's odd constants, as signed integers. Products wrap around.
GOLDEN, FIRST_MIXER, SECOND_MIXER = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15
BITS = 23


def _scrambled(numbers: Tensor) -> Tensor:
    for shift, factor in ((30, FIRST_MIXER), (27, SECOND_MIXER)):
        # The mask makes the shift an unsigned one.
        numbers = (numbers ^ ((numbers >> shift) & (2 ** (64 - shift) - 1))) * factor
    return numbers


def _counters(like: Tensor) -> Tensor:
    return torch.arange(like[0].numel(), device=like.device) * GOLDEN


def keys_of(sample: Tensor) -> Tensor:
    """One integer for each sample of the batch, from all of its bits."""
    bits = sample.detach().float().reshape(len(sample), -1).view(torch.int32)
    return _scrambled(bits + _counters(sample)).sum(1, keepdim=True)


def keyed_noise(keys: Tensor, index: int, like: Tensor) -> Tensor:
    """The standard normal noise of call `index`."""
    bits = (_scrambled(_scrambled(keys + index) + _counters(like)) >> (64 - BITS)).to(like.dtype)
    return (math.sqrt(2) * ((bits + 0.5) / 2 ** (BITS - 1)).erfinv()).view(like.shape)
