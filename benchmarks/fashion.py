"""All of Fashion-MNIST, and the Fréchet distance in the features of a small classifier trained on it."""

import gzip
import os
from pathlib import Path

import numpy as np
import torch
from common import CACHE
from torch import nn

from diffusers_schedules.evaluation.distances import frechet_distance

# Where Debian's dataset-fashion-mnist puts the four idx files.
FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load(split):
    """uint8 images (N, 28, 28) and labels of "train" or "t10k"."""
    images = np.frombuffer(gzip.decompress((FOLDER / f"{split}-images-idx3-ubyte.gz").read_bytes()), np.uint8, -1, 16)
    labels = np.frombuffer(gzip.decompress((FOLDER / f"{split}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, -1, 8)
    return images.reshape(-1, 28, 28), labels


def to_tensor(images):
    return torch.tensor(images)[:, None] / 127.5 - 1


def classifier():
    """Trained once, for two epochs, and cached."""
    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 49, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    path = CACHE / "classifier.pt"
    if not path.exists():
        images, labels = load("train")
        optimizer = torch.optim.Adam(net.parameters(), 1e-3)
        for batch in torch.cat([torch.randperm(len(images)) for _ in range(2)]).split(128):
            logits = net(to_tensor(images[batch]))
            nn.functional.cross_entropy(logits, torch.tensor(labels[batch]).long()).backward()
            optimizer.step()
            optimizer.zero_grad()
        CACHE.mkdir(exist_ok=True)
        torch.save(net.state_dict(), path)
    net.load_state_dict(torch.load(path))
    return net.eval().requires_grad_(False)


class Judge:
    """Scores images on [-1, 1] against 10,000 real ones: the test set to report, the training set to choose."""

    def __init__(self, split, device):
        self.net, self.device = classifier()[:-1].to(device), device
        self.real = self.features(to_tensor(load(split)[0][:10_000]))

    def features(self, images):
        return torch.cat([self.net(part.to(self.device).float().clamp(-1, 1)).cpu() for part in images.split(500)])

    def __call__(self, images):
        return frechet_distance(self.features(images), self.real)
