"""Which real images a model is measured against."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from diffusers_schedules.training.checkpoints import STATE_FILE, checkpoints_in, load_state
from diffusers_schedules.training.configs import run_config
from diffusers_schedules.training.data import Partition, divide
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.sources import Source
from diffusers_schedules.training.split_names import TEST, TRAIN, VALIDATION, canonical
from diffusers_schedules.training.splits import find_splits
from diffusers_schedules.training.survey import Survey, bit_depth_of, survey

# The settings that decide which records a run read.
READING = (
    *("dataset_config_name", "streaming", "max_train_steps", "image_column", "label_column", "caption_column"),
    *("cache_dir", "bit_depth", "instance_prompt"),
)


@dataclass(frozen=True)
class RealImages:
    """`trained_on` is None if nothing says whether the model has seen them."""

    source: Source
    description: str
    trained_on: bool | None
    bit_depth: int = 16
    verbatim: bool = False


def _config_of(folder: Path | None) -> dict[str, Any] | None:
    config = run_config(folder) if folder else None
    if folder and config and config["partition"]["fingerprint"] is None:
        # Format 1 kept the data's fingerprint in its checkpoints alone.
        holders = [folder] if (folder / STATE_FILE).exists() else checkpoints_in(folder)
        return load_state(holders[-1], mmap=True)["settings"] if holders else config
    return config


def _is_at(settings: TrainingSettings, location: str | None) -> bool:
    named = settings.dataset_name or settings.train_data_dir
    return named == location or bool(named and location and Path(named).resolve() == Path(location).resolve())


def _read_as_trained(settings: TrainingSettings, config: dict[str, Any]) -> TrainingSettings:
    return replace(settings, **{name: getattr(settings, name) or config[name] for name in READING if name in config})


def _fingerprints(settings: TrainingSettings, config: dict[str, Any], split: str, found: Survey) -> Iterator[str]:
    yield found.fingerprint
    if config["partition"].get("captioned"):
        # Caption files are read only when they are needed, and other data need have none.
        with suppress(ValueError):
            source = find_splits(_read_as_trained(settings, config), needs_captions=True).open(split)
            yield survey(source, check_all=False).fingerprint


def _other_data(settings: TrainingSettings, config: dict[str, Any] | None) -> RealImages:
    splits = find_splits(settings)
    name = settings.split or splits.find(TEST) or splits.find(VALIDATION) or TRAIN
    found = survey(source := splits.open(name), check_all=False)
    if config and config["partition"]["fingerprint"] in _fingerprints(settings, config, name, found):
        # The model's own data, moved or copied.
        return _own_data(_read_as_trained(settings, config), config)
    bit_depth = bit_depth_of(found, settings.bit_depth) or 16
    return RealImages(source, f"the {name} split of the given data", None, bit_depth)


def _own_data(settings: TrainingSettings, config: dict[str, Any]) -> RealImages:
    partition, trained = Partition(**config["partition"]), config["split"]
    apart = partition.validation_location
    settings = replace(settings, validation_data_dir=apart if apart and Path(apart).is_dir() else None)
    splits = find_splits(settings, partition.captioned, partition.verbatim)
    images = RealImages([], "", False, settings.bit_depth or 16, partition.verbatim)
    unseen = (name for name in map(splits.find, (TEST, VALIDATION)) if name and name != splits.find(trained))
    name = settings.split or next(unseen, trained)
    if canonical(name) != canonical(trained):
        return replace(images, source=splits.open(name), description=f"the {name} split")
    source = splits.open(trained)
    found = survey(source, check_all=False, verbatim=partition.verbatim)
    if partition.fingerprint not in (None, found.fingerprint):
        if settings.split:
            return replace(images, source=source, description=f"the {name} split, changed since", trained_on=None)
        raise ValueError(
            f"{partition.location} has changed since training, so its held-out images cannot be told. "
            f"Name other data, or pass `--split {trained}`."
        )
    training, held_out = divide(source, found, partition, config["class_conditional"])
    if held_out and not settings.split:
        return replace(images, source=held_out, description="the held-out share of the training data")
    return replace(images, source=training, description="the training images", trained_on=True)


def real_images(settings: TrainingSettings, model_folder: Path | None) -> RealImages:
    """The data and split that `settings` name; by default the model's own data, and held-out images."""
    config = _config_of(model_folder)
    named = settings.dataset_name or settings.train_data_dir
    if not named and (config is None or config["partition"].get("in_memory")):
        raise ValueError(
            "Nothing says what this model was trained on; name the real images with `data`, "
            "`--dataset_name` or `--train_data_dir`."
        )
    if config is None or (named and not _is_at(settings, config["partition"]["location"])):
        return _other_data(settings, config)
    place = {name: config[name] and config["partition"]["location"] for name in ("dataset_name", "train_data_dir")}
    if settings.dataset_config_name not in (None, config["dataset_config_name"]):
        return _other_data(replace(settings, **place), config)
    return _own_data(_read_as_trained(replace(settings, **place), config), config)
