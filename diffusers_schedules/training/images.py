"""From an image file, as people really save it, to a square of numbers on [−1, 1]."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 80_000_000
BACKGROUND = "white"
# Pillow's modes for more than 8 bits, and the value that is white.
DEEP_WHITE = {"I;16": 65535, "I;16L": 65535, "I;16B": 65535, "I;16N": 65535, "I": 65535, "F": 1}


class Record(NamedTuple):
    """One example. `image` is a path, a file's bytes or an image; `name` is what an error calls it."""

    name: str
    image: str | bytes | Image.Image | None
    label: str | None = None
    caption: str | None = None


def _flattened(image: Image.Image) -> Image.Image:
    """Mode "L", "RGB", or "F" on 0 … 255."""
    if image.mode in DEEP_WHITE:
        values, white = np.asarray(image, dtype=np.float32), DEEP_WHITE[image.mode]
        if not (values.min() >= 0 and values.max() <= white):
            raise ValueError(f"its values run from {values.min():g} to {values.max():g}; scale them to 0 … {white}")
        if "transparency" in image.info:
            values = np.where(values == image.info["transparency"], np.float32(white), values)
        return Image.fromarray(values * (255 / white))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    paletted = image.mode in ("P", "PA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    image = image if image.mode == mode else image.convert(mode)
    return image.convert("L") if paletted and not np.ptp(np.asarray(image), axis=2).any() else image


def decode(record: Record) -> Image.Image:
    """The upright, opaque image, fully read."""
    try:
        if record.image is None:
            raise ValueError("there is no image")
        if isinstance(record.image, Image.Image):
            return _flattened(record.image)
        with Image.open(io.BytesIO(record.image) if isinstance(record.image, bytes) else record.image) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has {image.width}×{image.height} pixels, and the limit is {MAX_PIXELS:,}")
            ImageOps.exif_transpose(image, in_place=True)
            return _flattened(image).copy()
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read {record.name}: {error}. Repair or remove it.") from None


def square(image: Image.Image, side: int, channels: int, place: float = 0.5, flip: bool = False) -> np.ndarray:
    """Resize the short edge to `side` and crop the long one at `place`, from 0 to 1. The result is (C, H, W)."""
    if channels == 1 and image.mode == "RGB":
        image = image.convert("L")
    if image.size != (side, side):
        short = min(image.size)
        # Crops start on whole pixels of the result, so that an image of the right height is never blurred.
        left, top = (round(place * (edge * side // short - side)) * short / side for edge in image.size)
        box = (left, top, min(left + short, image.width), min(top + short, image.height))
        image = image.resize((side, side), Image.Resampling.BILINEAR, box)
    values = np.asarray(image, dtype=np.float32).reshape(side, side, -1).transpose(2, 0, 1) / 127.5 - 1
    return np.broadcast_to(values[..., ::-1] if flip else values, (channels, side, side))
