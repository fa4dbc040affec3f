"""The learned schedule on points that are far thinner than they are wide, which cosine does not suit.

python benchmarks/points.py
"""

import emoji_font
import numpy as np
import torch
from common import CACHE, RESULTS, print_table, write_result
from diffusers.models.embeddings import get_timestep_embedding
from PIL import Image, ImageDraw, ImageFont
from skimage.measure import find_contours
from torch import nn

import diffusers_schedules as ds

STEPS, BATCH, SAMPLES, SEEDS = 1000, 256, 4000, (0, 1)
RECIPES = {
    "defaults": {},
    "cosine with learned's weight": {"callback": "sigmoid:gamma=500"},
    "learned": {"scheduler": "learned"},
}


class Net(nn.Sequential):
    def __init__(self, size, width=128):
        hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.SiLU())]
        super().__init__(nn.Linear(size + 32, width), nn.SiLU(), *hidden, nn.Linear(width, size))

    def forward(self, sample, timesteps):
        return super().forward(torch.cat([sample, get_timestep_embedding(timesteps / 4, 32)], 1))


def palette():
    """The colours of the pixels of eight emoji: flat fills, and the lines that edges draw between them."""
    pixels = emoji_font.glyphs()[:8].reshape(-1, 3)
    return torch.tensor(pixels[pixels.min(1) < 255]) / 127.5 - 1


def outline():
    """Points on the outline of an ampersand."""
    canvas = Image.new("L", (2000, 2000))
    ImageDraw.Draw(canvas).text((1000, 1000), "&", 255, ImageFont.load_default(2000), "mm")
    return torch.tensor(np.concatenate(find_contours(np.asarray(canvas), 127))).float() / 1000 - 1


def distance(points, settings, seed):
    """The mean distance from a sample to the nearest held-out point, plus the same the other way (Chamfer)."""
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))
    real, data = points[order[:SAMPLES]], points[order[SAMPLES:]]
    if settings is None:
        made = data[:SAMPLES]
    else:
        torch.manual_seed(seed)
        net, run = Net(points.shape[1]), {"output_dir": CACHE / "points", "overwrite_output_dir": True, "seed": seed}
        folder = ds.train(model=net, data=data, max_train_steps=STEPS, train_batch_size=BATCH, **run, **settings)
        noise = torch.randn(real.shape, generator=torch.Generator().manual_seed(2027))
        made = ds.sample(net, ds.LogSNRScheduler.from_pretrained(folder / "scheduler"), noise, 20).value
    gaps = torch.cdist(made.double(), real.double())
    return (gaps.amin(1).mean() + gaps.amin(0).mean()).item()


def main():
    results = {}
    for make in (palette, outline):
        points = make()
        runs = {name: [distance(points, settings, seed) for seed in SEEDS] for name, settings in RECIPES.items()}
        results[make.__name__] = {"real points": [distance(points, None, 0)], **runs}
    write_result(RESULTS / "points.json", results)
    rows = [[data, name, *values] for data, runs in results.items() for name, values in runs.items()]
    print_table(["data", "recipe", *(f"seed {seed}" for seed in SEEDS)], rows)


if __name__ == "__main__":
    main()
