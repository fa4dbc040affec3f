"""Config files, and the line between what the user gave and what was derived from it.

A run's `training_config.json` holds every setting as it was used. "derived" repeats the values that the user did not
choose, and "partition" says how the data was divided.
"""

import json
import re
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, get_args

import yaml

from diffusers_schedules.checks import check_keywords
from diffusers_schedules.interop.stock import Config
from diffusers_schedules.training import format_1
from diffusers_schedules.training.settings import TrainingSettings

CONFIG_FILE = "training_config.json"
MAX_BYTES = 2**20
NULLS = ("", "~", "null", "Null", "NULL")
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
FINE_TUNING = ("pretrained_model_name_or_path", "rank", "lora_layers")
# A flag also displaces those settings of a file that would override it, or that belong to what it replaces.
DISPLACES = {
    "num_epochs": ("max_train_steps",),
    "train_data_dir": ("dataset_name", "dataset_config_name", "streaming"),
    "dataset_name": ("train_data_dir",),
    "model_size": ("model_config_name_or_path", *FINE_TUNING),
    "model_config_name_or_path": ("model_size", *FINE_TUNING),
    "pretrained_model_name_or_path": ("model_size", "model_config_name_or_path"),
}


def type_of(setting: Field) -> type:
    return (get_args(setting.type) or (setting.type,))[0]


def write_config(folder: Path, config: Config) -> None:
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")


def _is_format_1(config: Config) -> bool:
    """It was written with every setting of its time, which no person's file has."""
    return "bit_depth" not in config and len(config) >= 66 and bool(config.get("max_train_steps"))


def run_config(folder: Path) -> dict[str, Any] | None:
    """The config that a run wrote into `folder`, in today's format; None if no run did."""
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(config, dict):
        return None
    return config if "partition" in config else format_1.migrate_config(config) if _is_format_1(config) else None


def is_run(folder: Path) -> bool:
    return run_config(folder) is not None


def _document(path: Path) -> yaml.Node | None:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} has over {MAX_BYTES:,} bytes, which is too many for a file of settings.")
    try:
        # JSON may be indented with tabs, which YAML forbids.
        text, depth = path.read_text(encoding="utf-8-sig").expandtabs(2), 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > 2:
                raise ValueError(f"{path} has nested values; give each setting one plain value.")
        return yaml.compose(text, yaml.BaseLoader)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save it as UTF-8.") from None
    except yaml.YAMLError as error:
        # YAML's own message quotes the text, which may hold a token.
        marks = [getattr(error, name, None) for name in ("context_mark", "problem_mark")]
        places = dict.fromkeys(f"line {mark.line + 1}, column {mark.column + 1}" for mark in marks if mark)
        raise ValueError(
            f"{path} is not valid JSON or YAML at {' to '.join(places) or 'a control character'}; "
            "check the quotes, colons, backslashes and indentation there."
        ) from None


def _typed(path: Path, pairs: list[tuple[yaml.Node, yaml.Node]]) -> dict[str, Any]:
    """Values are read as text and typed by their setting, because YAML takes 1e-4 for text and `no` for false."""
    types = {setting.name: type_of(setting) for setting in fields(TrainingSettings)}
    settings: dict[str, Any] = {}
    for key, node in pairs:
        name, place = key.value, f"{path}, line {key.start_mark.line + 1}"
        # Anything else may be a token that has slipped to the left of a colon.
        if not isinstance(name, str) or not re.fullmatch(r"(?!.*hf_)[\w-]{1,60}", name):
            raise ValueError(f"{place}: write `name: value`, with a space after the colon.")
        check_keywords(str(path), [name], types)
        if name in settings:
            raise ValueError(f"{path} sets `{name}` twice; keep one.")
        try:
            # JSON writes characters beyond 16 bits as two escapes, which YAML leaves apart.
            value, kind = node.value.encode("utf-16", "surrogatepass").decode("utf-16"), types[name]
            settings[name] = None if value in NULLS else TRUTHS[value.lower()] if kind is bool else kind(value)
        except (KeyError, ValueError, AttributeError):
            raise ValueError(f"{place}: `{name}` must be one {types[name].__name__}.") from None
    return settings


def read_config(path: Path) -> dict[str, Any]:
    """The settings that a JSON or YAML file gives. What a run derived is left out, unless it has been edited since."""
    document = _document(path)
    if not isinstance(document, yaml.MappingNode):
        raise ValueError(f"{path} must map setting names to values.")
    sections = {
        key.value: node
        for key, node in document.value
        if key.value in ("derived", "partition") and isinstance(node, yaml.MappingNode)
    }
    settings = _typed(path, [(key, node) for key, node in document.value if node not in sections.values()])
    derived = _typed(path, sections["derived"].value) if "derived" in sections else {}
    if _is_format_1(settings):
        derived = format_1.migrate_config(settings)["derived"]
    return {name: value for name, value in settings.items() if value is not None and value != derived.get(name)}


def overridden(config: Config, flags: Config) -> dict[str, Any]:
    displaced = {name for flag in flags for name in DISPLACES.get(flag, ())}
    return {name: value for name, value in config.items() if name not in displaced} | dict(flags)
