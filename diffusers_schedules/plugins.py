"""Entry-point look-up. Built-in pieces are found here exactly as a third party's are."""

import difflib
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from inspect import signature
from typing import Any

GROUPS = {
    "scheduler": "diffusers.schedulers",
    "callback": "diffusers.training_callbacks",
    "schedule": "diffusers_schedules.schedules",
    "solver": "diffusers_schedules.solvers",
    "grid": "diffusers_schedules.grids",
    "noise sampler": "diffusers_schedules.noise_samplers",
}

# A plugin's name, or {"name": ..., **constructor arguments}.
Spec = str | Mapping[str, Any]


class PluginError(ValueError):
    """A plugin is unknown, claimed twice, fails to import, or was given arguments that it does not take."""


@cache
def _installed() -> metadata.EntryPoints:
    everything = metadata.entry_points()
    return metadata.EntryPoints(entry for group in GROUPS.values() for entry in everything.select(group=group))


def entries(kind: str) -> list[metadata.EntryPoint]:
    """Every installed plugin of one kind, not yet imported."""
    return sorted(_installed().select(group=GROUPS[kind]), key=lambda entry: entry.name)


def origin(entry: metadata.EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module


def _nearest(name: str, known: list[str]) -> str:
    return f"Did you mean {difflib.get_close_matches(name, known, n=1, cutoff=0)[0]!r}? " if known else ""


@cache
def load(kind: str, name: str) -> Any:
    """Import one plugin, and no other."""
    matches = [entry for entry in entries(kind) if entry.name == name]
    if not matches:
        known = [entry.name for entry in entries(kind)]
        raise PluginError(
            f"Unknown {kind} {name!r}. {_nearest(str(name), known)}Installed: {', '.join(known)}. "
            "If it comes from a plugin, install that package."
        )
    if len(matches) > 1:
        raise PluginError(f"The {kind} {name!r} is claimed by {' and '.join(map(origin, matches))}; uninstall one.")
    try:
        return matches[0].load()
    except Exception as error:
        raise PluginError(f"The {kind} {name!r} from {origin(matches[0])} failed to load: {error!r}") from error


def build(kind: str, spec: Spec) -> Any:
    """Construct the plugin that `spec` describes."""
    if not isinstance(spec, str) and not (isinstance(spec, Mapping) and isinstance(spec.get("name"), str)):
        raise PluginError(f"`{kind}` is {spec!r}; pass a name, or a dict with a 'name' and its arguments.")
    arguments = {"name": spec} if isinstance(spec, str) else dict(spec)
    name = arguments.pop("name")
    factory = load(kind, name)
    try:
        signature(factory).bind(**arguments)
    except TypeError as error:
        takes = ", ".join(signature(factory).parameters) or "no arguments"
        raise PluginError(f"The {kind} {name!r}: {error}. It takes {takes}.") from None
    return factory(**arguments)


def name_of(kind: str, cls: type) -> str:
    """The name under which a class is registered, which is how a config refers to it."""
    for entry in entries(kind):
        if entry.attr == cls.__name__ and load(kind, entry.name) is cls:
            return entry.name
    raise PluginError(f"{cls.__name__} cannot be saved in a config; add it to the entry points `{GROUPS[kind]}`.")


def scheduler_class(name: str) -> Any:
    """The scheduler class registered as `name`, such as "ve-geometric"."""
    return load("scheduler", name)


def callback_class(name: str) -> Any:
    """The loss callback class registered as `name`, such as "min-snr"."""
    return load("callback", name)
