"""Batches whose content follows from (seed, step, place in the global batch) alone.

So a run gives the same result when it is resumed, or split over other numbers of processes and accumulation steps.
"""

import random
import signal
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from diffusers_schedules.training.buckets import BucketOrder
from diffusers_schedules.training.images import Frame, Record
from diffusers_schedules.training.processes import Team
from diffusers_schedules.training.sources import Source, Stream, pick

# Noise is drawn for this many places at a time, or fewer if they would hold more than this many numbers.
BLOCK_PLACES, BLOCK_NUMBERS = 64, 2**20
# Independent streams of randomness.
ORDER, AUGMENTATION, LEVELS, NOISE, LATENTS, DROPOUT, HELD_OUT, USER = range(8)


def derived_seed(*key: int) -> int:
    return int(np.random.SeedSequence([len(key), *key]).generate_state(1, np.uint64)[0] >> 1)


def noise_like(like: Tensor, first_place: int, key: tuple[int, ...]) -> Tensor:
    """Normal noise for the places from `first_place` on, drawn in fixed blocks so that any split sees the same."""
    blocks, size = [], max(1, min(BLOCK_PLACES, BLOCK_NUMBERS // like[0].numel()))
    for block in range(first_place // size, (first_place + len(like) - 1) // size + 1):
        generator = torch.Generator(like.device).manual_seed(derived_seed(*key, block))
        blocks.append(torch.randn(size, *like.shape[1:], generator=generator, device=like.device))
    return torch.cat(blocks)[first_place % size :][: len(like)]


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Only CUDA keeps the source of a copy alive until the copy is done; MPS would read freed memory."""
    return tensor.to(device, non_blocking=device.type == "cuda")


@contextmanager
def seeded(*key: int) -> Iterator[None]:
    """A user's data set may augment at random, with any of the global generators."""
    states, seed = (random.getstate(), np.random.get_state(), torch.get_rng_state()), derived_seed(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class Format(Protocol):
    """How records become numbers. If they are `encoded`, they are an autoencoder's output."""

    @property
    def encoded(self) -> bool: ...

    def example(self, record: Record, place: float = 0.5, flip: bool = False) -> tuple[np.ndarray, Frame]: ...


class Batch(NamedTuple):
    """Part of a global batch. `chance` is a uniform number for each example, for dropping its condition."""

    pixels: Tensor
    labels: list[str | None]
    captions: list[str | None]
    chance: Tensor
    first_place: int
    frames: Tensor
    encoded: bool


def collated(form: Format, records: Sequence[Record], draws: np.ndarray | None = None, first_place: int = 0) -> Batch:
    """A row of `draws` has an example's crop, whether it is mirrored, and its chance. By default crops are centred."""
    draws = np.tile([0.5, 0, 1], (len(records), 1)) if draws is None else draws
    arrays, frames = zip(
        *(form.example(record, at, bool(flip)) for record, (at, flip, _) in zip(records, draws.tolist()))
    )
    labels, captions = [record.label for record in records], [record.caption for record in records]
    pixels, framed = torch.from_numpy(np.stack(arrays)), torch.from_numpy(np.array(frames, dtype=np.float32))
    return Batch(pixels, labels, captions, torch.tensor(draws[:, 2]), first_place, framed, form.encoded)


@dataclass
class Batches:
    """This process's share of each step. With several `readers`, each process reads its own shards of a stream."""

    source: Source
    seed: int
    image_format: Format
    center_crop: bool
    random_flip: bool
    size: int
    accumulation: int = 1
    team: Team = field(default_factory=Team)
    readers: int = 1
    buckets: BucketOrder | None = None
    _orders: dict[tuple[int, ...], tuple[int, np.ndarray]] = field(default_factory=dict, init=False)

    @property
    def total(self) -> int:
        return self.size * self.accumulation * self.team.size

    def _first_place(self, part: int) -> int:
        return (part * self.team.size + self.team.rank) * self.size

    def collate(self, records: Sequence[Record], step: int, first_place: int) -> Batch:
        draws = np.random.default_rng(derived_seed(self.seed, AUGMENTATION, step)).random(
            (first_place + len(records), 3)
        )
        draws = draws[first_place:]
        draws[:, 0] = 0.5 if self.center_crop else draws[:, 0]
        draws[:, 1] = self.random_flip & (draws[:, 1] < 0.5)
        return collated(self.image_format, records, draws, first_place)

    def _shuffled(self, start: int, length: int, *bucket: int) -> list[int]:
        """A batch of indices. Epochs follow each other with no gap, so every batch is full and nothing is dropped."""
        indices: list[int] = []
        while len(indices) < self.size:
            epoch, offset = divmod(start + len(indices), length)
            if bucket not in self._orders or self._orders[bucket][0] != epoch:
                order = np.random.default_rng(derived_seed(self.seed, ORDER, epoch, *bucket)).permutation(length)
                self._orders[bucket] = epoch, order
            indices += self._orders[bucket][1][offset : offset + self.size - len(indices)].tolist()
        return indices

    def __getitem__(self, number: int) -> Batch | ValueError:
        assert not isinstance(self.source, Stream)
        step, part = divmod(number, self.accumulation)
        place = self._first_place(part)
        if self.buckets:
            bucket, turn = self.buckets.at(step)
            members = self.buckets.members[bucket]
            indices = members[self._shuffled(turn * self.total + place, len(members), bucket)].tolist()
        else:
            indices = self._shuffled(step * self.total + place, len(self.source))
        try:
            with seeded(self.seed, USER, step, place):
                return self.collate(pick(self.source, indices), step, place)
        except ValueError as error:
            # Raised in a worker, it would reach the user wrapped in a traceback.
            return error

    def _endless(self, stream: Stream, skip: int) -> Iterator[Record]:
        """Readers move on to the next group of shards each epoch, so a small group is not seen more often."""
        lengths: dict[int, int] = {}
        for epoch in count():
            part = (self.team.rank + epoch) % self.readers
            if part not in lengths or skip < lengths[part]:
                length, seed = 0, derived_seed(self.seed, ORDER, epoch) % 2**32
                for length, record in enumerate(stream.epoch(seed, part, self.readers), 1):
                    if length > skip:
                        yield record
                lengths[part] = length
            if len(lengths) == self.readers and not any(lengths.values()):
                raise ValueError("The stream holds no images besides the held-out ones.")
            skip = max(0, skip - lengths[part])

    def _streamed(self, stream: Stream, first_step: int) -> Iterator[Batch]:
        each_step = self.total // self.readers
        records = self._endless(stream, first_step * each_step)

        def read() -> list[Record]:
            return list(islice(records, each_step))

        for step in count(first_step):
            # With one reader, the main process reads for all.
            taken = self.team.from_main(read) if self.readers == 1 else read()
            if self.readers > 1:
                # A slow download must not use up NCCL's patience.
                self.team.wait()
            for part in range(self.accumulation):
                place = self._first_place(part)
                start = place if self.readers == 1 else part * self.size
                yield self.collate(taken[start : start + self.size], step, place)

    def iterate(
        self, first_step: int, last_step: int, workers: int = 0, pin_memory: bool = False
    ) -> Generator[Batch, None, None]:
        """Close the result, which ends its workers."""
        if isinstance(self.source, Stream):
            yield from self._streamed(self.source, first_step)
            return
        dataset: Any = self
        loader = torch.utils.data.DataLoader(
            dataset,
            batch_size=None,
            sampler=range(first_step * self.accumulation, last_step * self.accumulation),
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=pin_memory,
            worker_init_fn=_leave_signals_to_the_trainer,
            generator=torch.Generator(),
        )
        batches: Any = iter(loader)
        try:
            for batch in batches:
                if isinstance(batch, ValueError):
                    raise batch
                yield batch
        finally:
            if workers:
                # torch's last resort is SIGTERM, which these workers ignore; Python would then wait for them at exit.
                batches._shutdown_workers()
                for worker in batches._workers:
                    worker.kill()
                    worker.join()


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_trainer(_: int) -> None:
    """A job scheduler signals every process, and the trainer needs its workers until it has saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
