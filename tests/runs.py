"""Small data and commands for tests of the trainer."""

import os
import subprocess
import sys

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from diffusers_schedules.training.checkpoints import checkpoints_in, load_state

COLOURS = {"blue": (30, 30, 220), "red": (220, 30, 30)}


def colour_folder(folder, each=7):
    """Two classes of nearly plain 8×10 images."""
    random = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(each):
            Image.fromarray((colour + random.integers(-9, 9, (8, 10, 3))).astype(np.uint8)).save(
                folder / name / f"{index}.png"
            )
    return folder


def environment(gpu=False, **variables):
    return (
        os.environ
        | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
        | {name: str(value) for name, value in variables.items()}
    )


def python(*arguments, check=True, gpu=False, cwd=None, **variables):
    command = [sys.executable, *map(str, arguments)]
    run = subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=environment(gpu, **variables), timeout=400
    )
    assert not check or run.returncode == 0, run.stdout + run.stderr
    return run


def weights_of(folder):
    return load_file(folder / "unet" / "diffusion_pytorch_model.safetensors")


def assert_same_state(first, second, tolerance=0.0):
    """Weights, EMA, learned schedule and adaptive statistics of the last checkpoints."""
    states = [load_state(checkpoints_in(folder)[-1]) for folder in (first, second)]
    parts = [[s["step"], s["weights"], s["ema"]["shadow_params"], s["objective"]] for s in states]
    torch.testing.assert_close(*parts, atol=tolerance, rtol=tolerance)


def assert_same_run(first, second, tolerance=0.0):
    """Also the UNets that were saved."""
    assert_same_state(first, second, tolerance)
    torch.testing.assert_close(weights_of(first), weights_of(second), atol=tolerance, rtol=tolerance)
