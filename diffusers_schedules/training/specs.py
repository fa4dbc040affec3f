"""Plugins with arguments, as a command line spells them."""

import json
import re
from typing import Any

from diffusers_schedules.plugins import Spec

CONSTANTS = {"true": True, "false": False, "none": None}


def parse_spec(text: str) -> tuple[str, dict[str, Any]]:
    """Split "ddim:eta=1" into a name and its arguments."""
    name, _, arguments = text.partition(":")
    options = {}
    for argument in filter(None, arguments.split(",")):
        key, equals, value = argument.partition("=")
        if not equals:
            raise ValueError(f"Cannot read {text!r}; write name:key=value,key=value.")
        try:
            options[key.strip()] = json.loads(value)
        except ValueError:
            options[key.strip()] = CONSTANTS.get(value.strip().lower(), value.strip())
    return name.strip(), options


def parse_specs(text: str) -> list[tuple[str, dict[str, Any]]]:
    """Several, as in "p2:gamma=1,k=2,min-snr": a comma starts the next one unless an argument follows it."""
    return [parse_spec(part) for part in re.split(r",(?!\s*\w+\s*=)", text)]


def plugin_spec(given: Spec) -> Spec:
    if not isinstance(given, str):
        return given
    name, options = parse_spec(given)
    return {"name": name, **options} if options else name
