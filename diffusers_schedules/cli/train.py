"""`diffusers-schedules train`."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from diffusers_schedules.checks import check_keywords
from diffusers_schedules.cli.arguments import add_settings, type_of
from diffusers_schedules.training.settings import TrainingSettings

NULLS = ("", "~", "null", "Null", "NULL")
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, help="A JSON or YAML file of these settings; flags override it.")
    add_settings(parser)


def read_config(path: Path) -> dict[str, Any]:
    """Values are read as text and typed by their setting, because YAML takes 1e-4 for text and `no` for false."""
    try:
        # JSON may be indented with tabs, which YAML forbids.
        text = path.read_text(encoding="utf-8-sig").expandtabs(2)
        document = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not UTF-8 JSON or YAML: {error}") from None
    if not isinstance(document, yaml.MappingNode):
        raise ValueError(f"{path} must map setting names to values.")
    types = {setting.name: type_of(setting) for setting in fields(TrainingSettings)}
    check_keywords(str(path), (str(key.value) for key, _ in document.value), types)
    settings: dict[str, Any] = {}
    for key, node in document.value:
        name, kind = key.value, types[key.value]
        if name in settings:
            raise ValueError(f"{path} sets `{name}` twice; keep one.")
        if node.value in NULLS:
            continue
        try:
            # JSON writes characters beyond 16 bits as two escapes, which YAML leaves apart.
            value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            settings[name] = TRUTHS[value.lower()] if kind is bool else kind(value)
        except (KeyError, ValueError, AttributeError):
            raise ValueError(f"{path}, line {key.start_mark.line + 1}: `{name}` must be one {kind.__name__}.") from None
    return settings


def run(args: argparse.Namespace) -> None:
    from diffusers_schedules.training.trainer import train

    config = vars(args).pop("config")
    train(TrainingSettings(**(read_config(config) if config else {}) | vars(args)))
