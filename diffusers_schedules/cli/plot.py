"""`diffusers-schedules plot`."""

import argparse

from diffusers_schedules.cli.arguments import add_overwrite, plugin_spec
from diffusers_schedules.evaluation.plots import plot


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("schedules", nargs="+", help="Plugin names (as in shifted-cosine:resolution=256), configs, runs or Hub ids.")
    add("--output", required=True, help="The picture to write: .png, .svg or .pdf.")
    add("--image", help="Also show this image noised along each schedule.")
    add("--callback", type=plugin_spec, default="min-snr", help="The loss weight to draw. Default: min-snr.")
    add("--num_inference_steps", type=int, default=10, help="Sampling steps to mark. Default: 10.")
    add_overwrite(parser)


def run(args: argparse.Namespace) -> None:
    plot(*vars(args).pop("schedules"), **vars(args))
    print(f"Wrote {args.output}")
