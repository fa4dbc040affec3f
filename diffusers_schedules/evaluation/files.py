"""Pictures that never replace an input, or a file that someone else made."""

import os
from collections.abc import Iterable
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from diffusers_schedules.training.files import write_whole

# Written into a picture's metadata, so that repeating a command can replace its own output.
MARK = "Drawn by diffusers-schedules"


def check_output(path: Path, inputs: Iterable[object], overwrite: bool) -> None:
    if not path.exists():
        return
    if any(isinstance(name, str | Path) and os.path.exists(name) and path.samefile(name) for name in inputs):
        raise ValueError(f"{path} is one of the inputs; name another output.")
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file.")
    if not overwrite and MARK.encode() not in path.read_bytes():
        raise ValueError(
            f"{path} exists, and was not drawn by this package; name another output, or pass `--overwrite`."
        )


def names_a_picture(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in Image.SAVE


def save_picture(image: Image.Image, path: Path) -> None:
    text = PngInfo()
    text.add_text("Software", MARK)
    # Each format takes the one of these that it knows.
    marks = {"pnginfo": text, "comment": MARK, "software": MARK}
    write_whole(path.parent, lambda folder: image.save(folder / path.name, **marks))  # type: ignore[arg-type]
