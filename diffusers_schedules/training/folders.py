"""Image folders: loose files, class subfolders, or a metadata file.

`datasets` is not used for these, because it takes a file called train.png for a split and drops the others.
"""

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from PIL import Image

from diffusers_schedules.training import format_1
from diffusers_schedules.training.arrays import SUFFIX
from diffusers_schedules.training.columns import BLANKS, CAPTION_NAMES, LABEL_NAMES, as_text, choose_column, named
from diffusers_schedules.training.configs import is_run
from diffusers_schedules.training.images import Record
from diffusers_schedules.training.metadata import CAPTION_SUFFIXES, METADATA_FILES, path_key, read_caption, read_tables
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.split_names import TRAIN, Folder, canonical, splits_of

DESKTOP_LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
NOT_STILL_IMAGES = ("MPEG", "HDF5", "GRIB", "BUFR", "EPS", "WMF")
# Pillow needs a plugin for these; listing them turns a silently smaller data set into an error that names the file.
PLUGIN_IMAGES = (".heic", ".heif", ".jxl", ".avif")
# These have no one right rendering, and Pillow would read the thumbnail of some.
UNDEVELOPED = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".erf", ".iiq", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf"),
    *(".raw", ".rw2", ".rwl", ".sr2", ".srw", ".x3f", ".exr", ".hdr", ".dcm"),
)


def files_under(root: Path, settings: TrainingSettings) -> dict[Folder, list[str]]:
    """The paths in each folder. What a run wrote is never data, and the two data folders never hold each other."""
    apart = (settings.output_dir, settings.validation_data_dir, settings.train_data_dir, settings.dataset_name)
    found, visited = {}, {os.path.realpath(path) for path in apart if path}
    for folder, subfolders, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(folder))
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if name[0] != "." and name not in DESKTOP_LITTER
            if os.path.realpath(Path(folder, name)) not in visited and not is_run(Path(folder, name))
        ]
        found[Path(folder).relative_to(root).parts] = [os.path.join(folder, n) for n in sorted(names) if n[0] != "."]
    return found


def ending_in(files: dict[Folder, list[str]], endings: tuple[str, ...]) -> dict[Folder, list[str]]:
    fitting = {folder: [path for path in paths if path.lower().endswith(endings)] for folder, paths in files.items()}
    return {folder: paths for folder, paths in fitting.items() if paths}


def image_suffixes() -> tuple[str, ...]:
    formats = Image.registered_extensions()
    readable = [s for s, name in formats.items() if name in (*Image.OPEN, "MPO") and name not in NOT_STILL_IMAGES]
    return (*readable, *PLUGIN_IMAGES)


def _class_name(label: str | None) -> str | None:
    """macOS decomposes accents, and pandas writes the class 7 as 7.0."""
    return label and re.sub(r"^(\d+)\.0$", r"\1", unicodedata.normalize("NFC", label))


def _examples_among(files: dict[Folder, list[str]], root: Path, verbatim: bool) -> dict[Folder, list[str]]:
    """The images or, if there are none, the arrays. Arrays beside as many images are taken for their by-products."""
    images = ending_in(files, image_suffixes() + (() if verbatim else UNDEVELOPED))
    arrays = {} if verbatim else ending_in(files, (SUFFIX,))
    image_count, array_count = (sum(map(len, found.values())) for found in (images, arrays))
    if 0 < image_count < array_count:
        raise ValueError(f"{root} holds {array_count:,} .npy files and {image_count:,} images; move one kind out.")
    if not (images or arrays):
        raise ValueError(f"The folder {root} holds no images, and no .npy files.")
    return images or arrays


