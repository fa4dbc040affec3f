"""Loss weights. Each is stated once, on the error in x₀, and converted to any prediction type by one rule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diffusers_schedules.checks import check_number
from diffusers_schedules.losses.errors import Reduction, mean_squared_errors, output_errors, reduced
from diffusers_schedules.losses.training_noise import Scheduler, TrainingNoise, training_noise
from diffusers_schedules.schedules.base import Schedule
from diffusers_schedules.schedules.modifiers import Reweighted
from diffusers_schedules.schedules.noise_model import check_one_each
from diffusers_schedules.schedules.predictions import Prediction

# Far enough out to give every weight's limit, near enough for float64.
LOG_SNR_LIMIT = 80.0
# Beyond these a weight underflows or overflows in training.
SNR_BOUNDS = (1e-6, 1e9)


class LossCallback(ABC):
    """A loss weight. A subclass defines `x0_weight`, and works with every scheduler and prediction type.

    With one of our schedulers whose curve is shifted by s in log-SNR, the weight is that of log-SNR − s.
    """

    # Whether the weight is meant for evenly spread log-SNR, whatever the schedule draws.
    uniform_in_log_snr = False
    # Whether it moves with a shifted schedule. If not, it pulls training back to the levels that the shift left.
    follows_shift = True

    @abstractmethod
    def x0_weight(self, snr: Tensor) -> Tensor:
        """The weight on the squared error in x₀."""

    def factor(self, log_snr: Tensor, prediction: Prediction) -> Tensor:
        """The weight on the squared error in the network's output, before any shift."""
        finite = log_snr.clamp(-LOG_SNR_LIMIT, LOG_SNR_LIMIT)
        factor = self.x0_weight(finite.exp()) * prediction.error_ratio(finite)
        # At zero SNR the formulas give 0, and a model would never learn the first step of sampling.
        return factor.masked_fill(log_snr == -math.inf, 1.0)

    def weights(self, scheduler: Scheduler, timesteps: Tensor, *, prediction_type: str | None = None) -> Tensor:
        """The float32 factor on each sample's mean squared error, for timesteps drawn as `scheduler` draws them."""
        training = training_noise(scheduler)
        if training.learned is None and training.model.is_tabulated_at(timesteps) and self._is_constant():
            return training.model.look_up(timesteps, _weights_at, self, training, prediction_type)
        return _weights_at(torch.as_tensor(timesteps), self, training, prediction_type)

    def _is_constant(self) -> bool:
        """Only a frozen callback of plain numbers is sure to give the same weights next time."""
        frozen = getattr(getattr(self, "__dataclass_params__", None), "frozen", False)
        return frozen and all(isinstance(value, int | float) for value in vars(self).values())

    def __call__(
        self,
        scheduler: Scheduler,
        output: Tensor,
        target: Tensor,
        timesteps: Tensor,
        *,
        mask: Tensor | None = None,
        reduction: Reduction = "mean",
        prediction_type: str | None = None,
    ) -> Tensor:
        """The weighted mean squared error of a batch.

        Each sample's error is its mean over what `mask` keeps. `reduction` is "mean", "sum" or "none".
        `prediction_type` says what `output` and `target` are, if a script has converted them: "sample" for x₀.
        """
        weights = self.weights(scheduler, timesteps, prediction_type=prediction_type).flatten()
        check_one_each(weights, len(output) if output.ndim else 1)
        model = training_noise(scheduler).model
        if model.prediction.baseline and prediction_type is None:
            errors = output_errors(model.prediction, output, target, model.log_snr(timesteps).flatten(), mask)
        else:
            errors = mean_squared_errors(output, target, mask)
        return reduced(errors * weights.to(errors.device), reduction)


