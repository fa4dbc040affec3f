"""The metadata.csv or metadata.jsonl of an image folder, and its caption files."""

import csv
import io
import json
import os
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

METADATA_FILES = ("metadata.csv", "metadata.jsonl")
CAPTION_SUFFIXES = (".txt", ".caption")
MAX_CAPTION_BYTES = 2**20


def read_caption(path: str) -> str:
    """The whole file as one line."""
    if os.path.getsize(path) > MAX_CAPTION_BYTES:
        raise ValueError(f"{path} has over {MAX_CAPTION_BYTES:,} bytes, which is too many for a caption.")
    with suppress(UnicodeDecodeError):
        # UTF-16 without its mark passes for UTF-8 with a zero beside each letter.
        if "\0" not in (text := Path(path).read_text(encoding="utf-8-sig")):
            return unicodedata.normalize("NFC", " ".join(text.split()))
    raise ValueError(f"{path} is not UTF-8; save it as UTF-8.")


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
    with suppress(json.JSONDecodeError, RecursionError):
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


def path_key(path: str | Path) -> str:
    # macOS stores accented file names decomposed, while spreadsheets write them composed.
    return unicodedata.normalize("NFC", os.path.normpath(path))


def read_tables(tables: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Each row, under the `path_key` of the file that it describes."""
    rows: dict[str, dict[str, Any]] = {}
    for table in map(Path, tables):
        for row in _rows(table):
            if not row.get("file_name"):
                raise ValueError(f"A row of {table} has no `file_name`; every row needs one.")
            key = path_key(table.parent / str(row["file_name"]).replace("\\", "/"))
            if rows.setdefault(key, row) != row:
                raise ValueError(f"{table} describes {row['file_name']} twice; keep one row.")
    return rows
