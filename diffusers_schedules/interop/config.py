"""The stored form of a scheduler: its keys, their defaults, and what carries over from another class's config."""

import json
from collections.abc import Mapping
from typing import Any

from diffusers_schedules.checks import check_count, check_keywords
from diffusers_schedules.interop import stock
from diffusers_schedules.schedules.base import Schedule
from diffusers_schedules.schedules.specs import spec_of

FORMAT_VERSION = 2
# Every β-based stock class raises on this value, where it would otherwise fall back to linear betas.
NOT_BETAS = "use scheduler.to_diffusers()"

# What a trained network depends on, or what was chosen for its data. These survive a change of class.
CHECKPOINT_DEFAULTS: dict[str, Any] = {
    "num_train_timesteps": 1000,
    "prediction_type": None,
    "process": None,
    "sigma_data": 0.5,
    "clock": None,
    "source": None,
    "log_snr_range": None,
    "rescale_betas_zero_snr": False,
    "variance_type": "fixed_small",
    "clip_sample": False,
    "clip_sample_range": 1.0,
    "clip_all_solvers": True,
    "thresholding": False,
    "dynamic_thresholding_ratio": 0.995,
    "sample_max_value": 1.0,
}
# What each class supplies for itself.
CLASS_DEFAULTS: dict[str, Any] = {
    "schedule": None,
    "resolution": None,
    "base_resolution": 64,
    "discrete_time": False,
    "solver": "adams",
    "grid": "auto",
}
DEFAULTS = CHECKPOINT_DEFAULTS | CLASS_DEFAULTS
SUBCLASS_KEYS = ("learned", "tuned")
OWN_KEYS = (*CLASS_DEFAULTS, *SUBCLASS_KEYS, "process", "clock", "source", "log_snr_range", "clip_all_solvers")
# Stock keywords that still mean something here. The others, such as `use_karras_sigmas`, would silently do nothing.
HONOURED_STOCK_KEYS = (
    *stock.BETA_KEYS,
    *("shift", "flow_shift", "use_dynamic_shifting", "time_shift_type", "shift_terminal"),
    *("base_shift", "max_shift", "base_image_seq_len", "max_image_seq_len", "sigma_min", "sigma_max"),
)


def _to_plain(value: Any) -> Any:
    if isinstance(value, Schedule):
        return spec_of(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A config cannot store {value!r}; pass a plugin's name, or a dict of its name and arguments.")


def plain(value: Any) -> Any:
    """A copy made of JSON types alone, so that a scheduler in memory equals the one that is loaded back."""
    return json.loads(json.dumps(value, default=_to_plain))


def is_ours(config: Mapping[str, Any]) -> bool:
    """A stock class that was given our config keeps our keys, but puts its own name on it."""
    return "format_version" in config and config.get("_class_name") not in stock.IMPORTABLE


def check_version(config: Mapping[str, Any]) -> None:
    version = config.get("format_version", FORMAT_VERSION)
    check_count("format_version", version)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This config has `format_version` {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade diffusers-schedules."
        )


def check_options(owner: str, options: Mapping[str, Any], extra: tuple[str, ...], source: str | None) -> None:
    honoured = [key for key in HONOURED_STOCK_KEYS if source and key in stock.defaults_of(source)]
    for key in options:
        if source and key in stock.defaults_of(source) and key not in (*DEFAULTS, *extra, *honoured):
            raise ValueError(f"`{key}` has no effect on {owner}; choose with `solver=` and `grid=` instead.")
    check_keywords(owner, options, (*DEFAULTS, *extra, *honoured))


def carried_over(config: Mapping[str, Any], class_name: str) -> dict[str, Any]:
    """The part of a config that a scheduler of class `class_name` takes."""
    check_version(config)
    if not is_ours(config):
        foreign = {key: value for key, value in config.items() if key not in (*OWN_KEYS, "format_version")}
        if config.get("clock"):
            raise ValueError(f"This config lost its noise schedule in {config['_class_name']}; {NOT_BETAS}.")
        imported = stock.import_config(foreign)
        return imported | {"clip_all_solvers": False}
    kept = {key: value for key, value in config.items() if key[0] != "_" and value != NOT_BETAS}
    if config.get("_class_name", class_name) == class_name:
        return kept
    return {key: value for key, value in kept.items() if key not in (*CLASS_DEFAULTS, *SUBCLASS_KEYS)}
