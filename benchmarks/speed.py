"""The cost of each feature, small and large, beside diffusers where it has the same."""

import argparse
import tempfile
from functools import partial
from itertools import count, islice, repeat
from pathlib import Path

import datasets
import diffusers
import numpy as np
import torch
from common import DEVICE, RESULTS, clock, print_table, write_result
from diffusers.training_utils import compute_snr
from PIL import Image
from speed_jobs import ArrayFiles, job_rows, write_arrays
from stock_loop import stock_loader
from torch.utils.data import DataLoader, TensorDataset

import diffusers_schedules as ds
from diffusers_schedules.interop.planning import plan_run
from diffusers_schedules.training.arrays import ArrayFormat
from diffusers_schedules.training.batches import Batches
from diffusers_schedules.training.images import ImageFormat
from diffusers_schedules.training.memory import source_of
from diffusers_schedules.training.splits import find_splits

SHAPES = [(1, 4, 64, 64), (16, 4, 128, 128)]
CONFIG = diffusers.DDPMScheduler().config
LATENT_CONFIG = diffusers.PNDMScheduler(beta_schedule="scaled_linear").config


def race(name, ours, stock=None, repeats=10, per=1):
    """Median microseconds, with the two sides taking turns."""
    times = [[], []]
    for _ in range(repeats + 1):
        for record, function in zip(times, filter(None, (ours, stock))):
            start = clock()
            function()
            record.append((clock() - start) / per * 1e6)
    ours, stock = (round(float(np.median(record[1:])), 1) if record else "" for record in times)
    return [name, ours, stock, stock and ours / stock]


def stepping(scheduler, shape, steps=20, read="prev_sample"):
    sample, output = torch.randn(2, *shape, device=DEVICE)
    scheduler.set_timesteps(steps, DEVICE)
    timesteps = list(scheduler.timesteps)

    def run():
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(0)
        scheduler._step_index, scheduler.lower_order_nums = None, 0
        for timestep in timesteps:
            getattr(scheduler.step(output, timestep, sample), read)

    return run


def tensor_rows(shape):
    ours, stock = ds.LogSNRScheduler.from_config(CONFIG), diffusers.DDPMScheduler()
    (images, noise), timesteps = torch.randn(2, *shape, device=DEVICE), torch.randint(1000, shape[:1], device=DEVICE)
    callback = ds.MinSNRCallback()

    mask = (torch.rand(shape[0], 1, *shape[2:], device=DEVICE) < 0.7).float()

    def stock_loss(masked=False):
        snr = compute_snr(stock, timesteps)
        weights = torch.stack([snr, 5 * torch.ones_like(timesteps)], dim=1).min(dim=1)[0] / snr
        errors = torch.nn.functional.mse_loss(images.float(), noise.float(), reduction="none")
        if masked:
            return ((errors * mask).mean((1, 2, 3)) / mask.mean((1, 2, 3)) * weights).mean()
        return (errors.mean(dim=list(range(1, errors.ndim))) * weights).mean()

    yield race(f"step {shape}", stepping(ours, shape), stepping(diffusers.DPMSolverMultistepScheduler(), shape), per=20)
    for steps in (8, 20):
        pair = ds.LogSNRScheduler.from_config(LATENT_CONFIG), diffusers.DPMSolverMultistepScheduler()
        yield race(f"latent step of {steps} {shape}", *(stepping(s, shape, steps) for s in pair), per=steps)
    estimating = (stepping(s, shape, read="pred_original_sample") for s in (ours, diffusers.DDIMScheduler()))
    yield race(f"step and pred_original_sample {shape}", *estimating, repeats=10, per=20)
    ours = ds.LogSNRScheduler.from_config(CONFIG)
    masked = partial(callback, ours, images, noise, timesteps, mask=mask)
    yield race(f"masked min-SNR loss {shape}", masked, partial(stock_loss, True), 300)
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


def array_row(folder, shape, on_disk):
    arrays = np.random.default_rng(0).standard_normal((128, *shape), dtype=np.float32)
    folder, tensor = folder / f"arrays-{shape[-1]}", torch.from_numpy(arrays)
    if on_disk:
        source = find_splits(ds.TrainingSettings(train_data_dir=str(write_arrays(folder, arrays)))).open("train")
    else:
        source = source_of(tensor, ds.TrainingSettings(), False)
    batches = Batches(source, 0, ArrayFormat(shape), False, False, 64)
    loader = DataLoader(ArrayFiles(folder) if on_disk else TensorDataset(tensor), 64, shuffle=True)
    name = f"loading {shape} from {'.npy' if on_disk else 'a tensor'}"
    return race(name, lambda: list(batches.iterate(0, 2)), lambda: list(loader), per=128)


def shifting(scheduler, shifts):
    def run():
        scheduler.set_shift(next(shifts))
        scheduler.set_timesteps(20)

    return run


def other_rows(folder):
    ours, stock = ds.LogSNRScheduler.from_config(CONFIG), diffusers.DPMSolverMultistepScheduler.from_config(CONFIG)
    yield race("from_config", *(lambda s=s: type(s).from_config(CONFIG) for s in (ours, stock)))
    for steps in (20, 1000):
        yield race(f"set_timesteps({steps})", *(lambda s=s, n=steps: s.set_timesteps(n) for s in (ours, stock)))
        anew = partial(lambda n: plan_run.cache_clear() or ours.set_timesteps(n), steps)
        yield race(f"set_timesteps({steps}), first time", anew, partial(stock.set_timesteps, steps), 30)
    flow = diffusers.FlowMatchEulerDiscreteScheduler()
    flows = ds.LogSNRScheduler.from_config(flow.config), flow
    yield race("set_shift and set_timesteps(20)", *(shifting(s, repeat(3.0)) for s in flows), 30)
    yield race("set_shift and set_timesteps(20), first time", *(shifting(s, count(2, 0.01)) for s in flows), 30)
    yield race("save_pretrained", *(lambda s=s: s.save_pretrained(folder / "scheduler") for s in (ours, stock)))
    yield loading_row(folder, 32, "png")
    yield loading_row(folder, 512, "jpg")
    yield from (array_row(folder, shape, on_disk) for on_disk in (True, False) for shape in ((4, 8, 8), (4, 128, 128)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", action="store_true", help="Time whole jobs, in Python and as commands, instead.")
    jobs = parser.parse_args().jobs
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if jobs:
            header = ["job", "ours in Python, s", "stock in Python, s", "our command, s"]
            rows = list(job_rows(Path(folder)))
        else:
            header = ["feature", "ours, µs", "diffusers, µs", "ratio"]
            rows = [*(row for shape in SHAPES for row in tensor_rows(shape)), *other_rows(Path(folder))]
    print_table(header, rows)
    write_result(RESULTS / f"speed-{'jobs-' * jobs}{DEVICE}.json", {"header": header, "rows": rows})


if __name__ == "__main__":
    main()
