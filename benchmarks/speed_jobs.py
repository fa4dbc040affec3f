"""Whole jobs for speed.py, in Python and as commands, beside what a user of diffusers alone would write."""

import os
import subprocess
import sys
from functools import partial

import diffusers
import numpy as np
import scipy.linalg
import torch
from diffusers.training_utils import EMAModel
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import diffusers_schedules as ds
from diffusers_schedules.evaluation.evaluate import Features
from diffusers_schedules.training.unets import new_unet, unet_config

STEPS = 5


def seconds(job):
    """Processor time, with that of child processes."""
    start = sum(os.times()[:4])
    job()
    return round(sum(os.times()[:4]) - start, 2)


def python(*arguments):
    subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )


def row(name, ours=None, stock=None, command=None, warm_up=False):
    for job in filter(None, (ours, stock) if warm_up else ()):
        job()
    jobs = ours, stock, command and partial(python, "-m", "diffusers_schedules", *command.split())
    return [name, *(seconds(job) if job else "" for job in jobs)]


def write_arrays(folder, arrays):
    folder.mkdir()
    for index, array in enumerate(arrays):
        np.save(folder / f"{index}.npy", array)
    return folder


class ArrayFiles:
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.npy"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return (np.load(self.paths[index]),)


class Perceptron(nn.Sequential):
    def __init__(self, size, width):
        super().__init__(
            nn.Linear(size + 1, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, size)
        )

    def forward(self, sample, timesteps):
        return super().forward(torch.cat([sample, timesteps[:, None] / 500 - 1], 1))


def stock_training(model, data, batch_size, steps, path):
    """The stock script's steps without accelerate, and one save."""
    scheduler, optimizer = diffusers.DDPMScheduler(), torch.optim.AdamW(model.parameters())
    ema, loader = EMAModel(model.parameters()), DataLoader(data, batch_size, shuffle=True, drop_last=True)
    for _, (samples,) in zip(range(steps), (batch for _ in range(steps) for batch in loader)):
        noise, timesteps = torch.randn_like(samples), torch.randint(1000, (batch_size,))
        output = model(scheduler.add_noise(samples, noise, timesteps), timesteps)
        nn.functional.mse_loss(getattr(output, "sample", output), noise).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ema.step(model.parameters())
    torch.save([model.state_dict(), optimizer.state_dict(), ema.state_dict()], path)


def training_rows(folder):
    run = {"output_dir": str(folder / "run"), "overwrite_output_dir": True, "eval_batch_size": 0}
    for rows, size, width, batch, steps in ((1000, 2, 64, 128, 200), (100_000, 64, 512, 1024, 50)):
        data, model = torch.randn(rows, size), Perceptron(size, width)
        yield row(
            f"train(model=, data=), {rows:,} × {size}, width {width}, {steps} steps of {batch}",
            partial(ds.train, model=model, data=data, train_batch_size=batch, max_train_steps=steps, **run),
            partial(stock_training, model, TensorDataset(data), batch, steps, folder / "stock.pt"),
            warm_up=rows == 1000,
        )
    for files, side, steps in ((64, 8, 5), (2000, 32, 20)):
        data = write_arrays(folder / f"latents-{side}", torch.randn(files, 4, side, side).numpy())
        settings = {
            "train_data_dir": str(data),
            "model_size": "small",
            "train_batch_size": 16,
            "max_train_steps": steps,
        }
        flags = " ".join(f"--{name} {value}" for name, value in settings.items())
        unet = new_unet(unet_config("small", side, 4))
        yield row(
            f"train on {files:,} .npy of (4, {side}, {side}), {steps} steps of 16",
            partial(ds.train, **settings, **run),
            partial(stock_training, unet, ArrayFiles(data), 16, steps, folder / "stock.pt"),
            f"train {flags} --eval_batch_size 0 --output_dir {folder}/run --overwrite_output_dir",
        )


def stock_evaluation(pipe, data, count):
    """The Fréchet distance and its floor."""
    features, real = Features(), [Image.open(path) for path in sorted(data.iterdir())]
    made = pipe(count, num_inference_steps=STEPS).images
    made, first, second = (features(images).double().numpy() for images in (made, real[:count], real[count:]))
    for other in made, second:
        a, b = np.cov(first.T), np.cov(other.T)
        yield np.square(first.mean(0) - other.mean(0)).sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)


def model_rows(folder, side, count, warm_up):
    unet, model, data = new_unet(unet_config("small", side, 3)), folder / f"model-{side}", folder / f"real-{side}"
    stock = diffusers.DDPMPipeline(unet, diffusers.DPMSolverMultistepScheduler())
    ours = diffusers.DDPMPipeline(unet, ds.LogSNRScheduler.from_config(stock.scheduler.config))
    stock.save_pretrained(model)
    data.mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (2 * count, side, side, 3), np.uint8)):
        Image.fromarray(pixels).save(data / f"{index}.png")
    size, flags = f"{count} images of {side} px", f"{model} --num_images {count} --num_inference_steps"
    yield row(
        f"sample, {size}, 20 steps",
        partial(ds.sample, unet, ours.scheduler, torch.randn(count, 3, side, side), 20),
        partial(stock, count, num_inference_steps=20),
        f"sample {flags} 20 --output {folder}/grid.png",
        warm_up,
    )
    results = []
    yield row(
        f"compare, {size}, {STEPS} steps against 20",
        lambda: results.append(ds.compare(stock, STEPS, num_images=count, reference_steps=20).results),
        lambda: [stock(count, num_inference_steps=steps) for steps in (20, *[STEPS] * len(results[-1]))],
        f"compare {flags} {STEPS} --reference_steps 20 --output {folder}/compare.png",
        warm_up,
    )
    yield row(
        f"evaluate, {size}, {STEPS} steps, no likelihood",
        partial(ds.evaluate, ours, data, num_images=count, num_inference_steps=STEPS, likelihood_images=0),
        lambda: list(stock_evaluation(stock, data, count)),
        f"evaluate {flags} {STEPS} --train_data_dir {data} --likelihood_images 0",
        warm_up,
    )


def plot_rows(folder):
    Image.effect_noise((512, 512), 64).save(image := folder / "photo.png")
    many = ["linear", "cosine", "ve-geometric", str(folder / "run")]
    for name, schedules, options in (
        ("one schedule", ["cosine"], {}),
        ("four, with a run and an image", many, {"image": image}),
    ):
        options = {**options, "output": folder / "plot.png"}
        flags = " ".join([*schedules, *(f"--{key} {value}" for key, value in options.items())])
        yield row(f"plot, {name}", partial(ds.plot, *schedules, **options), None, f"plot {flags}", len(schedules) == 1)


def job_rows(folder):
    imports = ("import diffusers_schedules", "from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel")
    yield row("start-up, and `list`", *(partial(python, "-c", line) for line in imports), "list")
    yield from training_rows(folder)
    yield from model_rows(folder, 16, 2, warm_up=True)
    yield from model_rows(folder, 32, 16, warm_up=False)
    yield from plot_rows(folder)
