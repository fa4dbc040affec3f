"""The noise that a stock config describes."""

import math
from dataclasses import dataclass, replace

import diffusers
import torch
from torch import Tensor

from diffusers_schedules.checks import check_number
from diffusers_schedules.interop.stock import BETA_KEYS, Config
from diffusers_schedules.schedules.base import BetaTable, Schedule, as_float64
from diffusers_schedules.schedules.clock import Clock
from diffusers_schedules.schedules.modifiers import Shifted, ZeroTerminalSNR
from diffusers_schedules.schedules.predictions import Prediction

MAX_SHIFT = 1e4


def _is_flow(config: Config) -> bool:
    return bool(config.get("use_flow_sigmas")) or ("shift" in config and "beta_schedule" not in config)


def stock_prediction(config: Config) -> Prediction:
    kind = config.get("prediction_type")
    if _is_flow(config):
        if not config.get("use_flow_sigmas") and config.get("use_karras_sigmas") and config.get("sigma_max", 1) > 1:
            # Cosmos Predict2 uses the flow class as Euler's method in σ, and scales for its network by itself.
            return Prediction("epsilon", "ve", unscaled=True)
        return Prediction("negated_flow" if config.get("invert_sigmas") else kind or "flow_prediction", "flow")
    kind = kind or "epsilon"
    if "sigma_schedule" in config and "beta_schedule" not in config:
        # diffusers' EDM classes use these two names for EDM's output and its negative.
        kind = {"epsilon": "edm", "v_prediction": "negated_edm"}.get(kind, kind)
        return Prediction(kind, "ve", config["sigma_data"])
    return Prediction("score", "ve") if "sampling_eps" in config else Prediction(kind)


def formula_clock(config: Config, prediction: Prediction, source: str) -> Clock | None:
    """The clock of a config whose timesteps are not the steps of a table of betas."""
    if prediction.process == "flow":
        return Clock.flow(config["num_train_timesteps"], bool(config.get("invert_sigmas")))
    sigmas = config.get("sigma_min") or 0.002, config.get("sigma_max") or 700.0
    if prediction.unscaled:
        clock, scale = Clock.log_sigma(*sigmas, warp="exp"), math.log(config["num_train_timesteps"])
        return replace(clock, first=clock.first + scale, last=clock.last + scale)
    if prediction.prediction_type == "score":
        return Clock.log_sigma(*sigmas, warp="exp")
    if source == "CosineDPMSolverMultistepScheduler":
        return Clock.log_sigma(*sigmas, warp="atan")
    continuous = config.get("timestep_type") == "continuous" and prediction.prediction_type == "v_prediction"
    return Clock.log_sigma(*sigmas, factor=0.25) if prediction.process == "ve" or continuous else None


def table_clock(betas: Tensor) -> Clock:
    if betas.ndim == 1 and len(betas) > 2 and betas[-1] == 1:
        # A table that was rescaled to zero terminal SNR before it was stored.
        curve: Schedule = ZeroTerminalSNR(BetaTable([*betas[:-1].tolist(), 1 - 1e-12]))
    else:
        curve = BetaTable(betas)
    return Clock(curve, 0, len(betas) - 1)


def stock_betas(config: Config) -> Tensor:
    betas = config.get("trained_betas")
    if betas is None:
        # Ask diffusers, so that its tables are imported as they are, quirks included.
        maker = diffusers.HeunDiscreteScheduler if config["beta_schedule"] in ("cosine", "exp") else None
        keys = {key: config[key] for key in (*BETA_KEYS, "num_train_timesteps") if key in config}
        try:
            betas = (maker or diffusers.DDPMScheduler)(**keys).betas
        except NotImplementedError:
            raise ValueError(
                f"Unknown `beta_schedule` {config['beta_schedule']!r}; pass one that DDPMScheduler takes."
            ) from None
    if (scale := config.get("snr_shift_scale", 1)) == 1:
        return as_float64(betas)
    check_number("snr_shift_scale", scale, 1 / MAX_SHIFT, MAX_SHIFT)
    return Shifted(BetaTable(betas), -math.log(scale)).betas(len(betas))


@dataclass(frozen=True)
class FlowShift:
    """How a flow config moves its sampling levels: by `factor`, or if `dynamic` by the `mu` of each call.

    `key` is where the config keeps the factor. `terminal` is the σ of the last call.
    """

    key: str = "shift"
    factor: float = 1.0
    dynamic: bool = False
    linear: bool = False
    terminal: float | None = None

    @classmethod
    def of(cls, config: Config) -> "FlowShift":
        key = "flow_shift" if config.get("use_flow_sigmas") else "shift"
        check_number(key, factor := config.get(key, 1.0), 1 / MAX_SHIFT, MAX_SHIFT)
        check_number("shift_terminal", (terminal := config.get("shift_terminal")) or 0.5, 0, 1)
        return cls(
            key, factor, bool(config.get("use_dynamic_shifting")), config.get("time_shift_type") == "linear", terminal
        )

    def log_snr(self, mu: float | None = None) -> float:
        """The shift in log-SNR. A dynamic one is 0 until the pipeline passes `mu`."""
        if not self.dynamic:
            return -2 * math.log(self.factor)
        return 0.0 if mu is None else -2 * (math.log(mu) if self.linear else mu)

    def levels(self, sigmas: Tensor, mu: float | None = None) -> Tensor:
        """The levels of a pipeline's unshifted `sigmas`."""
        levels = self.log_snr(mu) - 2 * torch.logit(sigmas)
        if not self.terminal or len(levels) < 2:
            return levels
        alpha = torch.sigmoid(levels / 2)
        return 2 * torch.logit(alpha * (1 - self.terminal) / alpha[-1])
