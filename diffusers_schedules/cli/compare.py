"""`diffusers-schedules compare`."""

import argparse
from pathlib import Path

from diffusers_schedules.cli import arguments
from diffusers_schedules.evaluation.compare import compare
from diffusers_schedules.evaluation.files import check_output, names_a_picture, save_picture
from diffusers_schedules.evaluation.loading import class_numbers, load_scheduler
from diffusers_schedules.interop.stock import Config
from diffusers_schedules.interop.tuned import TunedScheduler


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_overwrite(parser)
    add = parser.add_argument
    add("--num_inference_steps", type=int, nargs="+", default=[5, 10], help="One or more step counts. Default: 5 10.")
    add("--num_images", type=int, help="Default: one for each prompt or class given, and at least 8.")
    add("--scheduler", help="A folder that `tune` wrote. Default: the model's scheduler, if it is a tuned one.")
    add("--reference_steps", type=int, help="Steps of the converged run. Default: 64, or 4 times the largest count.")
    add("--batch_size", type=int, help="Default: 16 for pixel models, 2 for latent ones.")
    add("--output", type=Path, default=Path("compare.png"), help="The picture. Default: compare.png.")


def run(args: argparse.Namespace) -> None:
    if not names_a_picture(args.output):
        raise ValueError(f"Cannot write {args.output} as an image; end `--output` with .png.")
    check_output(args.output, [args.prompt_file, args.scheduler], args.overwrite)
    tuned = None if args.scheduler is None else load_scheduler(args.scheduler)
    if tuned is not None and not isinstance(tuned, TunedScheduler):
        raise ValueError(f"{args.scheduler} is not a tuned scheduler; pass a folder that `tune` wrote.")
    prompts, pipe = arguments.prompts_of(args), arguments.open_model(args)
    labels = class_numbers(pipe, args.class_labels) or sorted((pipe.config.get("class_names") or {}).values())
    options = {name: vars(args)[name] for name in ("num_images", "reference_steps", "batch_size", "seed")}
    conditions = {name: values for name, values in (("prompt", prompts), ("class_labels", labels)) if values}
    call: Config = {**options, **conditions, **arguments.call_arguments(args)}
    save_picture(compare(pipe, args.num_inference_steps, tuned=tuned, **call).picture(), args.output)
    print(f"Wrote {args.output}")
