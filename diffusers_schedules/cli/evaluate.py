"""`diffusers-schedules evaluate`."""

import argparse
import json

from diffusers_schedules.cli import arguments
from diffusers_schedules.evaluation.evaluate import FEATURE_MODEL, evaluate
from diffusers_schedules.training.settings import TrainingSettings

DATA_FLAGS = (
    *("dataset_name", "dataset_config_name", "split", "train_data_dir", "image_column", "bit_depth", "cache_dir"),
    "hub_token",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no data flags, a model that `train` wrote is compared with its own data, held out if any is."
    arguments.add_model(parser)
    arguments.add_sampler(parser)
    arguments.add_settings(parser, DATA_FLAGS)
    add = parser.add_argument
    add("--num_images", type=int, default=1000, help="Samples to draw. Default: 1000.")
    add("--likelihood_images", type=int, default=16, help="Images for bits per dimension, or 0. Default: 16.")
    add("--feature_model", default=FEATURE_MODEL, help=f"A transformers vision model. Default: {FEATURE_MODEL}.")


def run(args: argparse.Namespace) -> None:
    data = {name: value for name, value in vars(args).items() if name in DATA_FLAGS}
    pipe = arguments.open_model(args)
    results = evaluate(
        pipe,
        TrainingSettings(**data),
        num_inference_steps=arguments.swap_scheduler(pipe, args),
        prompts=arguments.prompts_of(args),
        labels=args.class_labels,
        **{
            name: getattr(args, name)
            for name in ("num_images", "likelihood_images", "feature_model", "batch_size", "seed")
        },
        **arguments.call_arguments(args),
    )
    print(json.dumps(results, indent=2))
