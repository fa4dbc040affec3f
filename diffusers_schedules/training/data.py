"""A run's data, divided into what it trains on and what it never sees."""

import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffusers_schedules.training import format_1
from diffusers_schedules.training.arrays import Moments, is_array, read_array
from diffusers_schedules.training.batches import HELD_OUT, USER, derived_seed, seeded
from diffusers_schedules.training.columns import BLANKS
from diffusers_schedules.training.images import Record, decode
from diffusers_schedules.training.processes import Team
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.sources import Source, Stream, Subset, pick, spread_sample
from diffusers_schedules.training.split_names import TRAIN, VALIDATION
from diffusers_schedules.training.splits import Splits, find_splits
from diffusers_schedules.training.survey import PEEK, Survey, survey

HOLD_OUT_FROM = 100
HELD_OUT_SHARE, FEWEST_HELD_OUT, MOST_HELD_OUT = 20, 8, 1024
VALIDATION_IMAGES = 32
# Small arrays say little each, so up to this many are taken, as long as they hold no more numbers than this.
VALIDATION_ARRAYS, VALIDATION_NUMBERS = 1024, 2**16


@dataclass(frozen=True)
class Partition:
    """How a run read and divided its data. It is stored, so that resuming and `evaluate` divide it the same way.

    `location` is absolute if it is local, as is `validation_location`. `readers` is the number of processes that read a
    stream, and `verbatim` marks a run that began in format 1. Any other None is yet to be chosen.
    """

    location: str | None = None
    fingerprint: str | None = None
    held_out: int | None = None
    channels: int | None = None
    readers: int | None = None
    verbatim: bool = False
    validation_location: str | None = None
    captioned: bool = False
    in_memory: bool = False


@dataclass(frozen=True)
class Data:
    """`validation` is the few records that the validation loss is measured on; it is empty if none are held out."""

    training: Source
    validation: list[Record]
    survey: Survey
    partition: Partition
    notes: list[str]

    @property
    def channels(self) -> int:
        assert self.partition.channels
        return self.partition.channels


def _share(found: Survey, verbatim: bool) -> int:
    if verbatim:
        return format_1.held_out(found.count)
    seen = found.labels.total()
    return 0 if seen < HOLD_OUT_FROM else min(max(seen // HELD_OUT_SHARE, FEWEST_HELD_OUT), MOST_HELD_OUT)


def divide(source: Source, found: Survey, partition: Partition, by_class: bool) -> tuple[Source, Source]:
    """(training, held out). The choice does not depend on the run's seed, so that runs can be compared."""
    count = _share(found, partition.verbatim) if partition.held_out is None else partition.held_out
    if not count:
        return source, []
    listed = spread_sample(source, PEEK) if isinstance(source, Stream) else source
    chosen = np.random.default_rng(derived_seed(HELD_OUT)).choice(len(listed), count, replace=False).tolist()
    if by_class and not partition.verbatim:
        # No class loses its last image.
        labels = [record.label for record in pick(listed, chosen)]
        taken = Counter(labels)
        chosen = [index for index, label in zip(chosen, labels) if taken[label] < found.labels[label]]
    if isinstance(source, Stream):
        return source.without(held_out := pick(listed, chosen)), held_out
    return Subset(source, np.delete(np.arange(len(source)), chosen)), Subset(source, chosen)


def _validation_count(found: Survey) -> int:
    numbers = int(np.prod(found.arrays.shape)) if found.arrays else VALIDATION_NUMBERS
    return min(max(VALIDATION_IMAGES, VALIDATION_NUMBERS // numbers), VALIDATION_ARRAYS)


def _own_validation(splits: Splits, settings: TrainingSettings, found: Survey, needs_captions: bool) -> list[Record]:
    """Records of the data's validation split. Never of its test split, since validation picks the best checkpoint."""
    name = splits.find(VALIDATION)
    if name is None or name == splits.find(settings.split or TRAIN):
        return []
    records = spread_sample(splits.open(name), _validation_count(found))
    for record in records:
        if is_array(record) != bool(found.arrays):
            raise ValueError(f"{record.name} is of another kind than the training data; use only images, or arrays.")
        if found.arrays:
            Moments(found.arrays.shape, found.arrays.first, count=1).add([record.name], [read_array(record)])
        else:
            decode(record, settings.bit_depth or found.bit_depth or 16)
        if settings.class_conditional and record.label not in found.classes:
            raise ValueError(f"{record.name} has none of the training classes.")
        if needs_captions and record.caption in BLANKS and not settings.instance_prompt:
            raise ValueError(f"{record.name} has no caption.")
    return records


@seeded(USER)
def open_data(
    settings: TrainingSettings, needs_captions: bool, earlier: Partition, team: Team, data: Any = None
) -> Data:
    """`earlier` is the partition of the run that is being resumed, or a blank one. `data` is in memory."""
    verbatim = earlier.verbatim
    splits = team.main_first(lambda: find_splits(settings, needs_captions, verbatim, data))
    source = team.main_first(lambda: splits.open(settings.split or TRAIN))
    if settings.aspect_ratio_buckets and isinstance(source, Stream):
        raise ValueError("`aspect_ratio_buckets` needs every image's size beforehand, which a stream does not give.")
    found = team.from_main(lambda: survey(source, settings.check_images, verbatim, settings.aspect_ratio_buckets))
    if earlier.fingerprint not in (None, found.fingerprint):
        raise ValueError("Cannot resume: the data differs. Restore it, or start a new run.")
    notes = [str(found)]
    if splits.strays:
        notes.append(f"Left out, being in no split: {len(splits.strays):,} images, such as {splits.strays[0]}.")

    validation: list[Record] = []
    if settings.validation_data_dir or not earlier.held_out:
        try:
            validation = team.from_main(lambda: _own_validation(splits, settings, found, needs_captions))
        except ValueError as error:
            if settings.validation_data_dir:
                raise
            notes.append(f"The validation split is not used: {error}")
    # Images that the run has trained on cannot be held out later.
    wanted = 0 if validation and not verbatim else _share(found, verbatim)
    held_out = wanted if earlier.held_out is None else earlier.held_out

    location = settings.dataset_name or settings.train_data_dir
    sharded = isinstance(source, Stream) and source.shards >= team.size
    partition = Partition(
        location=os.path.abspath(location) if location and os.path.exists(location) else location,
        fingerprint=found.fingerprint,
        held_out=held_out,
        # An image that has not been read may be in colour.
        channels=earlier.channels or (3 if found.colour or not (found.complete or verbatim) else 1),
        readers=earlier.readers or (team.size if sharded else 1),
        verbatim=verbatim,
        validation_location=settings.validation_data_dir and os.path.abspath(settings.validation_data_dir),
        captioned=needs_captions,
        in_memory=data is not None,
    )
    if partition.readers not in (1, team.size):
        raise ValueError(f"Cannot resume: the stream was shared out among {partition.readers} processes; use as many.")
    training, share = divide(source, found, partition, settings.class_conditional)
    origin = "validation split" if validation else "held-out share"
    validation = validation or spread_sample(share, _validation_count(found))
    notes.append(
        f"Validation: {len(validation)} {'arrays' if found.arrays else 'images'} of the {origin}."
        if validation
        else "No images are held out, so no loss is measured on unseen ones."
    )
    return Data(training, validation, found, partition, notes)
