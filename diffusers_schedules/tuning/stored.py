"""Fits to and from the `tuned` entry of a config."""

import base64
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from diffusers_schedules.checks import check_count
from diffusers_schedules.tuning.layout import Layout
from diffusers_schedules.tuning.refiner import VIEWS, WIDEST, Refiners, layer_shapes, part_sizes
from diffusers_schedules.tuning.sampler import FIXED_TERMS, Fit, Scope
from diffusers_schedules.tuning.spectrum import BANDS, MEAN_CHANNELS, MEAN_FREQUENCIES

MAX_SAMPLE_SIZE = 2**28
MAX_STEPS, MAX_STEP_COUNTS = 32, 8
# JSON has no infinity.
PURE_NOISE = -1e3
Report = dict[int, dict[str, float]]


class StoredFit(TypedDict):
    log_snr: list[float]
    gains: str
    refiners: str
    width: int


class StoredSampler(TypedDict):
    sigmas: list[float]
    fits: list[StoredFit]


class Stored(TypedDict):
    shape: list[int]
    latent_size: list[int] | None
    side: int
    mean: str | None
    resizable: bool
    obedient: bool
    switches: bool
    guidance: list[float]
    samplers: dict[str, StoredSampler]
    report: dict[str, dict[str, float]]


class Sampler(NamedTuple):
    """For one step count, `fits[step]` serves a run that starts at that step. `sigmas` is what the pipeline passed."""

    sigmas: list[float]
    fits: list[Fit]


class Tuning(NamedTuple):
    scope: Scope
    samplers: dict[int, Sampler]
    report: Report


def encode(values: Tensor, dtype: str = "<f4") -> str:
    """Little-endian floats in base64: exact, and a quarter of the size of a JSON list."""
    return base64.b64encode(values.detach().nan_to_num().numpy().astype(dtype).tobytes()).decode()


def decode(text: str, dtype: str = "<f4") -> Tensor:
    values = torch.from_numpy(np.frombuffer(base64.b64decode(text, validate=True), dtype).astype(np.float32))
    if not values.isfinite().all():
        raise ValueError("it holds a non-finite number")
    return values


def known_terms(calls: int) -> Tensor:
    """[step, term]: a step has gains only for the calls so far."""
    return torch.ones(calls, FIXED_TERMS + calls, dtype=torch.bool).tril(FIXED_TERMS)


def write_fit(fit: Fit) -> StoredFit:
    refiners = fit.refiners
    return {
        "log_snr": fit.log_snr.clamp(min=PURE_NOISE).tolist(),
        "gains": encode(fit.gains[known_terms(len(fit.gains))]),
        "refiners": encode(torch.cat([refiners.weights, refiners.scales], dim=1), "<f2") if refiners else "",
        "width": refiners.width if refiners else 0,
    }


def write(tuning: Tuning) -> Stored:
    scope = tuning.scope
    return {
        "shape": list(scope.shape),
        "latent_size": list(scope.latent_size) if scope.latent_size else None,
        "side": scope.side,
        "mean": None if scope.mean is None else encode(scope.mean),
        "resizable": scope.resizable,
        "obedient": scope.obedient,
        "switches": scope.switches,
        "guidance": list(scope.guidance),
        "samplers": {
            str(calls): {"sigmas": sigmas, "fits": [write_fit(fit) for fit in fits]}
            for calls, (sigmas, fits) in tuning.samplers.items()
        },
        "report": {str(calls): errors for calls, errors in tuning.report.items()},
    }


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        with torch.inference_mode(False):
            yield
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"The config's `tuned` entry is damaged ({error!r:.200}); restore it or tune again.") from None


def checked_shape(sizes: list[int]) -> tuple[int, ...]:
    check_count("a shape's rank", len(sizes), 0, 8)
    for size in sizes:
        check_count("a shape's side", size)
    check_count("a shape's size", math.prod(sizes), most=MAX_SAMPLE_SIZE)
    return tuple(sizes)


def _read_fit(entry: StoredFit, calls: int, channels: int) -> Fit:
    log_snr = torch.tensor([float(level) for level in entry["log_snr"]], dtype=torch.float64)
    if len(log_snr) != calls or not log_snr.isfinite().all() or not (log_snr.diff() > 0).all():
        raise ValueError(f"a fit does not have {calls} rising levels")
    gains, known = torch.zeros(calls, FIXED_TERMS + calls, BANDS).float(), known_terms(calls)
    gains[known] = decode(entry["gains"]).view(int(known.sum()), BANDS)
    if not entry["refiners"]:
        return Fit(log_snr, gains)
    check_count("a refiner's width", entry["width"], most=WIDEST)
    sizes = [sum(part_sizes(layer_shapes(channels, entry["width"]))), VIEWS * channels + 1]
    weights, scales = decode(entry["refiners"], "<f2").view(calls, -1).split(sizes, dim=1)
    if not (scales > 0).all():
        raise ValueError("a refiner has a scale that is not positive")
    return Fit(log_snr, gains, Refiners(weights, scales, entry["width"]))


@refusing_damage()
def read(stored: Stored) -> Tuning:
    shape, latent_size = checked_shape(stored["shape"]), None
    if stored["latent_size"]:
        channels, height, width = checked_shape(stored["latent_size"])
        latent_size = channels, height, width
    size, mean = Layout.of(shape, latent_size).size, decode(stored["mean"]) if stored["mean"] else None
    if mean is not None:
        mean = mean.view(*map(min, size, (MEAN_CHANNELS, MEAN_FREQUENCIES, MEAN_FREQUENCIES)))
    check_count("side", stored["side"], 0, MAX_SAMPLE_SIZE)
    check_count("the number of samplers", len(stored["samplers"]), 0, MAX_STEP_COUNTS)
    samplers = {}
    for key, sampler in stored["samplers"].items():
        check_count("a step count", calls := int(key), most=MAX_STEPS)
        check_count("the number of fits", len(sampler["fits"]), most=calls)
        fits = [_read_fit(entry, calls - step, size[0]) for step, entry in enumerate(sampler["fits"])]
        samplers[calls] = Sampler([float(sigma) for sigma in sampler["sigmas"]], fits)
    report = {int(key): {k: float(errors[k]) for k in ("before", "after")} for key, errors in stored["report"].items()}
    flags = bool(stored["resizable"]) and mean is None, bool(stored["obedient"]), bool(stored["switches"])
    scope = Scope(shape, latent_size, stored["side"], mean, *flags, tuple(map(float, stored["guidance"])))
    return Tuning(scope, samplers, report)
