"""Training images per second: our trainer beside the stock script's loop, with the same model, batch and precision.

It needs no network. On a GPU it uses the stock script's own UNet, 64 px and batch 16, and ends within 8 minutes.
"""

import argparse
import tempfile
import time
from functools import partial

import datasets
import numpy as np
from common import DEVICE, RESULTS, print_table, write_result
from PIL import Image
from stock_loop import StockRun

import diffusers_schedules as ds
from diffusers_schedules.training.trainer import Trainer
from diffusers_schedules.training.unets import unet_config

ON_GPU = DEVICE == "cuda"
WARM_UP, TIMED = (15, 100) if ON_GPU else (3, 15)


def rate(step, batch_size):
    """Images per second, and the seconds that warming up took."""
    marks = [time.perf_counter()]
    for count in (WARM_UP, TIMED):
        for _ in range(count):
            loss = step()
        assert np.isfinite(float(loss))
        marks.append(time.perf_counter())
    return TIMED * batch_size / (marks[2] - marks[1]), marks[1] - marks[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train_batch_size", type=int, default=16)
    batch_size = parser.parse_args().train_batch_size
    size, precision, workers = ("base", "bf16", 6) if ON_GPU else ("small", "no", 0)
    pixels = np.random.default_rng(0).integers(0, 256, (1984, 64, 64, 3), dtype=np.uint8)
    dataset, rates = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, pixels))}), {}
    stock = StockRun(unet_config(size, 64, 3), dataset, batch_size, 1000, 1e-4, precision, workers=workers)
    rates["stock loop"] = rate(stock.step, batch_size)
    del stock
    with tempfile.TemporaryDirectory() as folder:
        dataset.save_to_disk(f"{folder}/data")
        for compiled in (False, True) if ON_GPU else (False,):
            settings = ds.TrainingSettings(
                dataset_name=f"{folder}/data",
                output_dir=f"{folder}/run",
                model_size=size,
                train_batch_size=batch_size,
                max_train_steps=10_000,
                mixed_precision=precision,
                compile=compiled,
            )
            trainer = Trainer(settings)
            batches = trainer.batches.iterate(0, WARM_UP + TIMED, workers, ON_GPU)
            step = partial(trainer.learner.update, batches, batch_size)
            rates["ours, compiled" if compiled else "ours"] = rate(step, batch_size)
    rows = [[name, speed, speed / rates["stock loop"][0], warm_up] for name, (speed, warm_up) in rates.items()]
    print_table(["loop", "images per second", "ratio", "warm-up seconds"], rows)
    write_result(RESULTS / f"throughput-{DEVICE}.json", {"batch_size": batch_size, "rows": rows})


if __name__ == "__main__":
    main()
