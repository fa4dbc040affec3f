"""Where examples come from: a folder, a `datasets` data set or stream, or the built-in sample."""

from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from PIL import Image

from diffusers_schedules.training.columns import CAPTION_NAMES, LABEL_NAMES, as_text, choose_column, named
from diffusers_schedules.training.folders import read_folder
from diffusers_schedules.training.images import Record
from diffusers_schedules.training.settings import TrainingSettings

FASHION_CLASSES = ("top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
SHUFFLE_BUFFER = 1000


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
        self.caption = choose_column("caption_column", settings.caption_column, columns, captions, needs_captions)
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

    @staticmethod
    def _contents(path: str | None) -> str | bytes | None:
        """A streamed image folder, or one inside an archive, gives addresses in place of bytes."""
        if path is None or "://" not in path:
            return path
        from datasets.utils.file_utils import xopen

        with xopen(path, "rb") as file:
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
    def epoch(self, seed: int | None = None) -> Iterator[Record]:
        """One pass, shuffled by `seed` if there is one."""
        rows = self.dataset if seed is None else self.dataset.shuffle(seed=seed, buffer_size=SHUFFLE_BUFFER)
        return (self._record(index, row) for index, row in enumerate(rows))


Source = Sequence[Record] | Stream


def pick(source: Sequence[Record], indices: Sequence[int]) -> list[Record]:
    return source.rows(indices) if isinstance(source, IndexedTable) else [source[index] for index in indices]


def _load_dataset(settings: TrainingSettings) -> Any:
    import datasets

    name = str(settings.dataset_name)
    options = {"cache_dir": settings.cache_dir, "streaming": settings.streaming}
    if Path(name, "state.json").exists() or Path(name, "dataset_dict.json").exists():
        dataset = datasets.load_from_disk(name)
        if isinstance(dataset, datasets.DatasetDict):
            if settings.split not in dataset:
                raise ValueError(f"Unknown `split` {settings.split!r}; choose from {', '.join(map(str, dataset))}.")
            dataset = dataset[settings.split]
        return dataset.to_iterable_dataset() if settings.streaming else dataset
    if name.lower().endswith(".parquet"):
        return datasets.load_dataset("parquet", data_files=name, split=settings.split, **options)
    return datasets.load_dataset(
        name, settings.dataset_config_name, split=settings.split, token=settings.hub_token, **options
    )


def _is_image_folder(path: Path) -> bool:
    tables = (".parquet", ".arrow", ".tar", ".zip")
    return path.is_dir() and not any(file.suffix in tables for file in path.rglob("*"))


def open_source(settings: TrainingSettings, needs_captions: bool = False) -> Source:
    if settings.dataset_name is None:
        if settings.train_data_dir is None:
            return fashion_sample()
        return read_folder(Path(settings.train_data_dir), settings, needs_captions)
    if not settings.dataset_config_name and _is_image_folder(Path(settings.dataset_name)):
        return read_folder(Path(settings.dataset_name), settings, needs_captions)
    return (Stream if settings.streaming else IndexedTable)(_load_dataset(settings), settings, needs_captions)
