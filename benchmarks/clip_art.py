"""The larger drawings of the Open Clip Art Library, which are in the public domain."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from diffusers_schedules.training.images import flattened

# Where Debian's openclipart-png puts them.
FOLDER = Path(os.environ.get("CLIP_ART", "/usr/share/openclipart/png"))
# A few drawings have hundreds of millions of pixels.
LONGEST_SIDE = 4096
Image.MAX_IMAGE_PIXELS = None


def drawings(side, chosen):
    """A slice of those that need no enlarging, in a fixed random order, on white, as uint8 (N, side, side, 3)."""
    paths = sorted(path for path in FOLDER.rglob("*.png") if not path.is_symlink())
    large = [path for path in paths if side <= max(Image.open(path).size) <= LONGEST_SIDE]
    if not large:
        raise SystemExit("Install Debian's openclipart-png, or set CLIP_ART to its folder.")
    images = (
        flattened(Image.open(path)).convert("RGB") for path in np.random.default_rng(0).permutation(large)[chosen]
    )
    return np.stack([ImageOps.pad(image, (side, side), color="white") for image in images])
