"""Image folders: loose files, class subfolders, or a metadata file.

`datasets` is not used for these, because it takes a file called train.png for a split and drops the others.
"""

import csv
import io
import json
import os
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from diffusers_schedules.training.columns import CAPTION_NAMES, LABEL_NAMES, as_text, choose_column, named
from diffusers_schedules.training.images import Record
from diffusers_schedules.training.settings import TrainingSettings

METADATA_FILES = ("metadata.csv", "metadata.jsonl")
DESKTOP_LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
SPLITS = {"train", "test", "val", "valid", "validation", "dev"}
NOT_STILL_IMAGES = ("MPEG", "HDF5", "GRIB", "BUFR", "EPS", "WMF")
# Pillow cannot read these; listing them turns a silently smaller data set into an error that names the file.
UNREADABLE_IMAGES = (".heic", ".heif", ".jxl", ".avif")


def _files(root: Path) -> list[str]:
    found, visited = [], set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(folder))
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if name[0] != "." and name not in DESKTOP_LITTER and os.path.realpath(Path(folder, name)) not in visited
        ]
        found += [os.path.join(folder, name) for name in sorted(names) if name[0] != "."]
    return found


def _csv_rows(text: str) -> list[dict[str, Any]]:
    lines = text.splitlines(keepends=True)
    header = next((index for index, line in enumerate(lines) if "file_name" in line.lower()), 0)
    # Spreadsheets separate with whatever their locale likes, and the header shows which.
    delimiter = max(",;\t|", key=lines[header].count) if lines else ","
    table = csv.reader(io.StringIO("".join(lines[header:]), newline=""), delimiter=delimiter, skipinitialspace=True)
    columns = [name.strip() for name in next(table, [])]
    rows = []
    for cells in table:
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise ValueError(f"line {table.line_num + header} has more cells than the header; quote its text")
        if any("\n" in cell and cell.count(delimiter) and cell.endswith("\n") for cell in cells):
            raise ValueError(f"a quote is never closed before line {table.line_num + header}")
        if any(cell.strip() for cell in cells):
            rows.append({name: cell.strip() for name, cell in zip(columns, cells) if name})
    return rows


def _json_row(number: int, line: str) -> dict[str, Any]:
    with suppress(json.JSONDecodeError):
        if isinstance(row := json.loads(line), dict):
            return row
    raise ValueError(f"line {number} is not one JSON object")


def _rows(path: Path) -> list[dict[str, Any]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".csv":
            rows = _csv_rows(text)
        else:
            rows = [_json_row(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        return [{"file_name" if key.lower() == "file_name" else key: row[key] for key in row} for row in rows]
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save it as UTF-8 (in a spreadsheet, 'CSV UTF-8').") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"Cannot read {path}: {error}.") from None


def _key(path: str | Path) -> str:
    # macOS stores accented file names decomposed, while spreadsheets write them composed.
    return unicodedata.normalize("NFC", os.path.normpath(path))


def _described(images: list[str], tables: list[str], settings: TrainingSettings, needs_captions: bool) -> list[Record]:
    rows: dict[str, dict[str, Any]] = {}
    for table in map(Path, tables):
        for row in _rows(table):
            if not row.get("file_name"):
                raise ValueError(f"A row of {table} has no `file_name`; every row needs one.")
            key = _key(table.parent / str(row["file_name"]).replace("\\", "/"))
            if rows.setdefault(key, row) != row:
                raise ValueError(f"{table} describes {row['file_name']} twice; keep one row.")
    known = {_key(path) for path in images}
    if missing := sorted(rows.keys() - known):
        raise ValueError(f"The metadata names {missing[0]}, which is not an image in the folder; fix or drop the row.")
    if unlisted := sorted(known - rows.keys()):
        raise ValueError(f"{unlisted[0]} has no row in the metadata; add one or move the image.")
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    labels, captions = named(columns, LABEL_NAMES), named(columns, CAPTION_NAMES)
    label = choose_column("label_column", settings.label_column, columns, labels, settings.class_conditional)
    caption = choose_column("caption_column", settings.caption_column, columns, captions, needs_captions)
    described = ((path, rows[_key(path)]) for path in images)
    return [
        Record(path, path, as_text(row.get(label or "")), as_text(row.get(caption or ""))) for path, row in described
    ]


def read_folder(root: Path, settings: TrainingSettings, needs_captions: bool) -> list[Record]:
    if not root.is_dir():
        raise ValueError(f"`train_data_dir` {root} is not a folder.")
    subfolders = {path.name for path in root.iterdir() if path.is_dir() and path.name[0] != "."} - {*DESKTOP_LITTER}
    if settings.split in subfolders and len(subfolders - SPLITS - {settings.split}) == 0:
        loose = [path for path in root.iterdir() if path.suffix.lower() in Image.registered_extensions()]
        root = root if loose or any((root / name).exists() for name in METADATA_FILES) else root / settings.split
    formats = Image.registered_extensions()
    suffixes = [s for s, name in formats.items() if name in (*Image.OPEN, "MPO") and name not in NOT_STILL_IMAGES]
    files = _files(root)
    images = [path for path in files if path.lower().endswith((*suffixes, *UNREADABLE_IMAGES))]
    if not images:
        raise ValueError(f"The folder {root} holds no images.")
    if tables := [path for path in files if os.path.basename(path).lower() in METADATA_FILES]:
        return _described(images, tables, settings, needs_captions)
    parents = (os.path.relpath(os.path.dirname(path), root).replace(os.sep, "/") for path in images)
    return [Record(path, path, None if parent == "." else parent) for path, parent in zip(images, parents)]
