"""Training images per second: `Trainer.run` beside the stock script's loop, with the same model, batch and precision.

It needs no network. On a GPU it uses the stock script's own UNet. On a CPU it counts the processor time of one thread.
"""

import argparse
import tempfile
import time

import datasets
import numpy as np
import torch
from common import DEVICE, RESULTS, clock, print_table, write_result
from PIL import Image
from stock_loop import StockRun

import diffusers_schedules as ds
from diffusers_schedules.training.trainer import Trainer
from diffusers_schedules.training.unets import unet_config

ON_GPU = DEVICE == "cuda"
SIZE, PRECISION, WORKERS = ("base", "bf16", 6) if ON_GPU else ("small", "no", 0)
# The two loops take turns of so many steps. The first turn is the warm-up.
TURN, TURNS = (20, 6) if ON_GPU else (3, 8)
# Side, channels, batch size and whether ours is compiled.
CASES = {
    "cuda": [(64, 3, 16, False), (64, 3, 16, True)],
    "cpu": [(64, 3, 16, False), (32, 3, 16, False), (28, 1, 64, False), (16, 3, 16, False), (16, 3, 16, True)],
}


def turn_seconds(trainer, stock):
    """Ours and stock's. The stock loop runs from inside ours, so all that `run` does between two steps counts."""
    marks, update = [], trainer.learner.update

    def take_turns(*arguments):
        if trainer.learner.step % TURN == 0:
            marks.append(clock())
            assert np.isfinite([stock.step() for _ in range(TURN)]).all()
            marks.append(clock())
        return update(*arguments)

    trainer.learner.update = take_turns
    trainer.run()
    lengths = np.diff(marks)
    return lengths[1::2], lengths[:-1:2]


def measure(side, channels, batch_size, compiled):
    pixels = np.random.default_rng(0).integers(0, 256, (1984, side, side, channels), dtype=np.uint8)
    dataset = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, pixels.squeeze()))})
    stock = StockRun(unet_config(SIZE, side, channels), dataset, batch_size, 1000, 1e-4, PRECISION, workers=WORKERS)
    with tempfile.TemporaryDirectory() as folder:
        dataset.save_to_disk(f"{folder}/data")
        settings = ds.TrainingSettings(
            dataset_name=f"{folder}/data",
            output_dir=f"{folder}/run",
            model_size=SIZE,
            train_batch_size=batch_size,
            max_train_steps=TURN * TURNS + 1,
            mixed_precision=PRECISION,
            dataloader_num_workers=WORKERS,
            eval_batch_size=0,
            compile=compiled,
        )
        start = time.perf_counter()
        ours, theirs = turn_seconds(Trainer(settings), stock)
    rates = (TURN * batch_size / float(np.median(turns[1:])) for turns in (ours, theirs))
    name = f"{side} px, batch {batch_size}{', compiled' if compiled else ''}"
    return [name, *rates, float(np.median(theirs[1:] / ours[1:])), time.perf_counter() - start]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no_compile", action="store_true", help="Leave out the compiled run, which takes minutes.")
    no_compile = parser.parse_args().no_compile
    if not ON_GPU:
        torch.set_num_threads(1)
    rows = [measure(*case) for case in CASES[DEVICE] if not (no_compile and case[-1])]
    print_table(["case", "ours, images a second", "stock loop", "ratio", "seconds for the whole case"], rows)
    write_result(RESULTS / f"throughput-{DEVICE}.json", {"rows": rows})


if __name__ == "__main__":
    main()
