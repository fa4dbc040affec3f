"""Quality against training steps and time. Each run's result is kept in results/training, and never repeated.

python benchmarks/training.py [PATTERN ...]      runs what is missing and matches, such as 'fashion/defaults/*'
"""

import argparse
import fnmatch
import json
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import clip_art
import datasets
import diffusers
import emoji_font
import fashion
import numpy as np
import torch
import wallpapers
from common import CACHE, DEVICE, RESULTS, print_table, write_result
from diffusers.utils import make_image_grid
from filelock import FileLock, Timeout
from PIL import Image
from stock_loop import StockRun

import diffusers_schedules as ds
from diffusers_schedules.evaluation.evaluate import to_images
from diffusers_schedules.training.trainer import Trainer
from diffusers_schedules.training.unets import unet_config

PRECISION, WORKERS = ("bf16", 2) if DEVICE == "cuda" else ("no", 0)
SAMPLING_STEPS, LAYOUT_SIDE = 20, 32
# Briefly trained epsilon models need clipping. Each kind of data gets the better of two samplers, and its calls.
FOR_GREY = {"solver": "dpm-solver++", "clip_sample": True}, SAMPLING_STEPS
FOR_COLOUR = {"solver": "ddpm", "grid": "schedule", "clip_sample": True}, 50


class Task(NamedTuple):
    side: int
    channels: int
    batch_size: int
    widths: tuple
    samples: int
    calls: int = SAMPLING_STEPS


SMALL = (16, 32, 64)
TASKS = {
    "fashion": Task(28, 1, 64, SMALL, 1000),
    **dict.fromkeys(("colour", "dark", "bright"), Task(32, 3, 16, SMALL, 500)),
    "emoji": Task(128, 3, 4, (*SMALL, 64, 64), 100),
    **dict.fromkeys(("drawings", "photographs"), Task(512, 3, 2, (8, 8, *SMALL, 64, 64), 48, 12)),
}
# Settings of our trainer. "stock-LR" runs in the stock loop instead.
RECIPES = {
    "defaults": {},
    "min-snr": {"baseline": False, "callback": "min-snr", "lr_scheduler": "linear"},
    "ve": {"scheduler": "ve-geometric"},
    "learned": {"scheduler": "learned"},
    "plain-cosine": {"log_snr_shift": 0.0},
}
# (task, recipe, steps, seeds). Every budget is a run of its own, with its own complete learning-rate decay.
RUNS = [
    *((task, "real-images", 0, (0,)) for task in TASKS),
    ("fashion", "stock-0.005", 2000, (0, 1)),
    ("fashion", "stock-0.01", 2000, (0,)),
    ("fashion", "stock-0.005", 250, (0,)),
    *(("fashion", "defaults", steps, (0, 1)) for steps in (200, 250)),
    *(("fashion", name, 250, (0, 1)) for name in ("ve", "learned")),
    # The model of sampling.py, which stock schedulers must be able to sample.
    ("fashion", "min-snr", 500, (0,)),
    *(("colour", f"stock-{rate}", 2000, (0,)) for rate in (0.001, 0.01)),
    ("colour", "stock-0.003", 2000, (0, 1)),
    *(("colour", "defaults", steps, (0, 1)) for steps in (200, 400)),
    *(("colour", name, 400, (0, 1)) for name in ("ve", "learned")),
    *((task, "defaults", 400, (0,)) for task in ("dark", "bright")),
    *(("emoji", name, 250, (0,)) for name in ("plain-cosine", "defaults")),
    *((task, name, 400, (0,)) for task in ("drawings", "photographs") for name in ("plain-cosine", "defaults")),
]


@cache
def images_of(task, split):
    """uint8 images. The "test" crops are other crops of the same photographs."""
    if task == "fashion":
        return fashion.load("train")[0]
    if task == "emoji":
        every = emoji_font.glyphs()
        return every[::4] if split == "test" else np.delete(every, slice(None, None, 4), 0)
    if task == "drawings":
        return clip_art.drawings(TASKS[task].side, slice(200) if split == "test" else slice(200, 1200))
    if task == "photographs":
        return wallpapers.crops(200 if split == "test" else 1000, TASKS[task].side, int(split == "test"))
    count, seed = (2000, 1) if split == "test" else (16000, 0)
    return wallpapers.crops(count, TASKS[task].side, seed, None if task == "colour" else task)


@cache
def dataset_file(task):
    path = CACHE / f"{task}-train.parquet"
    if not path.exists():
        datasets.Dataset.from_dict({"image": list(map(Image.fromarray, images_of(task, "train")))}).to_parquet(path)
    return str(path)


def config_of(task):
    return unet_config("small", TASKS[task].side, TASKS[task].channels) | {
        "block_out_channels": TASKS[task].widths,
        "down_block_types": ["DownBlock2D"] * len(TASKS[task].widths),
        "up_block_types": ["UpBlock2D"] * len(TASKS[task].widths),
    }


