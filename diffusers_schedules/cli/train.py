"""`diffusers-schedules train`."""

import argparse
from pathlib import Path

from diffusers_schedules.cli.arguments import add_settings
from diffusers_schedules.training.configs import overridden, read_config


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, help="A JSON or YAML file of these settings; flags override it.")
    add_settings(parser)


def run(args: argparse.Namespace) -> None:
    from diffusers_schedules.training.trainer import train

    config = vars(args).pop("config")
    train(**overridden(read_config(config.expanduser()) if config else {}, vars(args)))
