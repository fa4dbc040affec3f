"""Google's Noto Color Emoji (SIL Open Font License), whose pictures are drawn at 128 px."""

import os

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# Where Debian's fonts-noto-color-emoji puts it.
FONT = os.environ.get("EMOJI_FONT", "/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf")
CODES = range(0x1F300, 0x1FB00)


def glyphs():
    """Each single emoji on white, as uint8 (N, 128, 128, 3), in a fixed random order."""
    font, found = ImageFont.truetype(FONT, 109), []
    for code in CODES:
        canvas = Image.new("RGB", (128, 128), "white")
        ImageDraw.Draw(canvas).text((-4, 0), chr(code), font=font, embedded_color=True)
        if np.asarray(canvas).min() < 255:
            found.append(np.asarray(canvas))
    return np.random.default_rng(0).permutation(np.stack(found))
