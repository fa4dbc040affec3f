"""`diffusers-schedules tune`."""

import argparse
from pathlib import Path
from typing import Any

from diffusers_schedules.cli import arguments
from diffusers_schedules.evaluation.loading import class_numbers
from diffusers_schedules.interop.tune import tune
from diffusers_schedules.training.files import write_whole


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    add = parser.add_argument
    add("--num_inference_steps", type=int, nargs="+", required=True, help="One or more step counts.")
    add("--budget", type=int, help="Model calls, per image. Default: 500 to 32,000, fewer for larger images.")
    add("--batch_size", type=int, help="Default: 16 for pixel models, 2 for latent ones.")
    add("--output_dir", type=Path, default=Path("tuned-scheduler"), help="Default: tuned-scheduler.")
    add("--overwrite_output_dir", action="store_true", help="Replace a scheduler that is already there.")


def run(args: argparse.Namespace) -> None:
    output, config = args.output_dir, args.output_dir / "scheduler_config.json"
    if output.resolve() == Path(args.model, "scheduler").resolve():
        raise ValueError(f"{output} is the model's own scheduler, which is an input; name another folder.")
    if output.is_file():
        raise ValueError(f"{output} is a file; name a folder.")
    if config.exists() and not args.overwrite_output_dir:
        raise ValueError(f"{output} already holds a scheduler; pass `--overwrite_output_dir` or another folder.")
    prompts, pipe = arguments.prompts_of(args), arguments.open_model(args)
    conditions: dict[str, Any] = {"prompt": prompts, "class_labels": class_numbers(pipe, args.class_labels)}
    call = arguments.call_arguments(args) | {name: values for name, values in conditions.items() if values}
    # A folder that cannot be made is found before the fit.
    output.mkdir(parents=True, exist_ok=True)
    scheduler = tune(
        pipe, args.num_inference_steps, budget=args.budget, batch_size=args.batch_size, seed=args.seed, **call
    )
    write_whole(output, scheduler.save_pretrained)
    print(f"Wrote {output}; load it with TunedScheduler.from_pretrained, or `--scheduler`.")
