"""From an image file, as people really save it, to numbers on [−1, 1]."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION
from torch import Tensor

from diffusers_schedules.training.buckets import bucket_of
from diffusers_schedules.training.colours import to_srgb

MAX_PIXELS = 80_000_000
BACKGROUND = "white"
# Pillow's modes for whole numbers of more than 8 bits.
DEEP_MODES = ("I;16", "I;16L", "I;16B", "I;16N", "I")
BIT_DEPTHS = (8, 10, 12, 14, 16)
# As SDXL is told it: the image's height and width, the crop's top and left after resizing, and its height and width.
Frame = tuple[int, ...]


class Record(NamedTuple):
    """One example. `image` is a path, a file's bytes, an image or an array; `name` is what an error calls it."""

    name: str
    image: str | bytes | Image.Image | np.ndarray | None
    label: str | None = None
    caption: str | None = None


@contextmanager
def opened(record: Record) -> Iterator[Image.Image]:
    """The image as it is stored, not yet read. Any failure inside is put down to this record."""
    try:
        if record.image is None or isinstance(record.image, np.ndarray):
            raise ValueError("there is no image")
        if isinstance(record.image, Image.Image):
            yield record.image
            return
        with Image.open(io.BytesIO(record.image) if isinstance(record.image, bytes) else record.image) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has {image.width}×{image.height} pixels, and the limit is {MAX_PIXELS:,}")
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read {record.name}: {error}. Repair or remove it.") from None


def _deep_grey(image: Image.Image, bit_depth: int, verbatim: bool) -> Image.Image:
    values, white = np.asarray(image, dtype=np.float32), 1 if image.mode == "F" else 2**bit_depth - 1
    if not (values.min() >= 0 and values.max() <= white):
        cure = f"scale them to 0 … {white}" + (", or raise `bit_depth`" if 1 < white < 65535 else "")
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}; {cure}")
    clear = values == image.info["transparency"] if "transparency" in image.info else None
    # Pillow turns a white-is-zero TIFF round only up to 8 bits.
    if not verbatim and getattr(image, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == 0:
        values = white - values
    return Image.fromarray((values if clear is None else np.where(clear, np.float32(white), values)) * (255 / white))


def flattened(image: Image.Image, bit_depth: int = 16, verbatim: bool = False) -> Image.Image:
    """Upright and opaque, in mode "L", "RGB", or "F" on 0 … 255. `verbatim` leaves the stored tones as they are."""
    image.load()
    # Looking for an orientation that is not there takes a sixth of the time of a tiny file.
    if image.format not in ("JPEG", "PNG") or any("exif" in key or "xmp" in key for key in map(str, image.info)):
        ImageOps.exif_transpose(image, in_place=True)
    profile = None if verbatim else image.info.get("icc_profile")
    if image.mode in (*DEEP_MODES, "F"):
        return to_srgb(_deep_grey(image, bit_depth, verbatim), profile)
    if image.mode == "CMYK":
        return to_srgb(image, profile).convert("RGB")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    paletted = image.mode in ("P", "PA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    image = image if image.mode == mode else image.convert(mode)
    return to_srgb(image.convert("L") if paletted and not np.ptp(np.asarray(image), axis=2).any() else image, profile)


def decode(record: Record, bit_depth: int = 16, verbatim: bool = False) -> Image.Image:
    with opened(record) as image:
        return flattened(image, bit_depth, verbatim)


def _corner(image: Image.Image, size: tuple[int, int], place: float) -> tuple[int, int, int, int]:
    """The crop's top and left in the resized image; and the pixels that the edge which fits exactly has, and gets."""
    height, width = size
    have, want = (image.width, width) if image.width * height <= image.height * width else (image.height, height)
    top, left = (round(place * (edge * want // have - kept)) for edge, kept in zip(image.size[::-1], size))
    return top, left, have, want


def cropped(
    image: Image.Image, size: tuple[int, int], channels: int, place: float = 0.5, flip: bool = False
) -> np.ndarray:
    """Resize to cover `size`, a (height, width), and crop what is over at `place`, from 0 to 1. Gives (C, H, W)."""
    height, width = size
    if channels == 1 and image.mode == "RGB":
        image = image.convert("L")
    if image.size != (width, height):
        # Crops start on whole pixels of the result, so that an image of the right height is never blurred.
        row, column, have, want = _corner(image, size, place)
        top, left = row * have / want, column * have / want
        right, bottom = min(left + width * have / want, image.width), min(top + height * have / want, image.height)
        image = image.resize((width, height), Image.Resampling.BILINEAR, (left, top, right, bottom))
    values = np.asarray(image, dtype=np.float32).reshape(height, width, -1).transpose(2, 0, 1) / 127.5 - 1
    values = values[..., ::-1] if flip else values
    return values if len(values) == channels else np.broadcast_to(values, (channels, height, width))


@dataclass(frozen=True)
class ImageFormat:
    """How a run turns records into numbers. `size` is (height, width); with buckets, only its area counts."""

    size: tuple[int, int]
    channels: int
    bit_depth: int = 16
    verbatim: bool = False
    bucket_multiple: int | None = None
    encoded: ClassVar[bool] = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, *self.size

    def size_for(self, image: tuple[int, int]) -> tuple[int, int]:
        """The (height, width) that an image of this (width, height) gets."""
        return bucket_of(image, self.size, self.bucket_multiple) if self.bucket_multiple else self.size

    def example(self, record: Record, place: float = 0.5, flip: bool = False) -> tuple[np.ndarray, Frame]:
        image = decode(record, self.bit_depth, self.verbatim)
        size = self.size_for(image.size)
        top, left = _corner(image, size, place)[:2]
        left = _corner(image, size, 1.0)[1] - left if flip else left
        return cropped(image, size, self.channels, place, flip), (image.height, image.width, top, left, *size)

    def centred(self, records: Sequence[Record]) -> Tensor:
        return torch.from_numpy(np.stack([self.example(record)[0] for record in records]))
