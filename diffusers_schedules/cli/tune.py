"""`diffusers-schedules tune`."""

import argparse
from pathlib import Path

from diffusers_schedules.cli import arguments
from diffusers_schedules.interop.tune import DEFAULT_BUDGET, tune


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    add = parser.add_argument
    add("--num_inference_steps", type=int, nargs="+", required=True, help="One or more step counts.")
    add("--budget", type=int, default=DEFAULT_BUDGET, help=f"Model calls, per image. Default: {DEFAULT_BUDGET}.")
    add("--batch_size", type=int, help="Default: 16 for pixel models, 2 for latent ones.")
    add("--output_dir", type=Path, default=Path("tuned-scheduler"), help="Default: tuned-scheduler.")
    add("--overwrite_output_dir", action="store_true", help="Replace a scheduler that is already there.")


def run(args: argparse.Namespace) -> None:
    if (args.output_dir / "scheduler_config.json").exists() and not args.overwrite_output_dir:
        raise ValueError(
            f"{args.output_dir} already holds a scheduler; pass `--overwrite_output_dir` or another folder."
        )
    conditions = {"prompt": arguments.prompts_of(args), "class_labels": args.class_labels}
    call = arguments.call_arguments(args) | {name: values for name, values in conditions.items() if values}
    pipe = arguments.open_model(args)
    args.output_dir.mkdir(parents=True, exist_ok=True)
    scheduler = tune(
        pipe, args.num_inference_steps, budget=args.budget, batch_size=args.batch_size, seed=args.seed, **call
    )
    scheduler.save_pretrained(args.output_dir)
    print(f"Wrote {args.output_dir}; load it with TunedScheduler.from_pretrained, or `--scheduler`.")
