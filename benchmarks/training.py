"""Quality against training steps and time. Each run's result is kept in results/training, and never repeated.

python benchmarks/training.py [PATTERN ...]      runs what is missing and matches, such as 'fashion/defaults/*'
"""

import argparse
import fnmatch
import json
import math
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import datasets
import diffusers
import fashion
import numpy as np
import photographs
import torch
from common import CACHE, DEVICE, PICTURES, RESULTS, print_table, write_result
from filelock import FileLock, Timeout
from matplotlib.figure import Figure
from PIL import Image
from stock_loop import StockRun

import diffusers_schedules as ds
from diffusers_schedules.training.trainer import Trainer
from diffusers_schedules.training.unets import unet_config

PRECISION, WORKERS = ("bf16", 2) if DEVICE == "cuda" else ("no", 0)
SAMPLING_STEPS = 20
# Briefly trained epsilon models need clipping, and do better with this solver than with DDPM's.
CLIPPED = {"solver": "dpm-solver++", "clip_sample": True}


class Task(NamedTuple):
    side: int
    channels: int
    batch_size: int
    widths: tuple
    samples: int


TASKS = {
    "fashion": Task(28, 1, 64, (16, 32, 64), 1000),
    "colour": Task(16, 3, 16, (32, 64, 128), 500),
    "colour-64": Task(64, 3, 16, (16, 32, 64, 64), 250),
}
# Settings of our trainer. "stock-LR" and "schedule-and-loss-LR" run in the stock loop instead.
RECIPES = {
    "defaults": {},
    "optimiser-only": {"ddpm_beta_schedule": "linear", "callback": "none", "noise_sampler": "independent"},
    "ve": {"scheduler": "ve-geometric"},
    "bound-fixed": {"callback": "variational-bound"},
    "bound-learned": {"callback": "variational-bound", "scheduler": "learned"},
    "plain-cosine": {"base_resolution": 64},
}
PLOTTED = ("stock-0.005", "defaults", "optimiser-only", "schedule-and-loss-0.005")
# (task, recipe, steps, seeds). Every budget is a run of its own, with its own complete learning-rate decay.
RUNS = [
    *((task, "real-images", 0, (0,)) for task in TASKS),
    ("fashion", "stock-0.005", 2000, (0, 1)),
    ("fashion", "stock-0.01", 2000, (0,)),
    *(("fashion", "defaults", steps, (0, 1)) for steps in (250, 300, 500)),
    ("fashion", "defaults", 2000, (0,)),
    *(("fashion", name, 250, (0,)) for name in ("stock-0.005", "optimiser-only", "schedule-and-loss-0.005")),
    *(("fashion", name, 250, (0,)) for name in ("ve", "bound-fixed", "bound-learned")),
    *(("colour", f"stock-{rate}", 2000, (0,)) for rate in (0.001, 0.003, 0.008)),
    ("colour", "defaults", 500, (0,)),
    *(("colour-64", name, 300, (0,)) for name in ("plain-cosine", "defaults")),
]


@cache
def dataset_file(task):
    path = CACHE / f"{task}.parquet"
    if not path.exists():
        pictures = (
            map(Image.fromarray, fashion.load("train")[0])
            if task == "fashion"
            else photographs.crops(16000, TASKS[task].side, 0)
        )
        datasets.Dataset.from_dict({"image": list(pictures)}).to_parquet(path)
    return str(path)


def config_of(task):
    return unet_config("small", TASKS[task].side, TASKS[task].channels) | {
        "block_out_channels": TASKS[task].widths,
        "down_block_types": ["DownBlock2D"] * len(TASKS[task].widths),
        "up_block_types": ["UpBlock2D"] * len(TASKS[task].widths),
    }


def train_stock(folder, task, recipe, steps, seed):
    torch.manual_seed(seed)
    ours = ds.ShiftedCosineScheduler() if recipe.startswith("schedule-and-loss") else None
    dataset = datasets.Dataset.from_parquet(dataset_file(task))
    objective, rate = ours and ds.DiffusionLoss(ours, ["min-snr"]), float(recipe.rpartition("-")[2])
    run = StockRun(config_of(task), dataset, TASKS[task].batch_size, steps, rate, PRECISION, objective, WORKERS)
    start = time.perf_counter()
    for _ in range(steps):
        run.step()
    seconds = time.perf_counter() - start
    run.ema.copy_to(run.unet.parameters())
    diffusers.DDPMPipeline(run.unet, ours or ds.LogSNRScheduler.from_config(run.scheduler.config)).save_pretrained(
        folder
    )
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


