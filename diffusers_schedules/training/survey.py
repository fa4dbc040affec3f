"""A first pass over the data: find bad files early, and learn what the run must adapt to."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from diffusers_schedules.training.images import Record, decode, square
from diffusers_schedules.training.sources import Source, Stream, pick

PEEK = 1000
CHUNK = 256


@dataclass(frozen=True)
class Survey:
    """`count` is None for a stream. `fingerprint` changes when the examples or their order do."""

    count: int | None
    shortest_side: int
    sizes: str
    channels: int
    classes: list[str]
    unlabelled: str | None
    uncaptioned: str | None
    fingerprint: str

    def __str__(self) -> str:
        count = "a stream of" if self.count is None else f"{self.count:,}"
        shown = ", ".join(self.classes[:10]) + (", …" if len(self.classes) > 10 else "")
        classes = f"{len(self.classes)} classes ({shown})" if self.classes else "no classes"
        return f"Data: {count} images, {self.sizes}, {self.channels} channel{'s' * (self.channels > 1)}, {classes}"


def chunks(source: Source, limit: int | None = None, size: int = CHUNK) -> Iterator[list[Record]]:
    """The first `limit` records in their stored order."""
    if isinstance(source, Stream):
        rows = islice(source.epoch(), limit)
        yield from iter(lambda: list(islice(rows, size)), [])
    else:
        indices = range(len(source))[:limit]
        yield from (pick(source, indices[start : start + size]) for start in range(0, len(indices), size))


def _look(record: Record) -> tuple[tuple[int, int], bool, bytes]:
    image = decode(record)
    middle_row = image.crop((0, image.height // 2, image.width, image.height // 2 + 1))
    return image.size, image.mode == "RGB", middle_row.tobytes()


def survey(source: Source, check_all: bool = True, quiet: bool = False) -> Survey:
    count = None if isinstance(source, Stream) else len(source)
    sizes, labels, colour, seen = set(), set(), False, 0
    unlabelled = uncaptioned = None
    digest = hashlib.sha256(str(count).encode())
    with (
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        tqdm(total=count, desc="Checking data", disable=quiet, leave=False) as bar,
    ):
        for records in chunks(source, PEEK if count is None else None):
            opened = records if check_all else records[: max(0, PEEK - seen)]
            for place, (size, is_colour, row) in enumerate(pool.map(_look, opened)):
                sizes.add(size)
                colour |= is_colour
                digest.update(row if seen + place < PEEK else b"")
            for record in records:
                labels.add(record.label)
                unlabelled = unlabelled or (None if record.label else record.name)
                uncaptioned = uncaptioned or (None if isinstance(record.caption, str) else record.name)
            digest.update(repr([(record.label, record.caption) for record in records]).encode())
            seen += len(records)
            bar.update(len(records))
    if not seen:
        raise ValueError("The data set holds no images; check `split`.")
    smallest, largest = ("{}×{}".format(*extreme(sizes, key=np.prod)) for extreme in (min, max))
    names = [label for label in labels if label]
    numbered = all(name.isdecimal() for name in names)
    classes = getattr(source, "class_names", None) or sorted(names, key=int if numbered else str)
    span = smallest if len(sizes) == 1 else f"{smallest} to {largest}"
    shortest = min(map(min, sizes))
    return Survey(count, shortest, span, 3 if colour else 1, classes, unlabelled, uncaptioned, digest.hexdigest())


def spread_sample(source: Source, count: int) -> list[Record]:
    """Up to `count` records from all over the data; a stream can only give its first."""
    if isinstance(source, Stream):
        return next(chunks(source, count, count))
    return pick(source, np.linspace(0, len(source) - 1, min(count, len(source))).astype(int).tolist())


def pixels_of(records: list[Record], side: int, channels: int) -> Tensor:
    return torch.from_numpy(np.stack([square(decode(record), side, channels) for record in records]))


def data_scales(pixels: Tensor) -> tuple[float, float]:
    """(σ_data, σ_max): the root mean square, and the largest distance between two images (Song & Ermon 2020)."""
    rows = pixels.flatten(1)
    # The network must also be unable to see what all the images share, which matters when they are few or alike.
    largest = max(torch.cdist(rows, rows).max().item(), rows.norm(dim=1).max().item(), 1.0)
    return max(rows.square().mean().sqrt().item(), 0.01), largest
