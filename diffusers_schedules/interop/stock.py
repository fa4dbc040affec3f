"""Which of diffusers' scheduler classes wrote a config, and which of its keys carry over."""

import gc
import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

import diffusers
from diffusers.configuration_utils import FrozenDict

# As diffusers stores it: JSON values under any names.
Config = Mapping[str, Any]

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
    "CosineDPMSolverMultistepScheduler",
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
    "CogVideoXDDIMScheduler",
    "CogVideoXDPMScheduler",
    "LCMScheduler",
    "TCDScheduler",
    "UnCLIPScheduler",
)
CONSISTENCY = ("LCMScheduler", "TCDScheduler")
BETA_KEYS = ("beta_start", "beta_end", "beta_schedule", "trained_betas")
# These define the model, so they are kept even when the source only had them by default.
MODEL_KEYS = (*BETA_KEYS, "num_train_timesteps", "prediction_type", "flow_shift", "snr_shift_scale")
# These would change the model too, and may be left over from an earlier swap in a class that never read them.
LEFT_OVER = (
    *MODEL_KEYS,
    *("sigma_min", "sigma_max", "sigma_data", "sigma_schedule", "sampling_eps", "shift", "use_flow_sigmas"),
    *("timestep_type", "invert_sigmas", "stochastic_sampling", "use_dynamic_shifting"),
)
# Stable Audio's class shows its arguments only if torchsde is installed.
COSINE_DEFAULTS = {
    **{"sigma_min": 0.3, "sigma_max": 500, "sigma_data": 1.0, "sigma_schedule": "exponential", "rho": 7.0},
    **{"num_train_timesteps": 1000, "prediction_type": "v_prediction", "solver_order": 2, "solver_type": "midpoint"},
    **{"lower_order_final": True, "euler_at_final": False, "final_sigmas_type": "zero"},
}


@cache
def arguments_of(class_name: str) -> Config:
    """A stock class's arguments and their defaults. One whose optional dependency is missing has none."""
    parameters = inspect.signature(getattr(diffusers, class_name).__init__).parameters
    named = [p for p in parameters.values() if p.name != "self" and p.kind is p.POSITIONAL_OR_KEYWORD]
    return {p.name: None if p.default is p.empty else p.default for p in named}


def defaults_of(class_name: str) -> Config:
    return COSINE_DEFAULTS if class_name == "CosineDPMSolverMultistepScheduler" else arguments_of(class_name)


def _name_by_keys(config: Config) -> str:
    keys, defaulted = {key for key in config if key[0] != "_"}, set(config.get("_use_default_values", ()))
    for name in IMPORTABLE:
        if defaults_of(name).keys() == keys:
            return name
    everything = [*IMPORTABLE, *(name for name in dir(diffusers) if name.endswith("Scheduler"))]
    fits = [name for name in everything if defaults_of(name) and defaulted <= defaults_of(name).keys() <= keys]
    best = max(fits, key=lambda name: len(defaults_of(name)), default=None)
    by_hand = not (defaulted or isinstance(config, FrozenDict))
    if best and (best in IMPORTABLE or not (by_hand and any(keys <= defaults_of(name).keys() for name in IMPORTABLE))):
        twins = [name for name in fits if defaults_of(name).keys() == defaults_of(best).keys()]
        return best if best in IMPORTABLE else " or ".join(twins)
    # A dict written by hand holds only some keys.
    for name in IMPORTABLE:
        if keys and keys <= defaults_of(name).keys():
            return name
    raise ValueError(f"No diffusers scheduler has the keys {sorted(keys)}; add the config's `_class_name`.")


def source_name(config: Config) -> str:
    """The class that wrote a config. One made in memory does not say, and is known by its keys."""
    if name := config.get("_class_name"):
        return str(name).removeprefix("Flax")
    if (name := _name_by_keys(config)) not in CONSISTENCY:
        return name
    # These two have the same keys and different steps, so only the object that holds the config can tell.
    classes = tuple(getattr(diffusers, name) for name in CONSISTENCY)
    for holder in gc.get_objects():
        if type(holder) in classes and holder.config is config:
            return type(holder).__name__
    raise ValueError(f"This config may be of {' or '.join(CONSISTENCY)}; say which in its `_class_name`.")


def import_config(config: Config, source: str) -> Config:
    """The stock keys that the source really reads, and its name."""
    if source not in IMPORTABLE:
        raise ValueError(
            f"Cannot import a config of {source}: its model is not a plain denoiser on a known noise schedule, "
            "and sampling it as one would give wrong images."
        )
    takes = defaults_of(source)
    kept = {**takes, **{key: value for key, value in config.items() if key[0] != "_"}}
    if "beta_schedule" in takes:
        # The β-based classes swap configs, and each has its own defaults for the rest.
        stated = config.keys() - set(config.get("_use_default_values", ()))
        # That list misses positional arguments and later edits.
        stated |= {key for key in takes.keys() - set(MODEL_KEYS) if kept[key] != takes[key]}
        # `clip_sample` is on by default, and so says little, except on the curve of pixel and action models.
        stated |= {"clip_sample"} if kept["beta_schedule"] == "squaredcos_cap_v2" else set()
        kept = {key: value for key, value in kept.items() if key in (*stated, *MODEL_KEYS, "original_inference_steps")}
    if kept.pop("predict_epsilon", True) is False or kept.get("prediction_type") == "original_sample":
        kept["prediction_type"] = "sample"
    unread = set(LEFT_OVER) - takes.keys() if takes else set()
    if kept.get("use_karras_sigmas") and source == "FlowMatchEulerDiscreteScheduler":
        unread -= {"sigma_min", "sigma_max", "sigma_data"}
    # Even a class that ignores this key was handed it for a reason, unless the model cannot work with it.
    if "rescale_betas_zero_snr" not in takes and kept.get("prediction_type") not in ("v_prediction", "sample"):
        unread.add("rescale_betas_zero_snr")
    if source.startswith("CogVideoX"):
        unread.add("clip_sample")
    return {key: value for key, value in kept.items() if key not in unread} | {"source": source}
