"""Schedules to and from the JSON that a config stores."""

import dataclasses
from collections.abc import Mapping

from diffusers_schedules import plugins
from diffusers_schedules.schedules.base import Schedule


def build_schedule(spec: plugins.Spec) -> Schedule:
    if isinstance(spec, Mapping) and "base" in spec:
        spec = {**spec, "base": build_schedule(spec["base"])}
    schedule = plugins.build("schedule", spec)
    schedule.check_monotone()
    return schedule


def spec_of(schedule: Schedule) -> dict[str, object]:
    """Every field is written out, so a stored curve does not move when a default does."""
    spec: dict[str, object] = {"name": plugins.name_of("schedule", type(schedule))}
    names: list[str] = [f.name for f in dataclasses.fields(schedule)] if dataclasses.is_dataclass(schedule) else []
    for name in names:
        value = getattr(schedule, name)
        spec[name] = spec_of(value) if isinstance(value, Schedule) else value
    return spec
