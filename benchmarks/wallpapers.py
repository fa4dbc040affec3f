"""Crops of colour photographs, and the Fréchet distance in a pretrained ResNet's texture features."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import torch
from common import DEVICE
from PIL import Image
from transformers import ResNetModel

from diffusers_schedules.evaluation.distances import colour_errors, frechet_distance

# Where Debian's lomiri-wallpapers-16.04 puts its photographs, which are by these people.
FOLDER = Path(os.environ.get("WALLPAPERS", "/usr/share/backgrounds"))
AUTHORS = ("Aitzol", "Sander", "Bolly", "freespace", "Jakkub", "Peter", "Clements", "Abhishek")
PHOTOGRAPHS = 15
# The longest side of a photograph and the least side of a crop, for small crops and for large ones.
SMALL, LARGE = (768, 128), (2048, 512)
IMAGENET_MEAN, IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


@cache
def photographs(longest_side):
    paths = sorted(path for author in AUTHORS for path in FOLDER.glob(f"*_by_{author}*.jpg"))
    if len(paths) != PHOTOGRAPHS:
        raise SystemExit("Install Debian's lomiri-wallpapers-16.04, or set WALLPAPERS to its folder.")
    images = [Image.open(path) for path in paths]
    for image in images:
        image.thumbnail((longest_side, longest_side))
    return images


def crops(count, side, seed, tone=None):
    """Squares of once to twice the least side, reduced to `side`, as uint8 (N, side, side, 3).

    A `tone` of "dark" or "bright" takes that fifth of five times as many.
    """
    if tone:
        many = crops(5 * count, side, seed)
        order = many.mean((1, 2, 3)).argsort()
        return many[np.sort(order[:count] if tone == "dark" else order[-count:])]
    random, found = np.random.default_rng(seed), []
    longest, least = SMALL if side <= SMALL[1] else LARGE
    for _ in range(count):
        photograph, size = photographs(longest)[random.integers(PHOTOGRAPHS)], random.integers(least, 2 * least + 1)
        left, top = (random.integers(edge - size) for edge in photograph.size)
        found.append(photograph.resize((side, side), Image.Resampling.BICUBIC, (left, top, left + size, top + size)))
    return np.stack(found)


def to_tensor(images):
    return torch.tensor(images).movedim(3, 1) / 127.5 - 1


def grain(images):
    """The deviation of white noise, in levels of 255, from the median diagonal Haar detail (Donoho 1994)."""
    detail = images[..., ::2, ::2] - images[..., 1::2, ::2] - images[..., ::2, 1::2] + images[..., 1::2, 1::2]
    return (detail / 2).abs().median().item() / 0.6745 * 127.5


class Judge:
    """Scores images on [-1, 1] against `real` ones. The network's last stage is left out: crops show few objects."""

    def __init__(self, real):
        self.net = ResNetModel.from_pretrained("microsoft/resnet-18").eval().to(DEVICE)
        self.real, self.real_features = real, torch.cat([self.features(part) for part in real.split(50)])

    @torch.no_grad()
    def features(self, images):
        images = torch.nn.functional.interpolate(images, max(64, images.shape[-1]), mode="bilinear")
        hidden, means = self.net.embedder((((images + 1) / 2 - IMAGENET_MEAN) / IMAGENET_STD).to(DEVICE)), []
        for stage in self.net.encoder.stages[:3]:
            hidden = stage(hidden)
            means.append(hidden.mean((2, 3)).cpu())
        return torch.cat(means, 1)

    def __call__(self, images):
        images = images.cpu().clamp(-1, 1)
        distance = frechet_distance(torch.cat([self.features(part) for part in images.split(50)]), self.real_features)
        return {"distance": distance, "grain": grain(images), **colour_errors(images, self.real)}
