"""Where benchmarks keep things, and what they ran on."""

import json
import os
import platform
import time
from pathlib import Path

import torch

HERE = Path(__file__).parent
CACHE, RESULTS, PICTURES = HERE / "cache", HERE / "results", HERE.parent / "docs" / "pictures"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def hardware():
    threads = f"{platform.machine()} CPU, {torch.get_num_threads()} of {os.cpu_count()} cores"
    return f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else threads}, torch {torch.__version__}"


def clock():
    """Seconds. On a CPU it is processor time, which leaves out what other programs take."""
    if DEVICE == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def write_result(path, result):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"hardware": hardware(), **result}, indent=1) + "\n")


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
    print()
