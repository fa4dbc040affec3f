"""Embedded colour profiles, applied so that every image is sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

MODES = {"GRAY": "L", "RGB": "RGB", "CMYK": "CMYK"}
LEVELS = np.arange(256, dtype=np.uint8)


@lru_cache(maxsize=32)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that changes nothing, such as the sRGB one that most files carry."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (mode := MODES.get(source.profile.xcolor_space.strip())) is None:
            return None
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError) as error:
        raise ValueError(f"its colour profile is damaged ({error})") from None
    probe = Image.fromarray(np.stack(np.meshgrid(*[LEVELS[::15]] * 3), -1).reshape(1, -1, 3)).convert(mode)
    change = np.asarray(transform.apply(probe), dtype=int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Grey stays grey, and "F" is grey on 0 … 255. A profile for other channels is ignored, as viewers ignore it."""
    transform = _transform(profile) if profile else None
    if transform is None:
        return image
    if image.mode in ("L", "F") and transform.input_mode != "CMYK":
        ramp = Image.fromarray(LEVELS[None]).convert(transform.input_mode)
        curve = np.asarray(transform.apply(ramp).convert("L"))[0]
        if image.mode == "L":
            return image.point(curve.tolist())
        return Image.fromarray(np.interp(np.asarray(image), LEVELS, curve).astype(np.float32))
    return transform.apply(image) if image.mode == transform.input_mode else image
