"""The `tuned` entry of formats 1 and 2, rewritten as today's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from diffusers_schedules.checks import check_count
from diffusers_schedules.tuning import stored
from diffusers_schedules.tuning.refiner import NARROW, VIEWS, Refiners, layer_shapes, part_sizes
from diffusers_schedules.tuning.sampler import FIXED_TERMS, Fit
from diffusers_schedules.tuning.spectrum import BANDS

OLD_VIEWS = 5


def _refiners(texts: list[str], calls: int, channels: int) -> Refiners:
    """Only the first and last steps had one. They lacked the later inputs and the gains, which get zero weights."""
    shapes = layer_shapes(channels, NARROW)
    old = [(NARROW, OLD_VIEWS * channels, 1, 1), *shapes[1:-1], (channels, NARROW, 1, 1)]
    decoded = [stored.decode(text, "<f2").split([*part_sizes(old), OLD_VIEWS * channels, 1]) for text in texts]
    weights, scales = torch.zeros(calls, sum(part_sizes(shapes))), torch.ones(calls, VIEWS * channels + 1)
    for step, (*parts, inputs, output) in zip(sorted({0, calls - 1}), decoded, strict=True):
        parts[0] = pad(parts[0].view(NARROW, -1), (0, shapes[0][1] - old[0][1])).flatten()
        weights[step] = torch.cat([pad(part, (0, size - len(part))) for part, size in zip(parts, part_sizes(shapes))])
        scales[step, : len(inputs)], scales[step, -1:] = inputs, output
    return Refiners(weights, scales)


def _gains(text: str, calls: int, bands: int, refined: bool) -> Tensor:
    """The first refinement was a term only once it existed."""
    known = stored.known_terms(calls)
    known[: 1 if refined else calls, FIXED_TERMS - 1] = False
    gains = torch.zeros(*known.shape, BANDS).float()
    gains[known] = stored.decode(text).view(int(known.sum()), bands)
    return gains


@stored.refusing_damage()
def migrated(old: dict[str, Any]) -> stored.Stored:
    shape = stored.checked_shape(old["shape"])
    check_count("the number of fits", len(old["fits"]), 0, stored.MAX_STEP_COUNTS)
    is_image, samplers = len(shape) == 3, dict[str, stored.StoredSampler]()
    for key, entry in old["fits"].items():
        check_count("a step count", calls := int(key), most=stored.MAX_STEPS)
        texts = entry.get("refiners")
        gains = _gains(entry["gains"], calls, BANDS if is_image else 1, bool(texts))
        refiners = _refiners(texts, calls, shape[0]) if texts else None
        fit = Fit(torch.tensor([float(level) for level in entry["log_snr"]], dtype=torch.float64), gains, refiners)
        samplers[key] = {"sigmas": entry["request"][:calls], "fits": [stored.write_fit(fit)]}
    return {
        "shape": list(shape),
        "latent_size": None,
        "side": max(shape[1:]) if is_image else 0,
        "mean": old["mean"],
        "resizable": False,
        "obedient": False,
        "switches": True,
        "guidance": [],
        "samplers": samplers,
        "report": old.get("report", {}),
    }
