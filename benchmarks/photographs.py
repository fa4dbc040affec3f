"""The colour photographs that scikit-image ships, and DINOv2's features of small images."""

import os

import torch
from common import DEVICE
from PIL import Image

from diffusers_schedules.evaluation.evaluate import FEATURE_MODEL, Features

NAMES = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry")


class QuickFeatures:
    """DINOv2's features of small images, which it sees at 112 px, to be quick."""

    def __init__(self):
        self.features = Features(os.environ.get("FEATURE_MODEL", FEATURE_MODEL), DEVICE)
        self.features.processor.do_resize = self.features.processor.do_center_crop = False

    def __call__(self, images):
        images = [image.resize((112, 112), Image.Resampling.BICUBIC) for image in images]
        return torch.cat([self.features(images[start : start + 50]) for start in range(0, len(images), 50)])
