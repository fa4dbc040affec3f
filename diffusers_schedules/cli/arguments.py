"""Flags that several commands share, in diffusers' spellings."""

import argparse
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline

from diffusers_schedules import plugins
from diffusers_schedules.evaluation.loading import from_any_config, load_pipeline, load_scheduler
from diffusers_schedules.training.configs import type_of
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.specs import parse_spec

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def plugin_spec(text: str) -> dict[str, Any]:
    name, options = parse_spec(text)
    return {"name": name, **options}


def add_settings(parser: argparse.ArgumentParser, names: Collection[str] | None = None) -> None:
    """A flag for each training setting. One that is not given is absent from the result."""
    for setting in fields(TrainingSettings):
        if names is None or setting.name in names:
            kind, shown = type_of(setting), setting.default not in (None, False)
            choices = setting.metadata.get("choices")
            form: dict[str, Any] = {
                "type": kind,
                "choices": choices,
                "metavar": None if choices else kind.__name__.upper(),
            }
            parser.add_argument(
                f"--{setting.name}",
                default=argparse.SUPPRESS,
                help=setting.metadata["help"] + (f" Default: {setting.default}." if shown else ""),
                **({"action": argparse.BooleanOptionalAction} if kind is bool else form),
            )


def add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="A pipeline folder, a checkpoint or a Hub id.")
    add("--prompt", action="append", default=[], help="A prompt; repeat it for several.")
    add("--prompt_file", type=Path, help="A UTF-8 text file with one prompt on each line.")
    add("--class_labels", nargs="+", default=[], help="Class names, or positions if no class is named by digits.")
    add("--negative_prompt", help="Passed to the pipeline.")
    add("--guidance_scale", type=float, help="Passed to the pipeline.")
    add("--height", type=int, help="Passed to the pipeline.")
    add("--width", type=int, help="Passed to the pipeline.")
    add("--seed", type=int, default=0, help="Default: 0.")
    add("--ema_length", type=float, help="For a run with --post_hoc_ema: the average's width, as a share of the run.")
    add("--device", help="Default: a GPU if there is one.")
    add("--dtype", choices=DTYPES, default="fp32", help="The weights' precision. Default: fp32.")


def add_sampler(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--scheduler", help="A plugin or a saved scheduler. Default: the model's if it is ours, else log-snr.")
    add("--solver", type=plugin_spec, help="A solver plugin, as in ddim or ddim:eta=1.")
    add("--grid", type=plugin_spec, help="A grid plugin, as in karras.")
    add("--num_inference_steps", type=int, help="Default: 20, or the most that the model was tuned for.")
    add("--batch_size", type=int, default=16, help="Images at a time. Default: 16.")


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="Replace a file that this package did not draw.")


def open_model(args: argparse.Namespace) -> DiffusionPipeline:
    return load_pipeline(args.model, args.device, DTYPES[args.dtype], args.ema_length)


def swap_scheduler(pipe: DiffusionPipeline, args: argparse.Namespace) -> int:
    """Put the chosen scheduler in, and return the step count to use."""
    options = {name: value for name in ("solver", "grid") if (value := getattr(args, name))}
    # A tuned sampler has a solver and grid of its own, which would hide the user's.
    name = args.scheduler or ("log-snr" if options and "tuned" in pipe.scheduler.config else None)
    if name and Path(name).exists():
        pipe.scheduler = from_any_config(load_scheduler(name).config, **options)
    else:
        build = plugins.scheduler_class(name).from_config if name else from_any_config
        pipe.scheduler = build(pipe.scheduler.config, **options)
    if args.num_inference_steps is not None:
        return args.num_inference_steps
    return max(getattr(pipe.scheduler, "report", ()), default=20)


def prompts_of(args: argparse.Namespace) -> list[str]:
    try:
        lines = args.prompt_file.read_text(encoding="utf-8-sig").splitlines() if args.prompt_file else []
    except UnicodeDecodeError:
        raise ValueError(f"{args.prompt_file} is not UTF-8; save it as UTF-8.") from None
    return [*args.prompt, *(line.strip() for line in lines if line.strip())]


def call_arguments(args: argparse.Namespace) -> dict[str, Any]:
    names = ("negative_prompt", "guidance_scale", "height", "width", "tolerance")
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}
