"""The splits of whatever the settings name. Training, validation and `evaluate` all get their images here."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diffusers_schedules.training.folders import ImageFolder, ending_in, files_under, image_suffixes
from diffusers_schedules.training.memory import source_of
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.sources import IndexedTable, Source, Stream, fashion_sample
from diffusers_schedules.training.split_names import TRAIN, VALIDATION, canonical, splits_of


@dataclass(frozen=True)
class Splits:
    """A split is read only when it is opened. `strays` are files that lie beside the splits, and are never used."""

    names: list[str]
    read: Callable[[str], Source]
    strays: list[str] = field(default_factory=list)

    def find(self, wanted: str) -> str | None:
        alike = (name for name in self.names if canonical(name) == canonical(wanted))
        return wanted if wanted in self.names else next(alike, None)

    def open(self, wanted: str) -> Source:
        if (name := self.find(wanted)) is None:
            raise ValueError(f"The data has no split {wanted!r}; its splits are: {', '.join(sorted(self.names))}.")
        return self.read(name)


def _parquet_splits(root: Path, settings: TrainingSettings) -> dict[str, list[str]]:
    """`datasets` runs together the folders whose spelling it does not know, such as Train/ and Test/."""
    files = ending_in(files_under(root, settings), (".parquet",))
    splits: dict[str, list[str]] = {}
    for folder, (split, _) in splits_of(files, settings.split).items():
        if split:
            splits.setdefault(split, []).extend(files[folder])
    return splits


def _load_datasets(settings: TrainingSettings, verbatim: bool) -> dict[str, Any]:
    import datasets

    name, split = str(settings.dataset_name), settings.split or TRAIN
    if Path(name, "state.json").exists() or Path(name, "dataset_dict.json").exists():
        saved = datasets.load_from_disk(name)
        found = saved if isinstance(saved, datasets.DatasetDict) else {split if verbatim else TRAIN: saved}
        return {key: part.to_iterable_dataset() if settings.streaming else part for key, part in found.items()}
    options = {"cache_dir": settings.cache_dir, "streaming": settings.streaming, "token": settings.hub_token}
    where = {"path": name, "name": settings.dataset_config_name}
    if name.lower().endswith(".parquet"):
        where = {"path": "parquet", "data_files": name}
    if re.search(r"[\[+]", split):
        # A slice or a sum, such as train[:10%], may overlap any other split.
        return {split: datasets.load_dataset(**where, split=split, **options)}
    found = datasets.load_dataset(**where, **options)
    lumped = len(found) == 1 and Path(name).is_dir() and not (settings.dataset_config_name or verbatim)
    if lumped and len(files := _parquet_splits(Path(name), settings)) > 1:
        return datasets.load_dataset("parquet", data_files=files, **options)
    return found


def _is_image_folder(path: Path, settings: TrainingSettings, verbatim: bool) -> bool:
    if settings.dataset_config_name or not path.is_dir():
        return False
    files = files_under(path, settings)
    if ending_in(files, (".parquet", ".arrow")):
        return False
    return not ending_in(files, (".tar", ".zip")) or (not verbatim and bool(ending_in(files, image_suffixes())))


def _own_splits(settings: TrainingSettings, needs_captions: bool, verbatim: bool, data: Any) -> Splits:
    if data is not None:
        parts = data if isinstance(data, Mapping) else {TRAIN: data}
        return Splits([str(name) for name in parts], lambda name: source_of(parts[name], settings, needs_captions))
    location = settings.dataset_name or settings.train_data_dir
    if location is None:
        return Splits([settings.split or TRAIN if verbatim else TRAIN], lambda _: fashion_sample())
    if settings.dataset_name is None or _is_image_folder(Path(location), settings, verbatim):
        folder = ImageFolder(Path(location), settings, needs_captions, verbatim)
        return Splits(list(folder.splits), folder.records, folder.strays)
    found, table = _load_datasets(settings, verbatim), Stream if settings.streaming else IndexedTable
    return Splits([str(name) for name in found], lambda name: table(found[name], settings, needs_captions))


def find_splits(
    settings: TrainingSettings, needs_captions: bool = False, verbatim: bool = False, data: Any = None
) -> Splits:
    """`verbatim` reads the data as a format 1 run did. `data` is in memory: one split, or a dict of them."""
    own, apart = _own_splits(settings, needs_captions, verbatim, data), settings.validation_data_dir
    if not apart:
        return own
    trained = settings.dataset_name or settings.train_data_dir
    if trained and Path(trained).resolve() == Path(apart).resolve():
        raise ValueError(f"`validation_data_dir` {apart} is the training data; pass examples that it does not hold.")

    def read(name: str) -> Source:
        if name != VALIDATION:
            return own.read(name)
        folder = ImageFolder(Path(apart), replace(settings, split=VALIDATION), needs_captions, False)
        if len(folder.splits) > 1 and VALIDATION not in folder.splits:
            raise ValueError(f"`validation_data_dir` {apart} holds {' and '.join(folder.splits)}; name one folder.")
        return folder.records(VALIDATION if VALIDATION in folder.splits else next(iter(folder.splits)))

    return Splits([*(name for name in own.names if canonical(name) != VALIDATION), VALIDATION], read, own.strays)
