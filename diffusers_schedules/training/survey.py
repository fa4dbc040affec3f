"""A first pass over the data: find bad files early, and learn what the run must adapt to."""

import hashlib
import heapq
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from diffusers_schedules.training.arrays import Moments, is_array, read_array
from diffusers_schedules.training.columns import BLANKS
from diffusers_schedules.training.images import BIT_DEPTHS, DEEP_MODES, Record, flattened, opened
from diffusers_schedules.training.sources import CHUNK, Source, Stream, chunks

PEEK = 1000
NAMED = 5
# Arrays are checked about so many numbers at a time.
CHUNK_NUMBERS = 2**21


@dataclass(frozen=True)
class Survey:
    """`count` is None for a stream. `fingerprint` changes when the examples or their order do.

    `sizes` counts the (width, height) of the images that were read, `smallest` names a few, and `labels` counts the
    labels of every example that was seen. `bit_depth` is None without 16-bit files. `each_size` lists the sizes in
    order, if they were asked for. Data that is no images has no sizes, but `arrays`.
    """

    count: int | None
    sizes: Counter[tuple[int, int]]
    smallest: list[tuple[int, str]]
    colour: bool
    bit_depth: int | None
    deep_colour: str | None
    classes: list[str]
    labels: Counter[str | None]
    unlabelled: str | None
    uncaptioned: str | None
    fingerprint: str
    each_size: list[tuple[int, int]]
    arrays: Moments | None

    @property
    def complete(self) -> bool:
        return self.sizes.total() == (self.count or min(self.sizes.total(), PEEK - 1))

    @property
    def usual_side(self) -> int:
        """The longest short side that three quarters of the images reach."""
        sizes = sorted(self.sizes, key=min)
        below = accumulate(self.sizes[size] for size in sizes)
        return next(min(size) for size, count in zip(sizes, below) if count > self.sizes.total() // 4)

    def __str__(self) -> str:
        count = "a stream of" if self.count is None else f"{self.count:,}"
        shown = ", ".join(self.classes[:10]) + (", …" if len(self.classes) > 10 else "")
        classes = f"{len(self.classes)} classes ({shown})" if self.classes else "no classes"
        if self.arrays:
            return f"Data: {count} arrays of shape {self.arrays.shape}, reaching {self.arrays.largest:.3g}, {classes}"
        smallest, largest = ("{}×{}".format(*extreme(self.sizes, key=np.prod)) for extreme in (min, max))
        span = smallest if len(self.sizes) == 1 else f"{smallest} to {largest}"
        return f"Data: {count} images, {span}, {'3 channels' if self.colour else '1 channel'}, {classes}"


class _Look(NamedTuple):
    size: tuple[int, int]
    colour: bool
    middle_row: bytes
    # The largest value of a 16-bit file.
    peak: int | None


def _look(record: Record, verbatim: bool) -> _Look:
    with opened(record) as stored:
        # Pillow keeps only the high byte of 16-bit colour, and says so only before it has read the file.
        high_bytes = stored.mode in ("RGB", "RGBA") and any(";16" in str(t[3]) for t in getattr(stored, "tile", ()))
        image, peak = flattened(stored, verbatim=verbatim), None
        if high_bytes:
            peak = int(np.asarray(stored)[..., :3].max()) * 256 + 255
        elif stored.mode in DEEP_MODES:
            peak = int(np.asarray(stored).max())
    middle_row = image.crop((0, image.height // 2, image.width, image.height // 2 + 1))
    return _Look(image.size, image.mode == "RGB", middle_row.tobytes(), peak)


def survey(source: Source, check_all: bool = True, verbatim: bool = False, list_sizes: bool = False) -> Survey:
    """Arrays are always read whole, since their scale is measured."""
    count = None if isinstance(source, Stream) else len(source)
    first = None if isinstance(source, Stream) or not count else source[0]
    arrays = Moments() if first and is_array(first) else None
    size = min(4 * CHUNK, 1 + CHUNK_NUMBERS // read_array(first).size) if first and arrays else CHUNK
    each_size: list[tuple[int, int]] = []
    sizes: Counter[tuple[int, int]] = Counter()
    labels: Counter[str | None] = Counter()
    smallest: list[tuple[int, str]] = []
    colour, peak = False, None
    unlabelled = uncaptioned = deep_colour = None
    digest = hashlib.sha256(str(count).encode())
    with (
        ThreadPoolExecutor(threads := torch.get_num_threads()) as pool,
        tqdm(total=count, desc="Checking data", leave=False) as bar,
    ):
        for records in chunks(source, PEEK if count is None else None, size):
            unread = max(0, PEEK - labels.total())
            if arrays:
                # Copies, because each mapped file is an open one.
                examples = [np.array(read_array(record)) for record in records]
                arrays.add([record.name for record in records], examples)
                digest.update(np.array(examples, dtype=np.float32).tobytes())
            pictures = [] if arrays else records if check_all or list_sizes else records[:unread]
            # One job for each thread, since handing over a tiny image costs a good part of reading it.
            share = -(-len(pictures) // threads) or 1
            parts = [pictures[start : start + share] for start in range(0, len(pictures), share)]
            looks = [look for part in pool.map(lambda part: [_look(r, verbatim) for r in part], parts) for look in part]
            each_size += [look.size for look in looks if list_sizes]
            digest.update(b"".join(look.middle_row for look in looks[:unread]))
            digest.update(repr([(record.label, record.caption) for record in records]).encode())
            sizes.update(look.size for look in looks)
            labels.update(record.label for record in records)
            smallest = heapq.nsmallest(NAMED, smallest + [(min(k.size), r.name) for k, r in zip(looks, records)])
            for look, record in zip(looks, records):
                colour |= look.colour
                if look.peak is not None:
                    peak = max(peak or 0, look.peak)
                    deep_colour = deep_colour or (record.name if look.colour else None)
            unlabelled = unlabelled or next((record.name for record in records if record.label in BLANKS), None)
            uncaptioned = uncaptioned or next((record.name for record in records if record.caption in BLANKS), None)
            bar.update(len(records))
    if not labels:
        raise ValueError("The data set holds no images; check `split`.")
    names = [label for label in labels if label]
    numbered = all(name.isdecimal() for name in names)
    return Survey(
        count=count,
        sizes=sizes,
        smallest=smallest,
        colour=colour,
        bit_depth=None if peak is None else next(bits for bits in BIT_DEPTHS if peak < 2**bits),
        deep_colour=deep_colour,
        classes=getattr(source, "class_names", None) or sorted(names, key=int if numbered else str),
        labels=labels,
        unlabelled=unlabelled,
        uncaptioned=uncaptioned,
        fingerprint=digest.hexdigest(),
        each_size=each_size,
        arrays=arrays,
    )


def bit_depth_of(found: Survey, given: int | None) -> int | None:
    """Scanners and microscopes store 12 bits in 16-bit files, and only the whole data set shows it."""
    depth = given or found.bit_depth
    if found.deep_colour and depth != 16:
        raise ValueError(
            f"{found.deep_colour} and the other 16-bit colour files use only {depth} bits, and would be nearly black. "
            "Scale them to the full range, or pass `--bit_depth 16` if they really are that dark."
        )
    if given and found.bit_depth and found.bit_depth > given + 1:
        raise ValueError(f"`bit_depth` is {given}, but the images use {found.bit_depth} bits.")
    return depth
