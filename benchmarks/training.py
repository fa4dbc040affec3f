"""Quality against training steps and time. Each run's result is kept in results/training, and never repeated.

python benchmarks/training.py [PATTERN ...]      runs what is missing and matches, such as 'fashion/defaults/*'
"""

import argparse
import fnmatch
import json
import shutil
import time
from collections import defaultdict
from functools import cache

import datasets
import diffusers
import fashion
import numpy as np
import photographs
import torch
from common import CACHE, DEVICE, PICTURES, RESULTS, print_table, write_result
from matplotlib.figure import Figure
from PIL import Image
from stock_loop import StockRun

import diffusers_schedules as ds
from diffusers_schedules.training.trainer import Trainer
from diffusers_schedules.training.unets import unet_config

PRECISION = "bf16" if DEVICE == "cuda" else "no"
SAMPLES, SAMPLING_STEPS = 1000, 16
# name: (side, channels, batch size, widths)
TASKS = {
    "fashion": (28, 1, 64, (16, 32, 64)),
    "colour": (32, 3, 16, (32, 64, 96)),
    "colour-64": (64, 3, 16, (16, 32, 64, 64)),
    "colour-128": (128, 3, 16, (32, 32, 64, 64, 128)),
}
LINEAR_EPSILON = {"ddpm_beta_schedule": "linear", "callback": "none", "noise_sampler": "independent"}
# Settings of our trainer. "stock-LR" and "schedule-and-loss-LR" run in the stock loop instead.
RECIPES = {
    "defaults": {},
    "optimiser-only": LINEAR_EPSILON,
    "ve": {"scheduler": "ve-geometric"},
    "learned": {"scheduler": "learned"},
    "bound-fixed": {"callback": "variational-bound"},
    "bound-learned": {"callback": "variational-bound", "scheduler": "learned"},
    "plain-cosine": {"scheduler": "log-snr", "schedule": "shifted-cosine", "base_resolution": "side"},
    "shifted-cosine": {"base_resolution": 32},
}
# (task, recipe, steps, seeds). Every budget is a run of its own, with its own complete learning-rate decay.
RUNS = [
    *(("fashion", f"stock-{rate}", 2000, (0, 1)) for rate in (2e-3, 5e-3)),
    *(("fashion", "defaults", steps, (0, 1)) for steps in (250, 500)),
    ("fashion", "defaults", 2000, (0,)),
    *(("fashion", name, 250, (0,)) for name in ("optimiser-only", "schedule-and-loss-0.005", "stock-0.005")),
    *(("fashion", name, 250, (0,)) for name in ("ve", "learned", "bound-fixed", "bound-learned")),
    ("colour", "stock-0.002", 2000, (0,)),
    *(("colour", "defaults", steps, (0,)) for steps in (250, 500)),
    *(("colour-64", name, 250, (0,)) for name in ("plain-cosine", "shifted-cosine")),
]


@cache
def dataset_file(task):
    path = CACHE / f"{task}.parquet"
    if not path.exists():
        pictures = (
            map(Image.fromarray, fashion.load("train")[0])
            if task == "fashion"
            else photographs.crops(8000, TASKS[task][0], 0)
        )
        datasets.Dataset.from_dict({"image": list(pictures)}).to_parquet(path)
    return str(path)


def config_of(task):
    side, channels, _, widths = TASKS[task]
    return unet_config("small", side, channels) | {"block_out_channels": widths}


def train_stock(task, recipe, steps, seed):
    torch.manual_seed(seed)
    ours = ds.ShiftedCosineScheduler() if recipe.startswith("schedule-and-loss") else None
    dataset = datasets.Dataset.from_parquet(dataset_file(task))
    objective, rate = ours and ds.DiffusionLoss(ours, ["min-snr"]), float(recipe.rpartition("-")[2])
    run = StockRun(config_of(task), dataset, TASKS[task][2], steps, rate, PRECISION, objective)
    start = time.perf_counter()
    for _ in range(steps):
        run.step()
    seconds = time.perf_counter() - start
    run.ema.copy_to(run.unet.parameters())
    return run.unet.eval(), ours or ds.LogSNRScheduler.from_config(run.scheduler.config), seconds