def _moved(callback: LossCallback, log_snr: Tensor, prediction: Prediction, shift: float) -> Tensor:
    """The callback's weight on x₀ at `log_snr` − `shift`, as a factor on the output's error at `log_snr`."""
    if not (shift and callback.follows_shift):
        return callback.factor(log_snr, prediction)
    finite = log_snr.clamp(-LOG_SNR_LIMIT / 2, LOG_SNR_LIMIT / 2)
    ratio = prediction.error_ratio(finite) / prediction.error_ratio(finite - shift)
    return callback.factor(log_snr - shift, prediction) * ratio


def loss_weights(
    callbacks: Sequence[LossCallback], log_snr: Tensor, prediction: Prediction, drawn: Schedule | None, shift: float
) -> Tensor:
    """The factor on each squared error in the network's output, at levels that came from the distribution `drawn`."""
    factors = [_moved(callback, log_snr, prediction, shift) for callback in callbacks] or [torch.ones_like(log_snr)]
    if isinstance(drawn, Reweighted):
        factors.append(drawn.importance(log_snr).detach())
        drawn = drawn.base
    if any(callback.uniform_in_log_snr for callback in callbacks):
        if drawn is None:
            raise ValueError("This weight needs the training distribution; pass `LogSNRScheduler.from_config(config)`.")
        factors.append(1 / drawn.density(log_snr).nan_to_num(nan=1.0).masked_fill(log_snr.isinf(), 1.0))
    return math.prod(factors[1:], start=factors[0])


@torch.no_grad()
def _weights_at(
    timesteps: Tensor, callback: LossCallback, training: TrainingNoise, prediction_type: str | None
) -> Tensor:
    prediction = training.model.prediction
    if prediction_type:
        prediction = replace(prediction, prediction_type=prediction_type)
    drawn = None if training.fixed is None else training.schedule
    weights = loss_weights([callback], training.model.log_snr(timesteps), prediction, drawn, training.weight_shift)
    return weights.float().to(timesteps.device)


@dataclass(frozen=True)
class MinSNRCallback(LossCallback):
    """min(SNR, γ) (Hang 2023): caps the low-noise steps, which dominate the plain epsilon loss."""

    gamma: float = 5.0

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma, *SNR_BOUNDS)

    def x0_weight(self, snr: Tensor) -> Tensor:
        return snr.clamp(max=self.gamma)


@dataclass(frozen=True)
class SigmoidCallback(LossCallback):
    """SNR/(1 + SNR/γ) over evenly spread log-SNR (Hoogeboom 2024, whose bias b is ln γ).

    Below an SNR of about `knee`, where the layout is settled, it rises to `boost` times that.
    """

    gamma: float = 5.0
    boost: float = 1.0
    knee: float = 0.04

    uniform_in_log_snr = True

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma, *SNR_BOUNDS)
        check_number("boost", self.boost, 0, 1e4)
        check_number("knee", self.knee, *SNR_BOUNDS)

    def x0_weight(self, snr: Tensor) -> Tensor:
        return snr / (1 + snr / self.gamma) * (1 + (self.boost - 1) / (1 + snr / self.knee))


@dataclass(frozen=True)
class P2Callback(LossCallback):
    """SNR/(k + SNR)^γ (Choi 2022)."""

    gamma: float = 1.0
    k: float = 1.0

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma, 0, 8)
        check_number("k", self.k, 1e-4, 1e4)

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
        check_number("sigma_data", self.sigma_data, 1e-9, 1e9)

    def x0_weight(self, snr: Tensor) -> Tensor:
        return snr + self.sigma_data**-2


@dataclass(frozen=True)
class VariationalBoundCallback(LossCallback):
    """SNR/2 over all log-SNR (Kingma 2021). `DiffusionLoss` adds the end terms, giving nats per dimension."""

    uniform_in_log_snr = True
    follows_shift = False

    def x0_weight(self, snr: Tensor) -> Tensor:
        return snr / 2

    def factor(self, log_snr: Tensor, prediction: Prediction) -> Tensor:
        return super().factor(log_snr.clamp(min=-LOG_SNR_LIMIT), prediction)