def judge(task, images):
    return (fashion.Judge("t10k", DEVICE) if task == "fashion" else photographs.Judge(TASKS[task].side))(images)


def floor(task):
    """What as many training images score as there are samples."""
    images = datasets.Dataset.from_parquet(dataset_file(task))[: TASKS[task].samples]["image"]
    return judge(task, torch.tensor(np.stack([np.atleast_3d(image) for image in images])).movedim(3, 1) / 127.5 - 1)


def distance(task, unet, scheduler):
    side, channels, _, _, samples = TASKS[task]
    noise = torch.randn(samples, channels, side, side, generator=torch.Generator().manual_seed(2027)).to(DEVICE)
    if scheduler.prediction.prediction_type == "epsilon":
        scheduler = ds.LogSNRScheduler.from_config(scheduler.config, **CLIPPED)
    return judge(
        task, torch.cat([ds.sample(unet, scheduler, batch, SAMPLING_STEPS).value for batch in noise.split(50)])
    )


@torch.no_grad()
def bound_statistics(unet, scheduler):
    """Bits per dimension of the variational bound on test images, and the variance of its one-image estimate."""
    objective = ds.DiffusionLoss(scheduler, ["variational-bound"]).to(DEVICE).eval()
    images, generator = fashion.to_tensor(fashion.load("t10k")[0][:1024]).to(DEVICE), torch.Generator().manual_seed(0)
    quantiles = (torch.arange(len(images))[:, None] + 0.5) / len(images)
    bits = torch.stack([objective(unet, x[None], quantiles=q, generator=generator) for x, q in zip(images, quantiles)])
    return {"bits_per_dim": bits.mean().item() / math.log(2), "variance": bits.var().item() / math.log(2) ** 2}


def measure(task, recipe, steps, seed):
    result = {"task": task, "recipe": recipe, "steps": steps, "seed": seed}
    if recipe == "real-images":
        return result | {"distance": floor(task)}
    folder = CACHE / "runs" / f"{task}-{recipe}-{steps}-{seed}"
    if not (timing := folder / "seconds").exists():
        timing.write_text(str((train_ours if recipe in RECIPES else train_stock)(folder, task, recipe, steps, seed)))
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder).to(DEVICE)
    result["seconds"] = float(timing.read_text())
    if "bound" in recipe:
        return result | bound_statistics(pipe.unet, pipe.scheduler)
    return result | {"distance": distance(task, pipe.unet, pipe.scheduler)}


def report():
    groups = defaultdict(list)
    for path in sorted((RESULTS / "training").glob("*.json")):
        result = json.loads(path.read_text())
        groups[result["task"], result["recipe"], result["steps"]].append(result)
    measures = ("distance", "bits_per_dim", "variance", "seconds")
    rows = [
        [*key, *(", ".join(f"{r[m]:.4g}" for r in runs if m in r) for m in measures)]
        for key, runs in sorted(groups.items())
    ]
    print_table(["task", "recipe", "steps", *measures], rows)
    curves = defaultdict(list)
    for (task, recipe, _), runs in sorted(groups.items()):
        if task == "fashion" and recipe in PLOTTED:
            distance, seconds = np.mean([run["distance"] for run in runs]), np.mean([run["seconds"] for run in runs])
            curves[recipe].append({"steps": runs[0]["steps"], "distance": distance, "seconds": seconds})
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, key in zip(figure.subplots(1, 2), ("steps", "seconds")):
        for recipe, points in curves.items():
            axes.loglog([point[key] for point in points], [point["distance"] for point in points], "o-", label=recipe)
        axes.set(xlabel=f"training {key}", ylabel="Fréchet distance on Fashion-MNIST")
        axes.set_xticks([], minor=True)
        axes.set_xticks([250, 500, 1000, 2000], labels=[250, 500, 1000, 2000])
        axes.grid(alpha=0.3, which="both")
    axes.legend()
    PICTURES.mkdir(exist_ok=True)
    figure.savefig(PICTURES / "training.png", dpi=100)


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
