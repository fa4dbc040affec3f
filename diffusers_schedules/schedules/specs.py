"""Schedules to and from the JSON that a config stores."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from diffusers_schedules import plugins
from diffusers_schedules.schedules.base import Schedule


def build_schedule(spec: plugins.Spec) -> Schedule:
    if isinstance(spec, Mapping) and "base" in spec:
        spec = {**spec, "base": build_schedule(spec["base"])}
    schedule = plugins.build("schedule", spec)
    schedule.check_monotone()
    return schedule


def spec_of(schedule: Any) -> dict[str, Any]:
    """Every field is written out, so a stored curve does not move when a default does."""
    spec: dict[str, Any] = {"name": plugins.name_of("schedule", type(schedule))}
    for field in dataclasses.fields(schedule) if dataclasses.is_dataclass(schedule) else ():
        value = getattr(schedule, field.name)
        spec[field.name] = spec_of(value) if isinstance(value, Schedule) else value
    return spec
