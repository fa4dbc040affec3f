"""`diffusers-schedules sample`."""

import argparse
from pathlib import Path

import numpy as np
from diffusers import DDPMPipeline
from tqdm.auto import tqdm

from diffusers_schedules.cli import arguments
from diffusers_schedules.evaluation.files import check_output, names_a_picture, save_picture
from diffusers_schedules.evaluation.loading import generate
from diffusers_schedules.interop.pipeline import LogSNRPipeline
from diffusers_schedules.training.files import write_whole
from diffusers_schedules.training.pictures import contact_sheet


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_sampler(parser)
    arguments.add_overwrite(parser)
    add = parser.add_argument
    add(
        "--output",
        required=True,
        type=Path,
        help="An image file for a grid, a .npy file, or a new folder for one file each.",
    )
    add("--num_images", type=int, help="Default: one for each prompt or class given, else 16.")
    add("--tolerance", type=float, help="Solve adaptively to this error in place of a step count; not for text models.")


def _save_array(array: np.ndarray, path: Path) -> None:
    def write(folder: Path) -> None:
        with (folder / path.name).open("wb") as file:
            np.save(file, array)

    write_whole(path.parent, write)


def run(args: argparse.Namespace) -> None:
    output: Path = args.output
    as_grid = bool(output.suffix) and not output.is_dir()
    as_stack = as_grid and output.suffix.lower() == ".npy"
    if as_grid and not as_stack and not names_a_picture(output):
        raise ValueError(f"Cannot write {output.suffix} images; end `--output` with .png, or name a folder.")
    if as_grid:
        check_output(output, [args.prompt_file, args.scheduler], args.overwrite)
    elif output.is_file():
        raise ValueError(f"{output} is a file; end `--output` with .png, or name a folder.")
    elif any(path.suffix in (".png", ".npy") for path in output.glob("[0-9]*")):
        raise ValueError(f"{output} already holds samples; name another folder.")
    prompts, call = arguments.prompts_of(args), arguments.call_arguments(args)
    pipe = arguments.open_model(args)
    if as_stack and not pipe.config.get("arrays"):
        raise ValueError("This model makes pictures; end `--output` with .png, or name a folder.")
    steps = arguments.swap_scheduler(pipe, args)
    if args.tolerance is None or args.num_inference_steps is not None:
        call["num_inference_steps"] = steps
    if args.tolerance is not None and isinstance(pipe, DDPMPipeline):
        pipe = LogSNRPipeline(pipe.unet, pipe.scheduler)
    count = len(prompts or args.class_labels) or 16 if args.num_images is None else args.num_images
    batches = generate(
        pipe, count, args.batch_size, args.seed, prompts, args.class_labels, as_grid and not as_stack, **call
    )
    images = tqdm((image for batch in batches for image in batch), total=count, leave=False)
    if as_stack:
        _save_array(np.stack(list(images)), output)
    elif as_grid:
        save_picture(contact_sheet(list(images)), output)
    else:
        for index, image in enumerate(images):
            if isinstance(image, np.ndarray):
                _save_array(image, output / f"{index:05d}.npy")
            else:
                save_picture(image, output / f"{index:05d}.png")
    print(f"Wrote {count} {'samples' if pipe.config.get('arrays') else 'images'} to {output}")
