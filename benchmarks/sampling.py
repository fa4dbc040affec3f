"""Error against model calls, through the stock DDPMPipeline: stock schedulers, our default, and a tuned sampler.

python benchmarks/sampling.py [--model FOLDER_OR_ID | --model mixture]
"""

import argparse
import time
from pathlib import Path

import diffusers
import numpy as np
import torch
from common import CACHE, DEVICE, PICTURES, RESULTS, print_table, write_result
from diffusers import DDIMScheduler, DEISMultistepScheduler, DPMSolverMultistepScheduler, UniPCMultistepScheduler
from matplotlib.figure import Figure

import diffusers_schedules as ds
from diffusers_schedules.evaluation.evaluate import FEATURE_MODEL, Features, to_images
from diffusers_schedules.tuning.errors import rmse
from diffusers_schedules.tuning.spectrum import Spectrum

KARRAS, THIRD, TRAILING = {"use_karras_sigmas": True}, {"solver_order": 3}, {"timestep_spacing": "trailing"}
STOCK = {
    "DDIM": (DDIMScheduler, {"clip_sample": False, "timestep_spacing": "leading"}),
    "DPM++ 2M": (DPMSolverMultistepScheduler, {"timestep_spacing": "linspace"}),
    "DPM++ 2M leading": (DPMSolverMultistepScheduler, {"timestep_spacing": "leading"}),
    "DPM++ 2M Karras": (DPMSolverMultistepScheduler, KARRAS),
    "DPM++ 3M": (DPMSolverMultistepScheduler, THIRD | TRAILING),
    "DPM++ 3M Karras": (DPMSolverMultistepScheduler, THIRD | KARRAS),
    "UniPC": (UniPCMultistepScheduler, {"timestep_spacing": "linspace"}),
    "UniPC Karras": (UniPCMultistepScheduler, KARRAS),
    "UniPC 3": (UniPCMultistepScheduler, THIRD | TRAILING),
    "UniPC 3 Karras": (UniPCMultistepScheduler, THIRD | KARRAS),
    "DEIS": (DEISMultistepScheduler, {"timestep_spacing": "linspace"}),
}
CALLS, REFERENCE_CALLS = (5, 10, 20), 48
# Neither tuning nor the choice of defaults used these seeds.
FIRST_SEED = 20_000
TIMED_IMAGES = 8


