"""Crops of the colour photographs that scikit-image ships, and the Fréchet distance in DINOv2 features."""

import os

import numpy as np
import torch
from common import CACHE, DEVICE
from PIL import Image
from skimage import data

from diffusers_schedules.evaluation.distances import frechet_distance
from diffusers_schedules.evaluation.evaluate import FEATURE_MODEL, Features, to_images

NAMES = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry")


def crops(count, side, seed):
    """Squares of 128 to 256 pixels, resized to `side`."""
    random, photographs = np.random.default_rng(seed), [Image.fromarray(getattr(data, name)()) for name in NAMES]
    for _ in range(count):
        photograph, size = photographs[random.integers(len(NAMES))], random.integers(128, 257)
        left, top = (random.integers(edge - size) for edge in photograph.size)
        yield photograph.resize((side, side), Image.Resampling.BICUBIC, (left, top, left + size, top + size))


class QuickFeatures:
    """DINOv2's features of small images, which it sees at 112 px, to be quick."""

    def __init__(self):
        self.features = Features(os.environ.get("FEATURE_MODEL", FEATURE_MODEL), DEVICE)
        self.features.processor.do_resize = self.features.processor.do_center_crop = False

    def __call__(self, images):
        images = [image.resize((112, 112), Image.Resampling.BICUBIC) for image in images]
        return torch.cat([self.features(images[start : start + 50]) for start in range(0, len(images), 50)])


class Judge:
    """Scores images against 1,000 crops that training never drew."""

    def __init__(self, side):
        self.encode, path = QuickFeatures(), CACHE / f"photographs-{side}.pt"
        self.real = torch.load(path) if path.exists() else self.encode(list(crops(1000, side, seed=1)))
        if not path.exists():
            torch.save(self.real, path)

    def __call__(self, images):
        return frechet_distance(self.encode(to_images(images)), self.real)
