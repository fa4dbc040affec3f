"""Contact sheets."""

import math

from diffusers.utils import make_image_grid
from PIL import Image

SMALLEST_TILE = 96


def contact_sheet(images: list[Image.Image], columns: int | None = None) -> Image.Image:
    """A grid, in which small images are enlarged without smoothing."""
    columns = columns or math.ceil(math.sqrt(len(images)))
    rows = math.ceil(len(images) / columns)
    blanks = [Image.new("RGB", images[0].size, "white")] * (rows * columns - len(images))
    sheet = make_image_grid([*images, *blanks], rows, columns)
    zoom = max(1, SMALLEST_TILE // images[0].width)
    return sheet.resize((sheet.width * zoom, sheet.height * zoom), Image.Resampling.NEAREST)
