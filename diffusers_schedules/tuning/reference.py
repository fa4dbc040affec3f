"""Finely solved trajectories, which a fitted sampler learns to follow."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import as_float64, locate
from diffusers_schedules.schedules.predictions import Prediction, without_variance
from diffusers_schedules.schedules.processes import unit_alpha_sigma


@dataclass
class Reference:
    """`samples[level]` and `outputs[level]` for each level of `log_snr`, and the `results`, batch after batch."""

    prediction: Prediction
    log_snr: Tensor
    samples: Tensor
    outputs: Tensor
    results: Tensor
    batch_rows: int

    def first(self, count: int) -> "Reference":
        samples, outputs = self.samples[:, :count], self.outputs[:, :count]
        return Reference(self.prediction, self.log_snr, samples, outputs, self.results[:count], self.batch_rows)

    def at(self, log_snr: float) -> Tensor:
        """The samples at any level, by cubic Hermite interpolation in the angle between signal and noise."""
        if log_snr == math.inf:
            return self.results
        angles, level = torch.atan2(*unit_alpha_sigma(self.log_snr)), as_float64(log_snr)
        angle = torch.atan2(*unit_alpha_sigma(level))
        left = int(locate(angle, angles))
        width = float(angles[left + 1] - angles[left])
        way = float(angle - angles[left]) / width
        state = torch.zeros_like(self.results)
        for index, near, sign in ((left, 1 - way, 1), (left + 1, way, -1)):
            known, sample = self.log_snr[index], self.samples[index]
            output = without_variance(self.outputs[index], sample)
            x0, noise = self.prediction.to_x0(output, sample, known), self.prediction.to_noise(output, sample, known)
            alpha, sigma = unit_alpha_sigma(known)
            value, slope = alpha * x0 + sigma * noise, sigma * x0 - alpha * noise
            state += near**2 * ((3 - 2 * near) * value + sign * (1 - near) * width * slope)
        return state * float(self.prediction.input_gain(level))
