"""Fits to and from the `tuned` entry of a config."""

import base64
import math
from collections.abc import Mapping
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from diffusers_schedules.checks import check_count
from diffusers_schedules.tuning.refiner import VIEWS, Refiner, part_sizes
from diffusers_schedules.tuning.sampler import Fit, refined_steps, term_counts
from diffusers_schedules.tuning.spectrum import band_count

MAX_SAMPLE_SIZE = 2**28
MAX_STEPS = 32
Report = dict[int, dict[str, float]]


class StoredFit(TypedDict):
    log_snr: list[float]
    gains: str
    refiners: list[str]
    request: list[float]


class Stored(TypedDict):
    shape: list[int]
    mean: str | None
    fits: dict[str, StoredFit]
    report: dict[str, dict[str, float]]


def encode(values: Tensor, dtype: str = "<f4") -> str:
    """Little-endian floats in base64: exact, and a quarter of the size of a JSON list."""
    return base64.b64encode(values.detach().cpu().numpy().astype(dtype).tobytes()).decode()


def decode(text: str, dtype: str = "<f4") -> Tensor:
    values = torch.from_numpy(np.frombuffer(base64.b64decode(text, validate=True), dtype).astype(np.float32))
    if not values.isfinite().all():
        raise ValueError("it holds a non-finite number")
    return values


def encode_refiner(refiner: Refiner) -> str:
    return encode(torch.cat([refiner.weights, refiner.scales]), "<f2")


def decode_refiner(text: str, shape: tuple[int, ...]) -> Refiner:
    channels, _, _ = shape
    return Refiner(*decode(text, "<f2").split([sum(part_sizes(channels)), VIEWS * channels + 1]))


def write(fits: Mapping[int, Fit], report: Report) -> Stored:
    """The fits share one shape and mean."""
    one = next(iter(fits.values()), None)
    entries: dict[str, StoredFit] = {
        str(calls): {
            "log_snr": [max(level, -1e3) for level in fit.log_snr],
            "gains": encode(torch.cat(fit.gains).nan_to_num()),
            "refiners": [encode_refiner(refiner) for refiner in fit.refiners.values()],
            "request": fit.request,
        }
        for calls, fit in fits.items()
    }
    return {
        "shape": list(one.shape) if one else [],
        "mean": None if one is None or one.mean is None else encode(one.mean),
        "fits": entries,
        "report": {str(calls): errors for calls, errors in report.items()},
    }


def _read_fit(calls: int, entry: StoredFit, shape: tuple[int, ...], mean: Tensor | None) -> Fit:
    check_count("a fit's step count", calls, most=MAX_STEPS)
    if len(entry["log_snr"]) != calls:
        raise ValueError("a fit has the wrong number of levels")
    refiners = [decode_refiner(text, shape) for text in entry.get("refiners", [])]
    counts = term_counts(calls, bool(refiners))
    gains = list(decode(entry["gains"]).view(sum(counts), band_count(shape)).split(counts))
    by_step = dict(zip(refined_steps(calls), refiners, strict=bool(refiners)))
    return Fit(shape, [float(level) for level in entry["log_snr"]], entry["request"], mean, gains, by_step)


def read(stored: Stored) -> dict[int, Fit]:
    try:
        shape = tuple(stored["shape"])
        check_count("the rank of `shape`", len(shape), 0, 8)
        for size in shape:
            check_count("a side of `shape`", size)
        check_count("the size of `shape`", math.prod(shape), most=MAX_SAMPLE_SIZE)
        mean = decode(stored["mean"]) if stored["mean"] else None
        return {int(calls): _read_fit(int(calls), entry, shape, mean) for calls, entry in stored["fits"].items()}
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"The config's `tuned` entry is damaged ({error!r:.200}); restore it or tune again.") from None
