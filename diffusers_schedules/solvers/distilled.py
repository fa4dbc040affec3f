"""The steps that distilled models were trained to take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from diffusers_schedules.schedules.clock import Clock
from diffusers_schedules.schedules.predictions import Prediction
from diffusers_schedules.solvers.plan import DENOISED, Level, Solver, Step
from diffusers_schedules.solvers.single_step import first_order_step


@dataclass(frozen=True)
class Renoise(Solver):
    """Go to x̂₀, then add wholly fresh noise, as consistency models do (Song 2023)."""

    def steps(self, levels: Sequence[Level], prediction: Prediction) -> list[Step]:
        return [Step(DENOISED, 0.0, [then.a], then.b) for then in levels[1:]]


@dataclass(frozen=True)
class Overshoot(Solver):
    """TCD (Zheng 2024): step past the next timestep by the share `eta` of it, then diffuse back."""

    clock: Clock
    eta: float = 0.3

    def steps(self, levels: Sequence[Level], prediction: Prediction) -> list[Step]:
        targets = self.clock.timesteps([level.log_snr for level in levels[1:]]).round().float()
        beyond = self.clock.log_snr(torch.floor((1 - self.eta) * targets))
        stops = map(Level, beyond.tolist(), *(scale.tolist() for scale in prediction.input_scales(beyond)))
        steps = []
        for (now, then), stop in zip(pairwise(levels), stops):
            leap, back = first_order_step(now, stop), then.a / stop.a
            fresh = then.b * math.sqrt(max(0.0, -math.expm1(then.log_snr - stop.log_snr))) if self.eta else 0.0
            steps.append(Step(DENOISED, back * leap.sample, [back * leap.history[0]], fresh))
        return steps
