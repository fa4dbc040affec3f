"""How adaptive solving, inversion and likelihood ask a model for an estimate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from diffusers_schedules.schedules.noise_model import NoiseModel
from diffusers_schedules.schedules.predictions import Prediction, without_variance

# `model(sample, timesteps, **conditioning)` gives a tensor, a tuple that starts with one, or a `.sample`.
Model = Callable[..., Tensor | Sequence[Tensor]]


class Estimate(NamedTuple):
    """A model's `output` for `sample` at `log_snr`."""

    prediction: Prediction
    output: Tensor
    sample: Tensor
    log_snr: Tensor

    @property
    def x0(self) -> Tensor:
        return self.prediction.to_x0(without_variance(self.output, self.sample), self.sample, self.log_snr)

    @property
    def noise(self) -> Tensor:
        return self.prediction.to_noise(without_variance(self.output, self.sample), self.sample, self.log_snr)


class Denoiser(Protocol):
    """A bare network, or a guided one."""

    def __call__(self, sample: Tensor, log_snr: Tensor) -> Estimate:
        """`sample` is the network's input, at one level or at one for each of the batch."""


def call_model(model: Model, sample: Tensor, timesteps: Tensor, **conditioning: object) -> Tensor:
    output = model(sample, timesteps, **conditioning)
    if isinstance(output, Tensor):
        return output
    return output.sample if hasattr(output, "sample") else output[0]


@dataclass(frozen=True)
class Network:
    """A `Denoiser` from a model that takes timesteps, and samples of the dtype and device of `like`."""

    model: Model
    noise: NoiseModel
    like: Tensor

    def __call__(self, sample: Tensor, log_snr: Tensor) -> Estimate:
        fed = sample.to(self.like)
        timesteps = self.noise.clock.timesteps(log_snr).expand(len(fed))
        output = call_model(self.model, fed, timesteps.to(fed.device, torch.promote_types(fed.dtype, torch.float32)))
        output, fed = (values.to(sample.device).to(sample.dtype) for values in (output, fed))
        return Estimate(self.noise.prediction, output, fed, log_snr)
