"""Reading the configs of diffusers' own schedulers."""

import inspect
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import diffusers

from diffusers_schedules.losses.levels import formula_clock
from diffusers_schedules.schedules.base import BetaTable, Schedule, as_float64
from diffusers_schedules.schedules.clock import Clock
from diffusers_schedules.schedules.modifiers import ZeroTerminalSNR
from diffusers_schedules.schedules.predictions import Prediction

# The classes whose models are plain denoisers on a curve that their config states in full.
IMPORTABLE = (
    "DDPMScheduler",
    "DDIMScheduler",
    "PNDMScheduler",
    "EulerDiscreteScheduler",
    "DPMSolverMultistepScheduler",
    "UniPCMultistepScheduler",
    "FlowMatchEulerDiscreteScheduler",
    "FlowMatchHeunDiscreteScheduler",
    "EDMEulerScheduler",
    "EDMDPMSolverMultistepScheduler",
    "ScoreSdeVeScheduler",
    "DDPMParallelScheduler",
    "DDIMParallelScheduler",
    "DEISMultistepScheduler",
    "DPMSolverSinglestepScheduler",
    "DPMSolverSDEScheduler",
    "EulerAncestralDiscreteScheduler",
    "HeunDiscreteScheduler",
    "KDPM2DiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler",
    "LMSDiscreteScheduler",
    "SASolverScheduler",
)
BETA_KEYS = ("beta_start", "beta_end", "beta_schedule", "trained_betas")
# These define the model, so they are kept even when the source only had them by default.
MODEL_KEYS = (
    *BETA_KEYS,
    "num_train_timesteps",
    "prediction_type",
    "sigma_min",
    "sigma_max",
    "sigma_data",
    "sigma_schedule",
    "sampling_eps",
    "shift",
    "flow_shift",
)


@cache
def defaults_of(class_name: str) -> dict[str, Any]:
    """A stock class's arguments. One whose optional dependency is missing has none."""
    parameters = inspect.signature(getattr(diffusers, class_name).__init__).parameters
    named = [p for p in parameters.values() if p.name != "self" and p.kind is p.POSITIONAL_OR_KEYWORD]
    return {p.name: None if p.default is p.empty else p.default for p in named}


def source_name(config: Mapping[str, Any]) -> str:
    """The class that wrote a config. One made in memory does not say, and is known by its keys."""
    if name := config.get("_class_name"):
        return str(name)
    keys, defaulted = {key for key in config if key[0] != "_"}, set(config.get("_use_default_values", ()))
    for name in IMPORTABLE:
        if defaults_of(name).keys() == keys:
            return name
    everything = [*IMPORTABLE, *(name for name in dir(diffusers) if name.endswith("Scheduler"))]
    fits = [name for name in everything if defaults_of(name) and defaulted <= defaults_of(name).keys() <= keys]
    best = max(fits, key=lambda name: len(defaults_of(name)), default=None)
    if best and (best in IMPORTABLE or not any(keys <= defaults_of(name).keys() for name in IMPORTABLE)):
        twins = [name for name in fits if defaults_of(name).keys() == defaults_of(best).keys()]
        return best if best in IMPORTABLE else " or ".join(twins)
    # A dict written by hand holds only some keys.
    for name in IMPORTABLE:
        if keys and keys <= defaults_of(name).keys():
            return name
    raise ValueError(f"No diffusers scheduler has the keys {sorted(keys)}; add the config's `_class_name`.")


def import_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The stock keys that the source really set, and those that define its model."""
    source = source_name(config)
    if source not in IMPORTABLE:
        raise ValueError(
            f"Cannot import a config of {source}: its model is not a plain denoiser on a known noise schedule, "
            "and sampling it as one would give wrong images. Keep that scheduler."
        )
    if config.get("invert_sigmas"):
        raise ValueError(f"Cannot import a config of {source} with `invert_sigmas`; keep that scheduler.")
    defaulted = set(config.get("_use_default_values", ())) - set(MODEL_KEYS)
    kept = {key: value for key, value in defaults_of(source).items() if key in MODEL_KEYS}
    kept |= {key: value for key, value in config.items() if key[0] != "_" and key not in defaulted}
    if kept.pop("predict_epsilon", True) is False:
        kept["prediction_type"] = "sample"
    if takes := defaults_of(source):
        # Left over from an earlier swap: the source never read them.
        unread = {*MODEL_KEYS, "rescale_betas_zero_snr", "use_flow_sigmas", "timestep_type"} - takes.keys()
        kept = {key: value for key, value in kept.items() if key not in unread}
    return kept | {"source": source}


def _beta_curve(config: Mapping[str, Any]) -> Schedule:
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
    betas = as_float64(betas)
    if betas.ndim == 1 and len(betas) > 2 and betas[-1] == 1:
        # A table that was rescaled to zero terminal SNR before it was stored.
        return ZeroTerminalSNR(BetaTable([*betas[:-1].tolist(), 1 - 1e-12]))
    return BetaTable(betas)


def stock_clock(config: Mapping[str, Any], prediction: Prediction) -> Clock:
    return formula_clock(config, prediction) or Clock(_beta_curve(config), 0, config["num_train_timesteps"] - 1)


def flow_shift(config: Mapping[str, Any], mu: float | None) -> float:
    """The log-SNR shift that a flow config asks for. A dynamic one is 0 until the pipeline passes `mu`."""
    if not config.get("use_dynamic_shifting"):
        factor = config.get("flow_shift" if config.get("use_flow_sigmas") else "shift", 1.0)
        if not factor > 0:
            raise ValueError(f"`shift` is {factor}; pass a number above 0.")
        return -2 * math.log(factor)
    if mu is None:
        return 0.0
    return -2 * (math.log(mu) if config.get("time_shift_type") == "linear" else mu)
