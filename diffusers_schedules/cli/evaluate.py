"""`diffusers-schedules evaluate`."""

import argparse
import json
from pathlib import Path

from diffusers_schedules.cli import arguments
from diffusers_schedules.evaluation.evaluate import FEATURE_MODEL, evaluate
from diffusers_schedules.training.checkpoints import CONFIG_FILE
from diffusers_schedules.training.settings import TrainingSettings

DATA_FLAGS = ("dataset_name", "dataset_config_name", "split", "train_data_dir", "image_column", "cache_dir")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no data flags, a model that `train` wrote is compared with the data it was trained on."
    arguments.add_model(parser)
    arguments.add_sampler(parser)
    arguments.add_settings(parser, DATA_FLAGS)
    add = parser.add_argument
    add("--num_images", type=int, default=1000, help="Samples to draw. Default: 1000.")
    add("--likelihood_images", type=int, default=16, help="Images for bits per dimension, or 0. Default: 16.")
    add("--feature_model", default=FEATURE_MODEL, help=f"A transformers vision model. Default: {FEATURE_MODEL}.")


def run(args: argparse.Namespace) -> None:
    data = {name: value for name, value in vars(args).items() if name in DATA_FLAGS}
    if not data.keys() & {"dataset_name", "train_data_dir"}:
        if not (saved := Path(args.model, CONFIG_FILE)).exists():
            raise ValueError("Name the real images with `--dataset_name` or `--train_data_dir`.")
        data = {name: value for name, value in json.loads(saved.read_text()).items() if name in DATA_FLAGS} | data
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