class MixtureNetwork(diffusers.UNet2DModel):
    """The exact epsilon of 32 Gaussians with the 1/f spectrum of photographs, in a UNet's clothes."""

    def forward(self, sample, timestep):
        spectrum, frequency = Spectrum((3, 32, 32), 32, sample.device), torch.arange(32.0)
        spread = (5 / (1 + torch.hypot(frequency[:, None], frequency)) ** 1.2).to(sample.device)
        means = torch.randn(32, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(sample.device) * spread
        alpha_bar = LINEAR.log_snr(timestep).sigmoid().item()
        variance = alpha_bar * spread**2 + 1 - alpha_bar
        offsets = spectrum.forward(sample)[:, None] - alpha_bar**0.5 * means
        shares = (-(offsets**2) / variance / 2).sum((2, 3, 4), keepdim=True).softmax(1)
        noise = (1 - alpha_bar) ** 0.5 * spectrum.inverse((shares * offsets).sum(1) / variance)
        return diffusers.models.unets.unet_2d.UNet2DOutput(noise)


LINEAR = ds.LogSNRScheduler("linear")


class Bench:
    def __init__(self, args):
        if args.model == "mixture":
            blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
            self.pipe = diffusers.DDPMPipeline(MixtureNetwork(sample_size=32, **blocks), diffusers.DDPMScheduler())
        else:
            self.pipe = diffusers.DDPMPipeline.from_pretrained(args.model)
        self.pipe.to(DEVICE).set_progress_bar_config(disable=True)
        self.source, self.features = self.pipe.scheduler, Features(args.feature_model, DEVICE)
        self.default = ds.LogSNRScheduler.from_config(self.source.config)
        self.folder = CACHE / "sampling" / args.name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.reference = self.run(
            "reference", ds.LogSNRScheduler.from_config(self.source.config, grid="karras"), REFERENCE_CALLS, args.noises
        )

    def stock(self, name):
        scheduler_class, options = STOCK[name]
        scheduler = self.default.to_diffusers(scheduler_class, **options)
        # DDPMPipeline always passes a generator, which some of these classes do not take and none needs.
        scheduler.step = lambda *arguments, generator: scheduler_class.step(scheduler, *arguments)
        return scheduler

    def images(self, scheduler, calls, noises):
        self.pipe.scheduler = scheduler
        generators = [torch.Generator().manual_seed(FIRST_SEED + index) for index in range(noises)]
        arrays = self.pipe(noises, generators, num_inference_steps=calls, output_type="np").images
        return torch.tensor(arrays).permute(0, 3, 1, 2).nan_to_num() * 2 - 1

    def seconds_per_image(self, scheduler, calls):
        start = time.perf_counter()
        self.images(scheduler, calls, TIMED_IMAGES)
        return (time.perf_counter() - start) / TIMED_IMAGES

    def run(self, name, scheduler, calls, noises):
        """Images and their features. Runs are kept, so that the benchmark can carry on."""
        path = self.folder / f"{name}-{calls}-{noises}.pt"
        if not path.exists():
            images = self.images(scheduler, calls, noises)
            torch.save([images, self.features(to_images(images))], path)
        return torch.load(path)

    def errors(self, name, scheduler, calls, noises):
        images, features = self.run(name, scheduler, calls, noises)
        dino = (1 - torch.cosine_similarity(features, self.reference[1][:noises])).mean().item()
        return {"sampler": name, "calls": calls, "rmse": rmse(images, self.reference[0][:noises]), "dino": dino}

    def stock_rows(self, calls, noises, screen):
        """Every configuration on `screen` noises, then the best by each measure on all."""
        rows = []
        for name in STOCK:
            try:
                rows.append(self.errors(name, self.stock(name), calls, screen))
            except (IndexError, AssertionError):
                print(f"{name} fails at {calls} calls on this schedule")
        best = {row["sampler"] for key in ("rmse", "dino") for row in sorted(rows, key=lambda row: row[key])[:1]}
        return (
            rows if screen == noises else [self.errors(name, self.stock(name), calls, noises) for name in sorted(best)]
        )

    def tuned(self, calls, budget):
        """A tuned scheduler, and the seconds that tuning took."""
        folder = self.folder / f"tuned-{budget}-{'-'.join(map(str, calls))}"
        if not folder.exists():
            self.pipe.scheduler, start = self.source, time.perf_counter()
            ds.tune(self.pipe, calls, budget=budget).save_pretrained(folder)
            (folder / "seconds").write_text(f"{time.perf_counter() - start:.0f}")
        return ds.TunedScheduler.from_pretrained(folder), float((folder / "seconds").read_text())


def draw_curves(rows, path):
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, key, title in zip(figure.subplots(1, 2), ("rmse", "dino"), ("RMSE", "DINOv2 cosine distance")):
        stock = [row for row in rows if row["sampler"] in STOCK]
        axes.loglog([row["calls"] for row in stock], [row[key] for row in stock], ".", color="silver")
        best = [min(row[key] for row in stock if row["calls"] == calls) for calls in CALLS]
        axes.loglog(CALLS, best, "o-", color="dimgrey", label="best stock scheduler")
        for name in dict.fromkeys(row["sampler"] for row in rows if row["sampler"] not in STOCK):
            axes.loglog(*zip(*((row["calls"], row[key]) for row in rows if row["sampler"] == name)), "o-", label=name)
        axes.set(title=f"{title} to the converged image", xlabel="model calls")
        axes.set_xticks([4, 5, 10, 20], labels=[4, 5, 10, 20])
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def draw_samples(bench, rows, noises, path):
    def best(calls):
        return min((r for r in rows if r["sampler"] in STOCK and r["calls"] == calls), key=lambda r: r["rmse"])[
            "sampler"
        ]

    shown = [("reference", REFERENCE_CALLS), (best(5), 5), (best(10), 10), ("tuned", 5)]
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    for axes, (name, calls) in zip(figure.subplots(len(shown)), shown):
        axes.imshow(np.hstack(to_images(bench.run(name, None, calls, noises)[0][:10])), "gray", interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(f"{name}\n{calls} calls", rotation=0, ha="right", va="center")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument("--name", help="Names the results. Default: the model's last part.")
    parser.add_argument("--feature_model", default=FEATURE_MODEL)
    parser.add_argument("--noises", type=int, default=64)
    parser.add_argument("--screen", type=int, help="Rank the stock configurations on this many noises first.")
    parser.add_argument("--budget", type=int, default=4000, help="Tuning's.")
    parser.add_argument("--tuned_calls", type=int, nargs="+", default=[5], help="The picture needs 5 among them.")
    parser.add_argument("--no_tuning", action="store_true")
    args = parser.parse_args()
    args.name = args.name or Path(args.model).name
    torch.backends.cudnn.allow_tf32 = False
    bench, screen = Bench(args), args.screen or args.noises

    rows = [row for calls in CALLS for row in bench.stock_rows(calls, args.noises, screen)]
    rows += [bench.errors("default", bench.default, calls, args.noises) for calls in CALLS]
    seconds = {"image, UniPC at 10": bench.seconds_per_image(bench.stock("UniPC"), 10)}
    if not args.no_tuning:
        tuned, seconds["tuning"] = bench.tuned(args.tuned_calls, args.budget)
        rows += [bench.errors("tuned", tuned, calls, args.noises) for calls in args.tuned_calls]
    rows.sort(key=lambda row: row["calls"])
    check = bench.errors(
        "check", bench.stock("DPM++ 3M Karras" if bench.default.config.source else "DPM++ 3M"), 80, screen
    )["rmse"]

    print_table(list(rows[0]), [row.values() for row in rows])
    print_table(["what", "seconds"], seconds.items())
    print(f"The reference agrees with 80 steps of stock DPM++ 3M to {check:.2g} RMSE.")
    write_result(
        RESULTS / f"sampling-{args.name}.json",
        {"noises": args.noises, "reference_check": check, "seconds": seconds, "rows": rows},
    )
    PICTURES.mkdir(exist_ok=True)
    draw_curves(rows, PICTURES / f"sampling-{args.name}.png")
    if not args.no_tuning:
        draw_samples(bench, rows, args.noises, PICTURES / f"samples-{args.name}.png")


if __name__ == "__main__":
    main()
