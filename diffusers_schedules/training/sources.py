"""Examples as records: from a `datasets` data set or stream, or the built-in sample."""

import copy
from collections.abc import Iterator, Sequence
from importlib import resources
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from diffusers_schedules.training.columns import CAPTION_NAMES, LABEL_NAMES, as_text, choose_column, named
from diffusers_schedules.training.images import Record
from diffusers_schedules.training.settings import TrainingSettings

FASHION_CLASSES = ("top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
SHUFFLE_BUFFER = 1000
CHUNK = 256


def fashion_sample() -> list[Record]:
    """4,000 images of Fashion-MNIST, stored as one sheet of 100 rows by 40 columns, class after class."""
    with resources.files(__package__).joinpath("fashion_mnist/sheet.png").open("rb") as file:
        sheet = Image.open(file).copy()
    corners = [(28 * column, 28 * row) for row in range(100) for column in range(40)]
    return [
        Record(f"sample {index}", sheet.crop((x, y, x + 28, y + 28)), FASHION_CLASSES[index // 400])
        for index, (x, y) in enumerate(corners)
    ]


class Table:
    """A `datasets` data set or stream, as records whose images are still undecoded."""

    def __init__(self, dataset: Any, settings: TrainingSettings, needs_captions: bool) -> None:
        import datasets

        self.token = settings.hub_token
        features = dataset.features or datasets.Dataset.from_list(list(dataset.take(1))).features
        columns = list(features)
        images = [name for name, kind in features.items() if isinstance(kind, datasets.Image)] or [
            name
            for name, kind in features.items()
            if (isinstance(kind, dict) and "bytes" in kind) or getattr(kind, "dtype", "") in ("binary", "large_binary")
        ]
        classes = [name for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)]
        labels, captions = classes or named(columns, LABEL_NAMES), named(columns, CAPTION_NAMES)
        self.image = choose_column("image_column", settings.image_column, columns, images, needed=True)
        self.label = choose_column("label_column", settings.label_column, columns, labels, settings.class_conditional)
        needed = needs_captions and bool(captions or not settings.instance_prompt)
        self.caption = choose_column("caption_column", settings.caption_column, columns, captions, needed)
        self.class_names: list[str] | None = features[self.label].names if self.label in classes else None
        self.dataset = dataset.select_columns([name for name in (self.image, self.label, self.caption) if name])
        if isinstance(features[self.image], datasets.Image):
            self.dataset = self.dataset.cast_column(self.image, datasets.Image(decode=False))

    def _record(self, index: int, row: dict[str, Any]) -> Record:
        image, label, caption = (row.get(column or "") for column in (self.image, self.label, self.caption))
        name = f"row {index} of column `{self.image}`"
        if isinstance(image, dict):
            name += f" ({image['path']})" if image.get("path") else ""
            image = image["bytes"] or self._contents(image.get("path"))
        if self.class_names and label is not None:
            label = self.class_names[label] if label >= 0 else None
        return Record(name, image, as_text(label), as_text(caption))

    def _contents(self, path: str | None) -> str | bytes | None:
        """A streamed image folder, or one inside an archive, gives addresses in place of bytes."""
        if path is None or "://" not in path:
            return path
        from datasets import DownloadConfig
        from datasets.utils.file_utils import xopen

        with xopen(path, "rb", download_config=DownloadConfig(token=self.token)) as file:
            return bytes(file.read())


class IndexedTable(Table, Sequence[Record]):
    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._record(index, self.dataset[index])

    def rows(self, indices: Sequence[int]) -> list[Record]:
        """One look-up for a whole batch, which is several times faster than one for each row."""
        columns = self.dataset[list(indices)]
        return [self._record(index, dict(zip(columns, row))) for index, *row in zip(indices, *columns.values())]


class Stream(Table):
    left_out: frozenset[Any] = frozenset()

    @property
    def shards(self) -> int:
        return self.dataset.num_shards

    def without(self, records: Sequence[Record]) -> "Stream":
        """A shuffled stream has no row numbers, so images are left out by their content."""
        rest = copy.copy(self)
        rest.left_out = frozenset(record.image for record in records)
        return rest

    def epoch(self, seed: int | None = None, part: int = 0, parts: int = 1) -> Iterator[Record]:
        """One pass over one of `parts` groups of shards, shuffled by `seed` if there is one."""
        rows = self.dataset if parts == 1 else self.dataset.shard(parts, part, contiguous=False)
        rows = rows if seed is None else rows.shuffle(seed=seed, buffer_size=SHUFFLE_BUFFER)
        records = (self._record(index, row) for index, row in enumerate(rows))
        return (record for record in records if not (self.left_out and record.image in self.left_out))


class Subset(Sequence[Record]):
    def __init__(self, source: Sequence[Record], indices: Sequence[int] | np.ndarray) -> None:
        self.source, self.indices = source, np.asarray(indices, dtype=int)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.source[int(self.indices[index])]

    def rows(self, indices: Sequence[int]) -> list[Record]:
        return pick(self.source, self.indices[list(indices)].tolist())


Source = Sequence[Record] | Stream


def pick(source: Sequence[Record], indices: Sequence[int]) -> list[Record]:
    return source.rows(indices) if hasattr(source, "rows") else [source[index] for index in indices]


def chunks(source: Source, limit: int | None = None, size: int = CHUNK) -> Iterator[list[Record]]:
    """The first `limit` records in their stored order."""
    if isinstance(source, Stream):
        rows = islice(source.epoch(), limit)
        yield from iter(lambda: list(islice(rows, size)), [])
    else:
        indices = range(len(source))[:limit]
        yield from (pick(source, indices[start : start + size]) for start in range(0, len(indices), size))


def spread_sample(source: Source, count: int) -> list[Record]:
    """Up to `count` records from all over the data; a stream can only give its first."""
    if isinstance(source, Stream):
        return next(chunks(source, count, count), [])
    return pick(source, np.linspace(0, len(source) - 1, min(count, len(source))).astype(int).tolist())
