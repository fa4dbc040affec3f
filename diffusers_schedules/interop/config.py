"""The stored form of a spec: format versions, and what carries over from another class's config."""

import json
from collections import OrderedDict
from dataclasses import asdict

from diffusers.configuration_utils import FrozenDict

from diffusers_schedules.checks import check_count
from diffusers_schedules.interop import stock
from diffusers_schedules.interop.spec import SchedulerSpec
from diffusers_schedules.interop.stock import Config
from diffusers_schedules.schedules.base import Schedule
from diffusers_schedules.schedules.baseline import Baseline
from diffusers_schedules.schedules.specs import spec_of
from diffusers_schedules.tuning import migration

FORMAT_VERSION = 3
# Every β-based stock class raises on this value, where it would otherwise fall back to linear betas.
NOT_BETAS = "use scheduler.to_diffusers()"
CLASS_KEYS = (
    *("schedule", "resolution", "base_resolution", "log_snr_shift", "discrete_time"),
    *("solver", "grid", "learned", "tuned"),
)
OWN_KEYS = (*CLASS_KEYS, "process", "clock", "source", "log_snr_range", "clip_all_solvers", "format_version")


class LiveConfig(FrozenDict):
    """diffusers' configs are not really frozen, and people edit them. This one notes what was edited."""

    def __init__(self, config: Config) -> None:
        OrderedDict.__init__(self)
        for key, value in config.items():
            OrderedDict.__setitem__(self, key, value)
        self.__dict__.update(config, _edits={})

    def __setitem__(self, key: str, value: object) -> None:
        OrderedDict.__setitem__(self, key, value)
        self.__dict__[key] = value
        if key[0] != "_":
            self._edits[key] = value

    __setattr__ = __setitem__

    def __reduce__(self) -> tuple[type, tuple[Config], Config]:
        return LiveConfig, (dict(self),), {"_edits": dict(self._edits)}


def _to_plain(value: object) -> object:
    if isinstance(value, Schedule):
        return spec_of(value)
    if isinstance(value, Baseline):
        return asdict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A config cannot store {value!r}; pass a plugin's name, or a dict of its name and arguments.")


def plain(config: Config) -> Config:
    """A copy made of JSON types alone, so that a scheduler in memory equals the one that is loaded back."""
    return json.loads(json.dumps(config, default=_to_plain))


def written(spec: SchedulerSpec, class_name: str) -> LiveConfig:
    marks = {"format_version": FORMAT_VERSION, "_class_name": class_name}
    return LiveConfig(plain({"beta_schedule": NOT_BETAS, **spec.as_config(), **marks}))


def is_ours(config: Config) -> bool:
    """A stock class that was given our config keeps our keys, but puts its own name on it."""
    return "format_version" in config and config.get("_class_name") not in stock.IMPORTABLE


def _migrated(config: Config) -> Config:
    if config["format_version"] < 3:
        # These formats wrote the default solver and grid out, as if the user had chosen them.
        config = {**config, **{k: None for k, v in (("solver", "adams"), ("grid", "auto")) if config.get(k) == v}}
        if config.get("tuned") is not None:
            config = {**config, "tuned": migration.migrated(config["tuned"])}
    return config


def carried_over(config: Config, class_name: str) -> Config:
    """The part of a config that a scheduler of class `class_name` takes."""
    check_count("format_version", version := config.get("format_version", FORMAT_VERSION))
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This config has `format_version` {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade diffusers-schedules."
        )
    if not is_ours(config):
        if config.get("clock"):
            raise ValueError(f"This config lost its noise schedule in {config['_class_name']}; {NOT_BETAS}.")
        foreign = {key: value for key, value in config.items() if key not in OWN_KEYS}
        return {**stock.import_config(foreign, stock.source_name(config)), "clip_all_solvers": False}
    dropped = ("format_version", *(() if config.get("_class_name", class_name) == class_name else CLASS_KEYS))
    return {k: v for k, v in _migrated(config).items() if k[0] != "_" and k not in dropped and v != NOT_BETAS}
