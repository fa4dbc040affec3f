"""Loss weights. Each is stated once, on the error in x₀, and converted to any prediction type by one rule."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffusers_schedules.checks import check_number
from diffusers_schedules.losses.levels import fixed_chain, read_levels
from diffusers_schedules.schedules.clock import StepTable
from diffusers_schedules.schedules.modifiers import Reweighted
from diffusers_schedules.schedules.predictions import Prediction

# Far enough out to give every weight's limit, near enough for float64.
LOG_SNR_LIMIT = 80.0


def mean_squared_errors(output: Tensor, target: Tensor) -> Tensor:
    """The mean squared error of each sample, in at least float32."""
    if output.shape != target.shape:
        raise ValueError(f"The model output has shape {tuple(output.shape)} but its target {tuple(target.shape)}.")
    dtype = torch.promote_types(output.dtype, torch.float32)
    errors = torch.nn.functional.mse_loss(output.to(dtype), target.to(dtype), reduction="none")
    return errors.mean(tuple(range(1, errors.ndim))) if errors.ndim > 1 else errors


class LossCallback(ABC):
    """A loss weight. A subclass defines `x0_weight`, and works with every scheduler and prediction type."""

    # Whether the weight is meant for evenly spread log-SNR, whatever the schedule draws.
    uniform_in_log_snr = False

    @abstractmethod
    def x0_weight(self, snr: Tensor) -> Tensor:
        """The weight on the squared error in x₀."""

    def factor(self, log_snr: Tensor, prediction: Prediction) -> Tensor:
        """The weight on the squared error in the network's output."""
        finite = log_snr.clamp(-LOG_SNR_LIMIT, LOG_SNR_LIMIT)
        factor = self.x0_weight(finite.exp()) * prediction.error_ratio(finite)
        # At zero SNR the formulas give 0, and a model would never learn the first step of sampling.
        return factor.masked_fill(log_snr == -math.inf, 1.0)

    def weights(self, scheduler: Any, timesteps: Tensor) -> Tensor:
        """The float32 factor on each sample's mean squared error, for timesteps drawn as `scheduler` draws them."""
        # Only a frozen callback is sure to give the same weights next time.
        frozen = getattr(getattr(self, "__dataclass_params__", None), "frozen", False)
        if frozen and StepTable.serves(timesteps) and (chain := fixed_chain(scheduler)):
            table = vars(self).get("_table") or vars(self).setdefault("_table", StepTable())
            return table.look_up(partial(self._weights, scheduler), chain[0], timesteps, *chain[1:])
        return self._weights(scheduler, torch.as_tensor(timesteps))

    def _weights(self, scheduler: Any, timesteps: Tensor) -> Tensor:
        with torch.no_grad():
            log_snr, prediction = read_levels(scheduler, timesteps)
            factor = self.factor(log_snr, prediction)
            if self.uniform_in_log_snr:
                factor = factor * _evenly(scheduler, timesteps, log_snr)
            elif isinstance(drawn := getattr(scheduler, "learned_schedule", None), Reweighted):
                factor = factor * drawn.importance(log_snr)
        return factor.to(timesteps.device, torch.float32)

    def __call__(self, scheduler: Any, output: Tensor, target: Tensor, timesteps: Tensor) -> Tensor:
        """The weighted mean squared error of a batch."""
        errors = mean_squared_errors(output, target)
        return (errors * self.weights(scheduler, timesteps).to(errors.device).flatten()).mean()


def _evenly(scheduler: Any, timesteps: Tensor, log_snr: Tensor) -> Tensor:
    """|d log_snr/dt|, which turns the scheduler's draws into an integral over log-SNR."""
    if "prediction" in vars(scheduler):
        width = 1 / scheduler.schedule.density(log_snr)
    elif hasattr(scheduler, "alphas_cumprod") or "shift" in scheduler.config:
        count = scheduler.config["num_train_timesteps"]
        first = int(read_levels(scheduler, timesteps)[1].process == "flow")
        earlier = (timesteps.double() - 1).clamp(first, first + count - 2)
        width = (count - 1) * (read_levels(scheduler, earlier)[0] - read_levels(scheduler, earlier + 1)[0])
    else:
        raise ValueError("This weight needs the training distribution; pass `LogSNRScheduler.from_config(config)`.")
    return width.nan_to_num(nan=1.0, posinf=1.0)


@dataclass(frozen=True)
class MinSNRCallback(LossCallback):
    """min(SNR, γ) (Hang 2023): caps the low-noise steps, which dominate the plain epsilon loss."""

    gamma: float = 5.0

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma, above=0)

    def x0_weight(self, snr: Tensor) -> Tensor:
        return snr.clamp(max=self.gamma)


@dataclass(frozen=True)
class SigmoidCallback(LossCallback):
    """SNR/(1 + SNR/γ) over evenly spread log-SNR (Hoogeboom 2024, whose bias b is ln γ)."""

    gamma: float = 5.0

    uniform_in_log_snr = True

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma, above=0)

    def x0_weight(self, snr: Tensor) -> Tensor:
        return snr / (1 + snr / self.gamma)


@dataclass(frozen=True)
class P2Callback(LossCallback):
    """SNR/(k + SNR)^γ (Choi 2022)."""

    gamma: float = 1.0
    k: float = 1.0

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma, above=0)
        check_number("k", self.k, above=0)

    def x0_weight(self, snr: Tensor) -> Tensor:
        return snr / (self.k + snr) ** self.gamma


@dataclass(frozen=True)
class DebiasedCallback(LossCallback):
    """√SNR (Yu 2023)."""

    def x0_weight(self, snr: Tensor) -> Tensor:
        return snr.sqrt()


@dataclass(frozen=True)
class EDMCallback(LossCallback):
    """SNR + 1/σ_data² (Karras 2022)."""

    sigma_data: float = 0.5

    def __post_init__(self) -> None:
        check_number("sigma_data", self.sigma_data, above=0)

    def x0_weight(self, snr: Tensor) -> Tensor:
        return snr + self.sigma_data**-2


@dataclass(frozen=True)
class VariationalBoundCallback(LossCallback):
    """SNR/2 over all log-SNR (Kingma 2021). `DiffusionLoss` adds the end terms, giving nats per dimension."""

    uniform_in_log_snr = True

    def x0_weight(self, snr: Tensor) -> Tensor:
        return snr / 2

    def factor(self, log_snr: Tensor, prediction: Prediction) -> Tensor:
        return super().factor(log_snr.clamp(min=-LOG_SNR_LIMIT), prediction)
