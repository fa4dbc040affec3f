"""Writing files so that they appear whole or not at all."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from tempfile import TemporaryDirectory


def flush(path: Path) -> None:
    if path.is_file() or os.name == "posix":
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def move_files(source: Path, target: Path, last: Collection[str] = ()) -> list[str]:
    """Move each file, once it is on the disk, to its place under `target`. Returns their names."""
    names = sorted(files_in(source), key=last.__contains__)
    for name in names:
        flush(source / name)
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)
    return names


def write_whole(folder: Path, write: Callable[[Path], object]) -> None:
    """Put into `folder` the files that `write` makes in the scratch folder that it is given."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".unfinished-", dir=folder) as scratch:
        write(Path(scratch))
        move_files(Path(scratch), folder)