def train_ours(task, recipe, steps, seed):
    folder = CACHE / "runs" / f"{task}-{recipe}-{steps}-{seed}"
    diffusers.UNet2DModel.from_config(config_of(task)).save_config(config := folder.with_name(folder.name + "-unet"))
    settings = {name: TASKS[task][0] if value == "side" else value for name, value in RECIPES[recipe].items()}
    trainer = Trainer(
        ds.TrainingSettings(
            dataset_name=dataset_file(task),
            model_config_name_or_path=str(config),
            train_batch_size=TASKS[task][2],
            max_train_steps=steps,
            seed=seed,
            mixed_precision=PRECISION,
            dataloader_num_workers=0,
            check_images=False,
            checkpointing_steps=steps,
            eval_batch_size=0,
            output_dir=str(folder),
            overwrite_output_dir=True,
            **settings,
        )
    )
    start = time.perf_counter()
    trainer.run()
    seconds = time.perf_counter() - start
    shutil.rmtree(config)
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder).to(DEVICE)
    return pipe.unet, pipe.scheduler, seconds


def quality(task, unet, scheduler):
    """Epsilon models gain from clipping, so they are also sampled with it, and keep the better score."""
    side, channels, _, _ = TASKS[task]
    judge = fashion.Judge("t10k", DEVICE) if task == "fashion" else photographs.Judge(side)
    count = SAMPLES if side < 64 or DEVICE == "cuda" else 250
    noise = torch.randn(count, channels, side, side, generator=torch.Generator().manual_seed(2027)).to(DEVICE)
    samplers = [scheduler]
    if scheduler.prediction.predicts_noise_only:
        samplers.append(ds.LogSNRScheduler.from_config(scheduler.config, solver="dpm-solver++", clip_sample=True))
    batches = noise.split(250 if DEVICE == "cuda" else 50)
    return min(
        judge(torch.cat([ds.sample(unet, s, batch, SAMPLING_STEPS).value for batch in batches])) for s in samplers
    )


@torch.no_grad()
def bound_statistics(unet, scheduler):
    """Bits per dimension of the variational bound on test images, and the variance of its one-image estimate."""
    objective = ds.DiffusionLoss(scheduler, ["variational-bound"]).to(DEVICE).eval()
    images, generator = fashion.to_tensor(fashion.load("t10k")[0][:1024]).to(DEVICE), torch.Generator().manual_seed(0)
    quantiles = (torch.arange(len(images))[:, None] + 0.5) / len(images)
    bits = torch.stack([objective(unet, x[None], quantiles=q, generator=generator) for x, q in zip(images, quantiles)])
    return {"bits_per_dim": bits.mean().item() / np.log(2), "variance": bits.var().item() / np.log(2) ** 2}


def measure(task, recipe, steps, seed):
    unet, scheduler, seconds = (train_ours if recipe in RECIPES else train_stock)(task, recipe, steps, seed)
    result = {"task": task, "recipe": recipe, "steps": steps, "seed": seed, "seconds": seconds}
    return result | (
        bound_statistics(unet, scheduler) if "bound" in recipe else {"distance": quality(task, unet, scheduler)}
    )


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
        if task == "fashion" and recipe.startswith(("stock", "defaults", "optimiser", "schedule")):
            curves[recipe].append(
                {key: np.mean([run[key] for run in runs]) for key in ("steps", "seconds", "distance")}
            )
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, key in zip(figure.subplots(1, 2), ("steps", "seconds")):
        for recipe, points in curves.items():
            axes.loglog([point[key] for point in points], [point["distance"] for point in points], "o-", label=recipe)
        axes.set(xlabel=f"training {key}", ylabel="Fréchet distance on Fashion-MNIST")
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
                write_result(path, measure(*run))
    report()


if __name__ == "__main__":
    main()
