"""What a checkpoint holds, and which runs may go on from it."""

import re
from collections.abc import Collection
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from diffusers_schedules.training import format_1
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.specs import parse_spec

FORMAT_VERSION = 2
STATE_FILE = "training_state.pt"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.split("-")[1])


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted((path for path in found if (path / STATE_FILE).is_file()), key=step_of)


def save_state(folder: Path, state: dict[str, Any]) -> None:
    torch.save(state | {"format_version": FORMAT_VERSION}, folder / STATE_FILE)


def load_state(checkpoint: Path, mmap: bool = False) -> dict[str, Any]:
    """In today's format. With `mmap`, tensors are read only if they are used."""
    try:
        state = torch.load(checkpoint / STATE_FILE, map_location="cpu", weights_only=True, mmap=mmap)
        version = state["format_version"]
    except Exception as error:
        raise ValueError(f"{checkpoint} is damaged ({type(error).__name__}); resume from an earlier one.") from None
    if version > FORMAT_VERSION:
        raise ValueError(f"{checkpoint} was written by a newer release; upgrade diffusers-schedules.")
    state = format_1.migrate_state(state) if version == 1 else state
    return state | {"settings": _unnamed(state["settings"]) | state["settings"]}


def _unnamed(stored: dict[str, Any]) -> dict[str, Any]:
    """The recipe of a checkpoint that is older than these settings."""
    learned = parse_spec(str(stored["scheduler"]))[0] == "learned"
    switches = [setting.name for setting in fields(TrainingSettings) if setting.default is False]
    off = dict.fromkeys((*switches, "baseline", "shift_weights", "stable_targets"), False)
    return off | {"log_snr_shift": 0.0, "learn_ends": learned or None}


def _recipe_names() -> list[str]:
    return [setting.name for setting in fields(TrainingSettings) if not setting.metadata["free"]]


def inherited(settings: TrainingSettings, given: Collection[str], stored: dict[str, Any]) -> TrainingSettings:
    """What is not given again is as it was, even if the hardware or this package's defaults have changed since."""
    names = [
        *_recipe_names(),
        "train_batch_size",
        "checkpoints_total_limit",
        "validation_data_dir",
        "validation_prompt",
    ]
    if "train_batch_size" not in given:
        names.append("gradient_accumulation_steps")
    if settings.num_epochs in (None, stored["num_epochs"]) and "max_train_steps" not in given:
        names += ["num_epochs", "max_train_steps"]
    return replace(settings, **{name: stored[name] for name in names if name in stored and name not in given})


def check_same_run(state: dict[str, Any], settings: TrainingSettings, identity: dict[str, Any]) -> None:
    before, now = state["settings"] | state["identity"], settings.stored() | identity
    if changed := [name for name in (*_recipe_names(), *identity) if name in before and before[name] != now[name]]:
        details = "; ".join(
            "the model differs" if name == "model" else f"`{name}` was {before[name]!r}, not {now[name]!r}"
            for name in changed
        )
        raise ValueError(f"Cannot resume with other settings: {details}. Restore them, or start a new run.")
    if state["step"] > now["max_train_steps"]:
        raise ValueError(f"The checkpoint is at step {state['step']}; raise `max_train_steps` to at least that.")
