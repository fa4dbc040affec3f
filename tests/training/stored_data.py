"""The images that tests/stored/1/run was trained on. They hold all that format 1 read in a way of its own."""

import numpy as np
from PIL import Image
from profiles import DISPLAY_P3, rgb_profile


def write_images(folder):
    random, profile = np.random.default_rng(0), rgb_profile(DISPLAY_P3)
    for name in ("train", "test", "cafe\u0301"):
        (folder / name).mkdir(parents=True)
    for index in range(1000):
        Image.fromarray(random.integers(0, 4096, (4, 6), dtype=np.uint16)).save(folder / f"train/{index}.png")
        colour = Image.fromarray(random.integers(0, 256, (7, 5, 3), dtype=np.uint8))
        colour.save(folder / ("test" if index % 2 else "cafe\u0301") / f"{index}.png", icc_profile=profile)
    (folder / "train/raw.nef").write_bytes(b"raw")