class ImageFolder:
    """`splits` maps each split to its files and their class folders; `strays` are the images in no split."""

    def __init__(self, root: Path, settings: TrainingSettings, needs_captions: bool, verbatim: bool) -> None:
        if not root.is_dir():
            flag = "validation_data_dir" if root == Path(settings.validation_data_dir or "") else "train_data_dir"
            raise ValueError(f"`{flag}` {root} is not a folder.")
        self.settings, self.needs_captions, self.verbatim = settings, needs_captions, verbatim
        files = files_under(root, settings)
        images = _examples_among(files, root, verbatim)
        texts = ending_in(files, CAPTION_SUFFIXES) if needs_captions and not verbatim else {}
        self.caption_files: dict[str, list[str]] = defaultdict(list)
        for path in (path for paths in texts.values() for path in paths):
            self.caption_files[path_key(os.path.splitext(path)[0])].append(path)
        self.tables = {
            folder: tables
            for folder, paths in files.items()
            if (tables := [path for path in paths if os.path.basename(path).lower() in METADATA_FILES])
        }
        self.known = {path_key(path) for paths in images.values() for path in paths} if self.tables else set()
        places = format_1.splits_of(files, images, settings.split) if verbatim else splits_of(images, settings.split)
        has_splits = any(rest != folder for folder, (_, rest) in places.items())
        self.splits: dict[str, dict[str, Folder]] = defaultdict(dict)
        self.folders: dict[str | None, set[Folder]] = defaultdict(set)
        self.strays: list[str] = []
        stated = {} if has_splits or verbatim else self._stated_splits()
        for folder, paths in images.items():
            by_folder, rest = places[folder]
            for path in paths:
                if split := stated.get(path_key(path), by_folder) if stated else by_folder:
                    self.splits[split][path] = rest
                    self.folders[split].add(folder)
                else:
                    self.strays.append(path)
        if self.strays and TRAIN not in self.splits and canonical(settings.split or TRAIN) not in self.splits:
            held_out = os.path.dirname(next(iter(next(iter(self.splits.values())))))
            raise ValueError(
                f"{held_out} is named like held-out data, but no train/ stands beside it. Move the training images "
                "into train/, where classes may have any name."
            )

    def _stated_splits(self) -> dict[str, str]:
        """The metadata's own `split` column."""
        rows = read_tables(table for tables in self.tables.values() for table in tables)
        cells = ((key, row[column]) for key, row in rows.items() for column in named(list(row), ["split"]))
        return {key: canonical(as_text(cell) or "") for key, cell in cells}

    def _developed(self, paths: list[str]) -> list[str]:
        """A camera's raw file beside the JPEG of the same shot is that image again."""
        images = [path for path in paths if not path.lower().endswith(UNDEVELOPED)]
        if len(images) == len(paths):
            return paths
        shots = {os.path.splitext(path)[0] for path in images}
        if alone := [path for path in paths if os.path.splitext(path)[0] not in shots]:
            raise ValueError(
                f"{len(alone):,} of the files, such as {alone[0]}, are raw or high dynamic range, which is not "
                "supported. Export them as PNG, TIFF or JPEG, or move them out."
            )
        return images

    def records(self, split: str) -> list[Record]:
        classes = self.splits[split]
        images = self._developed(list(classes))
        above = {folder[:depth] for folder in self.folders[split] for depth in range(len(folder) + 1)}
        # A table may also lie in a folder of its own, which holds no images.
        others = {folder[:n] for folders in self.folders.values() for folder in folders for n in range(len(folder) + 1)}
        tables = [t for folder, found in self.tables.items() if folder in above or folder not in others for t in found]
        if tables:
            records = self._described(images, read_tables(tables))
        else:
            records = [Record(path, path, "/".join(classes[path]) or None) for path in images]
        records = list(map(self._captioned, records)) if self.caption_files else records
        return records if self.verbatim else [record._replace(label=_class_name(record.label)) for record in records]

    def _captioned(self, record: Record) -> Record:
        """photo.txt or photo.jpg.txt describes photo.jpg, unless the metadata does."""
        names = (record.name, os.path.splitext(record.name)[0])
        paths = [path for name in names for path in self.caption_files.get(path_key(name), ())]
        if record.caption not in BLANKS or not paths:
            return record
        if len(captions := set(map(read_caption, paths))) > 1:
            raise ValueError(f"{' and '.join(paths)} give {record.name} different captions; keep one.")
        return record._replace(caption=captions.pop())

    def _described(self, images: list[str], rows: dict[str, dict[str, object]]) -> list[Record]:
        if missing := sorted(rows.keys() - self.known):
            raise ValueError(
                f"The metadata names {missing[0]}, which is not an image in the folder; fix or drop the row."
            )
        if unlisted := [path for path in images if path_key(path) not in rows]:
            raise ValueError(f"{unlisted[0]} has no row in the metadata; add one or move the image.")
        settings, columns = self.settings, list(dict.fromkeys(column for row in rows.values() for column in row))
        labels, captions = named(columns, LABEL_NAMES), named(columns, CAPTION_NAMES)
        label = choose_column("label_column", settings.label_column, columns, labels, settings.class_conditional)
        needed = self.needs_captions and bool(captions or not (self.caption_files or settings.instance_prompt))
        caption = choose_column("caption_column", settings.caption_column, columns, captions, needed)
        described = ((path, rows[path_key(path)]) for path in images)
        return [
            Record(path, path, as_text(row.get(label or "")), as_text(row.get(caption or "")))
            for path, row in described
        ]
