"""The noise level and prediction type behind a scheduler's timesteps, for ours and for diffusers' own."""

import math
from typing import Any

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import as_float64
from diffusers_schedules.schedules.clock import Clock
from diffusers_schedules.schedules.predictions import Prediction

# What diffusers' σ-based classes store in place of a zero terminal ᾱ.
STOCK_ZERO = 2.0**-24


def stock_prediction(config: Any) -> Prediction:
    """The process and prediction type that a diffusers config implies."""
    kind = config.get("prediction_type") or "epsilon"
    if config.get("use_flow_sigmas") or ("shift" in config and "beta_schedule" not in config):
        return Prediction(config.get("prediction_type") or "flow_prediction", "flow")
    if "sigma_schedule" in config and "beta_schedule" not in config:
        # diffusers' EDM classes use these two names for EDM's output and its negative.
        kind = {"epsilon": "edm", "v_prediction": "negated_edm"}.get(kind, kind)
        return Prediction(kind, "ve", config["sigma_data"])
    if "sampling_eps" in config:
        return Prediction("score", "ve")
    return Prediction(kind)


def formula_clock(config: Any, prediction: Prediction) -> Clock | None:
    """The clock of a diffusers config whose timesteps are not the steps of a table of betas."""
    if prediction.process == "flow":
        return Clock.flow(config["num_train_timesteps"])
    if prediction.prediction_type == "score":
        return Clock.log_sigma(config["sigma_min"], config["sigma_max"], factor=1, exponential=True)
    continuous = config.get("timestep_type") == "continuous" and prediction.prediction_type == "v_prediction"
    if prediction.process == "ve" or continuous:
        return Clock.log_sigma(config.get("sigma_min") or 0.002, config.get("sigma_max") or 700.0)
    return None


def fixed_chain(scheduler: Any) -> tuple[Any, ...] | None:
    """If timesteps index a fixed chain: its length, then the objects that are replaced whenever it changes."""
    held = vars(scheduler)
    if "clock" in held:
        usable = scheduler.clock.counts_from_zero and "learned_curve" not in held
        return (scheduler.clock.last + 1, scheduler.clock) if usable else None
    table, config = held.get("alphas_cumprod"), scheduler.config
    # A table that was ever edited in place may be edited again.
    if table is None or table.is_inference() or table._version or config.get("use_flow_sigmas"):
        return None
    return len(table), table, config


def read_levels(scheduler: Any, timesteps: Tensor) -> tuple[Tensor, Prediction]:
    """log-SNR at `timesteps`, and what the network predicts."""
    if isinstance(prediction := vars(scheduler).get("prediction"), Prediction):
        return scheduler.log_snr(timesteps), prediction
    prediction = stock_prediction(scheduler.config)
    if clock := formula_clock(scheduler.config, prediction):
        return clock.log_snr(timesteps), prediction
    if not hasattr(scheduler, "alphas_cumprod"):
        raise ValueError(f"{type(scheduler).__name__} has no noise levels to weight; pass the training scheduler.")
    # Use the table rather than the config: training scripts overwrite it.
    position = as_float64(timesteps)
    table = scheduler.alphas_cumprod.to(position.device, non_blocking=True)
    below, above = (torch.logit(table.take(index.long()).double()) for index in (position.floor(), position.ceil()))
    log_snr = torch.where(below == above, below, torch.lerp(below, above.clamp(min=-60), position.frac()))
    if scheduler.config.get("rescale_betas_zero_snr"):
        log_snr = log_snr.masked_fill(table.take(position.floor().long()) <= STOCK_ZERO, -math.inf)
    return log_snr, prediction
