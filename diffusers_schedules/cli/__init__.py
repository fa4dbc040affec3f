"""The `diffusers-schedules` command."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

COMMANDS = {
    "list": "Show the installed schedulers, callbacks and other plugins.",
    "plot": "Compare schedules in a picture.",
    "train": "Train or fine-tune a diffusion model.",
    "sample": "Write images from a model.",
    "tune": "Fit a few-step sampler to a model.",
    "compare": "Measure schedulers against the converged images of a model.",
    "evaluate": "Measure a model against real images.",
}
INTERRUPTED = 130


def _without_tokens(message: object) -> str:
    return re.sub(r"hf_[A-Za-z0-9]{20,}", "hf_…", str(message))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # A misspelt --hub_token would be quoted with its value.
        super().error(_without_tokens(message))


def main(arguments: Sequence[str] | None = None) -> None:
    """Each command's module has `configure(parser)` and `run(args)`, and only the chosen one is imported."""
    arguments = [*(sys.argv[1:] if arguments is None else arguments)]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Class names and formulas may hold letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _Parser("diffusers-schedules", description="Noise schedules and samplers for diffusers.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, usage="%(prog)s [arguments]")
        if arguments[:1] == [name]:
            module = import_module(f"{__name__}.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(arguments)
    try:
        vars(args).pop("run")(args)
    except KeyboardInterrupt as interruption:
        print(f"Stopped. {interruption}".strip(), file=sys.stderr)
        sys.exit(INTERRUPTED)
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        if os.environ.get("DIFFUSERS_SCHEDULES_DEBUG"):
            raise
        print(f"error: {_without_tokens(error)}", file=sys.stderr)
        sys.exit(1)
