"""The cost of each feature, small and large, beside diffusers where it has the same."""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

import datasets
import diffusers
import numpy as np
import torch
from common import DEVICE, RESULTS, print_table, write_result
from diffusers.training_utils import compute_snr
from PIL import Image
from stock_loop import stock_loader

import diffusers_schedules as ds
from diffusers_schedules.interop.planning import plan_run
from diffusers_schedules.training.batches import Batches
from diffusers_schedules.training.images import ImageFormat
from diffusers_schedules.training.splits import find_splits
from diffusers_schedules.training.unets import new_unet, unet_config

SHAPES = [(1, 4, 64, 64), (16, 4, 128, 128)]
CONFIG = diffusers.DDPMScheduler().config
LATENT_CONFIG = diffusers.PNDMScheduler(beta_schedule="scaled_linear").config


def race(name, ours, stock=None, repeats=30, per=1):
    """Median microseconds, with the two sides taking turns."""
    times = [[], []]
    for _ in range(repeats + 1):
        for record, function in zip(times, filter(None, (ours, stock))):
            start = time.perf_counter()
            function()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            record.append((time.perf_counter() - start) / per * 1e6)
    ours, stock = (round(np.median(record[1:])) if record else "" for record in times)
    return [name, ours, stock, stock and ours / stock]


def stepping(scheduler, shape, steps=20):
    sample, output = torch.randn(2, *shape, device=DEVICE)
    scheduler.set_timesteps(steps, DEVICE)
    timesteps = list(scheduler.timesteps)

    def run():
        scheduler.set_begin_index(0)
        scheduler._step_index, scheduler.lower_order_nums = None, 0
        for timestep in timesteps:
            scheduler.step(output, timestep, sample)

    return run


def tensor_rows(shape):
    ours, stock = ds.LogSNRScheduler.from_config(CONFIG), diffusers.DDPMScheduler()
    (images, noise), timesteps = torch.randn(2, *shape, device=DEVICE), torch.randint(1000, shape[:1], device=DEVICE)
    callback = ds.MinSNRCallback()

    def stock_loss():
        snr = compute_snr(stock, timesteps)
        weights = torch.stack([snr, 5 * torch.ones_like(timesteps)], dim=1).min(dim=1)[0] / snr
        errors = torch.nn.functional.mse_loss(images.float(), noise.float(), reduction="none")
        return (errors.mean(dim=list(range(1, errors.ndim))) * weights).mean()

    yield race(f"step {shape}", stepping(ours, shape), stepping(diffusers.DPMSolverMultistepScheduler(), shape), per=20)
    for steps in (8, 20):
        pair = ds.LogSNRScheduler.from_config(LATENT_CONFIG), diffusers.DPMSolverMultistepScheduler()
        yield race(f"latent step of {steps} {shape}", *(stepping(s, shape, steps) for s in pair), per=steps)
    yield race(f"add_noise {shape}", *(lambda s=s: s.add_noise(images, noise, timesteps) for s in (ours, stock)), 300)
    # DDPMScheduler takes no fractions. EulerDiscreteScheduler does, but only those of its grid.
    cosine, euler = ds.ShiftedCosineScheduler(), diffusers.EulerDiscreteScheduler()
    euler.set_timesteps(999, DEVICE)
    fractions = euler.timesteps[timesteps % 999]
    yield race(
        f"add_noise {shape}, fractional",
        *(lambda s=s: s.add_noise(images, noise, fractions) for s in (cosine, euler)),
        300,
    )
    yield race(f"min-SNR loss {shape}, fractional", lambda: callback(cosine, images, noise, fractions), stock_loss, 300)
    for label, scheduler in (("", ours), (", stock scheduler", stock)):
        yield race(
            f"min-SNR loss {shape}{label}", lambda s=scheduler: callback(s, images, noise, timesteps), stock_loss, 300
        )


def loading_row(folder, side, form):
    folder = folder / f"{side}-px"
    folder.mkdir()
    for index, array in enumerate(np.random.default_rng(0).integers(0, 256, (128, 16, 16, 3), dtype=np.uint8)):
        Image.fromarray(array).resize((side, side)).save(folder / f"{index}.{form}")
    source = find_splits(ds.TrainingSettings(train_data_dir=str(folder))).open("train")
    batches = Batches(source, 0, ImageFormat((side, side), 3), False, False, 16)
    loader = stock_loader(
        datasets.load_dataset("imagefolder", data_dir=folder, split="train", cache_dir=folder / ".c"), 16, 3
    )
    return race(
        f"loading a {side} px {form}", lambda: list(batches.iterate(0, 8)), lambda: list(islice(loader, 8)), 5, 128
    )


def python(*arguments):
    return lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def other_rows(folder):
    ours, stock = ds.LogSNRScheduler.from_config(CONFIG), diffusers.DPMSolverMultistepScheduler.from_config(CONFIG)
    yield race("from_config", *(lambda s=s: type(s).from_config(CONFIG) for s in (ours, stock)))
    for steps in (20, 1000):
        yield race(f"set_timesteps({steps})", *(lambda s=s, n=steps: s.set_timesteps(n) for s in (ours, stock)))
        anew = partial(lambda n: plan_run.cache_clear() or ours.set_timesteps(n), steps)
        yield race(f"set_timesteps({steps}), first time", anew, partial(stock.set_timesteps, steps))
    yield race("save_pretrained", *(lambda s=s: s.save_pretrained(folder / "scheduler") for s in (ours, stock)))
    yield loading_row(folder, 32, "png")
    yield loading_row(folder, 512, "jpg")


def command_rows(folder):
    yield race(
        "import", python("-c", "import diffusers_schedules"), python("-c", "from diffusers import DDPMPipeline"), 3
    )
    pipe = diffusers.DDPMPipeline(new_unet(unet_config("small", 32, 3)), diffusers.DDPMScheduler())
    pipe.save_pretrained(model := folder / "model")
    for command in (
        "list",
        f"plot linear cosine --output {folder}/plot.png",
        f"sample {model} --output {folder}/grid.png",
        f"train --max_train_steps 1 --output_dir {folder}/run --overwrite_output_dir",
        f"tune {model} --num_inference_steps 5 --output_dir {folder}/tuned --overwrite_output_dir",
        f"evaluate {model} --train_data_dir {folder}/32-px --num_images 32 --likelihood_images 1",
    ):
        yield race(f"command: {command.split()[0]}", python("-m", "diffusers_schedules", *command.split()), repeats=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", action="store_true", help="Also time the import and each command.")
    commands = parser.parse_args().commands
    torch.set_num_threads(1)
    rows = [row for shape in SHAPES for row in tensor_rows(shape)]
    with tempfile.TemporaryDirectory() as folder:
        rows += other_rows(Path(folder))
        rows += command_rows(Path(folder)) if commands else []
    print_table(["feature", "ours, µs", "diffusers, µs", "ratio"], rows)
    write_result(RESULTS / f"speed-{DEVICE}.json", {"rows": rows})


if __name__ == "__main__":
    main()