def train_stock(folder, task, recipe, steps, seed):
    torch.manual_seed(seed)
    dataset = datasets.Dataset.from_parquet(dataset_file(task))
    rate = float(recipe.rpartition("-")[2])
    run = StockRun(config_of(task), dataset, TASKS[task].batch_size, steps, rate, PRECISION, WORKERS)
    start = time.perf_counter()
    for _ in range(steps):
        run.step()
    seconds = time.perf_counter() - start
    run.ema.copy_to(run.unet.parameters())
    diffusers.DDPMPipeline(run.unet, ds.LogSNRScheduler.from_config(run.scheduler.config)).save_pretrained(folder)
    return seconds


def train_ours(folder, task, recipe, steps, seed):
    with tempfile.TemporaryDirectory() as config:
        diffusers.UNet2DModel.from_config(config_of(task)).save_config(config)
        settings = ds.TrainingSettings(
            dataset_name=dataset_file(task),
            model_config_name_or_path=config,
            train_batch_size=TASKS[task].batch_size,
            max_train_steps=steps,
            seed=seed,
            mixed_precision=PRECISION,
            dataloader_num_workers=WORKERS,
            check_images=False,
            checkpointing_steps=steps,
            eval_batch_size=0,
            output_dir=str(folder),
            overwrite_output_dir=True,
            **RECIPES[recipe],
        )
        trainer = Trainer(settings)
    start = time.perf_counter()
    trainer.run()
    return time.perf_counter() - start


@cache
def judge_of(task):
    if task == "fashion":
        judge = fashion.Judge("t10k", DEVICE)
        return lambda images: {"distance": judge(images)}
    real, reduced = wallpapers.to_tensor(images_of(task, "test")), torch.nn.AdaptiveAvgPool2d(LAYOUT_SIDE)
    if TASKS[task].side == LAYOUT_SIDE:
        return wallpapers.Judge(real)
    whole, layout = wallpapers.Judge(real), wallpapers.Judge(reduced(real))
    return lambda images: whole(images) | {"layout_distance": layout(reduced(images.clamp(-1, 1)))["distance"]}


def samples(task, unet, scheduler):
    side, channels, batch_size, _, count, calls = TASKS[task]
    noise = torch.randn(count, channels, side, side, generator=torch.Generator().manual_seed(2027)).to(DEVICE)
    if scheduler.prediction.prediction_type == "epsilon":
        options, calls = FOR_GREY if channels == 1 else FOR_COLOUR
        scheduler = ds.LogSNRScheduler.from_config(scheduler.config, **options)
    unet.to(memory_format=torch.channels_last)
    return torch.cat([ds.sample(unet, scheduler, batch, calls).value for batch in noise.split(batch_size)])


def measure(task, recipe, steps, seed):
    result = {"task": task, "recipe": recipe, "steps": steps, "seed": seed}
    if recipe == "real-images":
        real = images_of(task, "train")[: TASKS[task].samples]
        return result | judge_of(task)((fashion if task == "fashion" else wallpapers).to_tensor(real))
    folder = CACHE / "runs" / f"{task}-{recipe}-{steps}-{seed}"
    if not (timing := folder / "seconds").exists():
        timing.write_text(str((train_ours if recipe in RECIPES else train_stock)(folder, task, recipe, steps, seed)))
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder).to(DEVICE)
    images = samples(task, pipe.unet, pipe.scheduler)
    make_image_grid(to_images(images[:32]), 4, 8).save(folder / "benchmark.png")
    shift = pipe.scheduler.schedule.log_snr_shift
    return result | {"seconds": float(timing.read_text()), "log_snr_shift": shift} | judge_of(task)(images)


def report():
    groups = defaultdict(list)
    for path in sorted((RESULTS / "training").glob("*.json")):
        result = json.loads(path.read_text())
        groups[result["task"], result["recipe"], result["steps"]].append(result)
    measures = ("distance", "layout_distance", "grain", "mean_colour_gap", "colour_spread_ratio", "seconds")
    rows = [
        [*key, *(", ".join(str(np.round(run[m], 2)) for run in runs if m in run) for m in measures)]
        for key, runs in sorted(groups.items())
    ]
    print_table(["task", "recipe", "steps", *measures], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="task/recipe/steps/seed, with wildcards")
    CACHE.mkdir(exist_ok=True)
    for pattern in parser.parse_args().patterns:
        for run in [(*key, seed) for *key, seeds in RUNS for seed in seeds]:
            path = RESULTS / "training" / ("-".join(map(str, run)) + ".json")
            if fnmatch.fnmatch("/".join(map(str, run)), pattern) and not path.exists():
                # The lock lets several copies of this script share the runs.
                with suppress(Timeout), FileLock(CACHE / f"{path.stem}.lock", timeout=0):
                    write_result(path, measure(*run))
    report()


if __name__ == "__main__":
    main()
