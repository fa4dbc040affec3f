"""The `data` that a Python caller passes: a tensor, a torch `Dataset`, or a `datasets` data set."""

import sys
from collections.abc import Mapping, Sequence
from numbers import Number
from os import PathLike
from typing import Any

import numpy as np
import torch
from PIL import Image

from diffusers_schedules.training.columns import CAPTION_NAMES, LABEL_NAMES, as_text, choose_column, named
from diffusers_schedules.training.images import Record
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.sources import IndexedTable, Source, Stream


def _numbers(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _is_example(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and (isinstance(value[0], Number) or _is_example(value[0]))
    return isinstance(value, Image.Image) or bool(getattr(value, "ndim", 0))


def _text(value: Any) -> str | None:
    one = isinstance(value, torch.Tensor | np.ndarray) and value.reshape(-1).shape == (1,)
    return as_text(value.item() if one else value)


class Examples(Sequence[Record]):
    """Each item is an example, a pair of one and its class or caption, or a dict of columns."""

    def __init__(self, data: Any, settings: TrainingSettings, needs_captions: bool) -> None:
        self.data, self.needs_captions = data, needs_captions
        self.columns: list[str | None] = []
        if len(data) and isinstance(first := data[0], Mapping):
            columns, others = list(first), named(list(first), (*LABEL_NAMES, *CAPTION_NAMES))
            fitting = [name for name in columns if _is_example(first[name]) and name not in others]
            labels, captions = named(columns, LABEL_NAMES), named(columns, CAPTION_NAMES)
            needed = needs_captions and bool(captions or not settings.instance_prompt)
            self.columns = [
                choose_column("image_column", settings.image_column, columns, fitting, needed=True),
                choose_column("label_column", settings.label_column, columns, labels, settings.class_conditional),
                choose_column("caption_column", settings.caption_column, columns, captions, needed),
            ]
        self.labelled = settings.class_conditional

    def __len__(self) -> int:
        return len(self.data)

    def _record(self, index: int, item: Any) -> Record:
        example, label, caption = item, None, None
        if self.columns:
            example, label, caption = (item.get(column) for column in self.columns)
        elif isinstance(item, tuple) and not isinstance(item[0], Number):
            example, label, caption = item[0], *[item[1] if len(item) > 1 else None] * 2
        return Record(
            f"example {index}",
            example if isinstance(example, Image.Image) else _numbers(example),
            _text(label) if self.labelled else None,
            _text(caption) if self.needs_captions else None,
        )

    def __getitem__(self, index: Any) -> Any:
        return self._record(index, self.data[index])

    def rows(self, indices: Sequence[int]) -> list[Record]:
        if isinstance(self.data, np.ndarray) and self.data.ndim > 1:
            return [Record(f"example {index}", self.data[index]) for index in indices]
        if hasattr(self.data, "__getitems__"):
            return list(map(self._record, indices, self.data.__getitems__(list(indices))))
        return [self[index] for index in indices]


def source_of(data: Any, settings: TrainingSettings, needs_captions: bool) -> Source:
    # It takes seconds to import, and nobody holds one of its data sets without having imported it.
    datasets: Any = sys.modules.get("datasets")
    if datasets and isinstance(data, datasets.IterableDataset):
        if not settings.max_train_steps:
            raise ValueError("A stream has no length; pass `max_train_steps`.")
        return Stream(data, settings, needs_captions)
    if datasets and isinstance(data, datasets.Dataset) and data.format["type"] != "custom":
        if any(isinstance(kind, datasets.Image) for kind in data.features.values()):
            return IndexedTable(data.with_format(None), settings, needs_captions)
        data = data.with_format("numpy", dtype=None)
    if isinstance(data, str | PathLike):
        raise ValueError("`data` takes a tensor or a data set; pass a path as `train_data_dir` or `dataset_name`.")
    if isinstance(data, torch.utils.data.IterableDataset) or not (
        hasattr(data, "__len__") and hasattr(data, "__getitem__")
    ):
        raise ValueError(f"`data` is a {type(data).__name__}; pass a tensor, or a data set with a length and an index.")
    return Examples(_numbers(data) if isinstance(data, torch.Tensor) else data, settings, needs_captions)
