"""A run's data, divided into what it trains on and what it never sees."""

import os
from collections import Counter
from dataclasses import dataclass

import numpy as np

from diffusers_schedules.training import format_1
from diffusers_schedules.training.batches import HELD_OUT, derived_seed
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


@dataclass(frozen=True)
class Partition:
    """How a run read and divided its data. It is stored, so that resuming and `evaluate` divide it the same way.

    `location` is absolute if it is local. `readers` is the number of processes that read a stream, and `verbatim`
    marks a run that began in format 1. Any other None is yet to be chosen.
    """

    location: str | None = None
    fingerprint: str | None = None
    held_out: int | None = None
    channels: int | None = None
    readers: int | None = None
    verbatim: bool = False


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


def _own_validation(splits: Splits, settings: TrainingSettings, found: Survey, needs_captions: bool) -> list[Record]:
    """Records of the data's validation split. Never of its test split, since validation picks the best checkpoint."""
    name = splits.find(VALIDATION)
    if name is None or name == splits.find(settings.split or TRAIN):
        return []
    records = spread_sample(splits.open(name), VALIDATION_IMAGES)
    for record in records:
        decode(record, settings.bit_depth or found.bit_depth or 16)
        if settings.class_conditional and record.label not in found.classes:
            raise ValueError(f"{record.name} has none of the training classes.")
        if needs_captions and record.caption in BLANKS:
            raise ValueError(f"{record.name} has no caption.")
    return records


def open_data(settings: TrainingSettings, needs_captions: bool, earlier: Partition, team: Team) -> Data:
    """`earlier` is the partition of the run that is being resumed, or a blank one."""
    verbatim = earlier.verbatim
    splits = team.main_first(lambda: find_splits(settings, needs_captions, verbatim))
    source = team.main_first(lambda: splits.open(settings.split or TRAIN))
    found = team.from_main(lambda: survey(source, settings.check_images, verbatim))
    if earlier.fingerprint not in (None, found.fingerprint):
        raise ValueError("Cannot resume: the data differs. Restore it, or start a new run.")
    notes = [str(found)]
    if splits.strays:
        notes.append(f"Left out, being in no split: {len(splits.strays):,} images, such as {splits.strays[0]}.")

    validation: list[Record] = []
    if not earlier.held_out:
        try:
            validation = team.from_main(lambda: _own_validation(splits, settings, found, needs_captions))
        except ValueError as error:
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
    )
    if partition.readers not in (1, team.size):
        raise ValueError(f"Cannot resume: the stream was shared out among {partition.readers} processes; use as many.")
    training, share = divide(source, found, partition, settings.class_conditional)
    if held_out:
        validation = spread_sample(share, VALIDATION_IMAGES)
    notes.append(
        f"Validation: {len(validation)} images of the {'held-out share' if held_out else 'validation split'}."
        if validation
        else "No images are held out, so no loss is measured on unseen ones."
    )
    return Data(training, validation, found, partition, notes)
