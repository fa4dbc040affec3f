"""Migrations from format 1, whose runs keep their own recipe and their own division of the data."""

from collections.abc import Collection, Mapping
from os.path import basename
from typing import Any

from diffusers_schedules.training.metadata import METADATA_FILES
from diffusers_schedules.training.split_names import TRAIN, Folder

SPLIT_FOLDERS = {"train", "test", "val", "valid", "validation", "dev"}


def splits_of(
    files: Mapping[Folder, list[str]], images: Collection[Folder], wanted: str | None
) -> dict[Folder, tuple[str | None, Folder]]:
    """Subfolders were splits only if nothing else stood beside them; otherwise the run trained on everything."""
    wanted, top = wanted or TRAIN, {folder[0] for folder in files if folder}
    described = any(basename(path) in METADATA_FILES for path in files[()])
    if wanted in top and top <= {wanted, *SPLIT_FOLDERS} and not described and () not in images:
        return {folder: (folder[0], folder[1:]) for folder in images}
    return {folder: (wanted, folder) for folder in images}


def held_out(count: int | None) -> int:
    return 32 if (count or 0) >= 2000 else 0


def _derived(settings: dict[str, Any]) -> dict[str, Any]:
    """Format 1 did not say which values it had chosen, but those that follow its rules can be told."""
    steps = settings["max_train_steps"]
    length = (250 / max(steps, 250)) ** (1 / 3)
    rules = {
        "learning_rate": (6e-3 if settings["optimizer"] == "muon" else 2e-3) * length,
        "lr_warmup_steps": min(500, steps // 20),
        "base_resolution": 32,
        "max_train_steps": settings["num_epochs"] and steps,
    }
    # Nobody types a measurement's 16 digits.
    rules |= {name: settings[name] for name in ("sigma_data", "sigma_max") if len(repr(settings[name])) > 12}
    return {name: value for name, value in rules.items() if value and settings[name] == value}


def migrate_config(settings: dict[str, Any], fingerprint: str | None = None) -> dict[str, Any]:
    partition = {
        "location": settings["dataset_name"] or settings["train_data_dir"],
        "fingerprint": fingerprint,
        "readers": 1,
        "verbatim": True,
    }
    derived = _derived(settings) | {"bit_depth": 16}
    return settings | {"bit_depth": 16, "derived": derived, "partition": partition}


def migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    identity = dict(state["identity"])
    config = migrate_config(state["settings"], identity.pop("data"))
    return state | {"settings": config, "identity": identity, "lr_join": None}
