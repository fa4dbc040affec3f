"""Training a `Refiner` on what least squares leaves over. It needs no model calls."""

import math

import torch
from torch import Tensor

from diffusers_schedules.tuning.errors import visible_error
from diffusers_schedules.tuning.refiner import CONTEXT, Refiner, layer_shapes

# These two keep the largest tuned scheduler under 1 MB.
MAX_CHANNELS = 16
MAX_CALLS = 12
MIN_SAMPLES = 16
CHECKED_SHARE = 1 / 10
CHECK_EVERY = 40
BATCH_SIZE = 8
UPDATES_PER_SAMPLE, MAX_UPDATES = 6, 1500
LEARNING_RATE, WEIGHT_DECAY = 0.01, 0.2
# As a share of the squared error that there is to remove.
FLOOR = 0.01
# Scales are stored as float16.
SCALE_RANGE = (1e-4, 1e4)


def can_refine(samples: Tensor, calls: int) -> bool:
    return samples.ndim == 4 and samples.shape[1] <= MAX_CHANNELS and len(samples) >= MIN_SAMPLES and calls <= MAX_CALLS


def _initial_weights(channels: int, generator: torch.Generator) -> Tensor:
    """Every kernel starts as its centre and the output at zero; from random kernels the network memorises sooner."""
    parts, shapes = [], layer_shapes(channels)
    for gain, (outputs, inputs, side, _) in zip((2, *[1] * (len(shapes) - 2), 0), shapes):
        drawn = gain * (2 * torch.rand(outputs, inputs + 1, generator=generator) - 1) / inputs**0.5
        parts += [torch.nn.functional.pad(drawn[:, 1:, None, None], [side // 2] * 4).flatten(), drawn[:, 0]]
    return torch.cat(parts)


def _crops(pairs: Tensor, generator: torch.Generator) -> Tensor:
    limits = (len(pairs), *(max(1, side - CONTEXT + 1) for side in pairs.shape[2:]))
    places = zip(*(torch.randint(limit, (BATCH_SIZE,), generator=generator).tolist() for limit in limits))
    return torch.stack([pairs[row, :, top : top + CONTEXT, left : left + CONTEXT] for row, top, left in places])


@torch.inference_mode(False)
@torch.enable_grad()
def train_refiner(views: Tensor, missing: Tensor) -> Refiner:
    """A network from `views` to `missing`, with the weights that did best on samples it was not trained on."""
    generator = torch.Generator().manual_seed(0)
    channels, checked = missing.shape[1], math.ceil(CHECKED_SHARE * len(views))
    pairs = torch.cat([views, missing], dim=1)[checked:]
    sizes = torch.linalg.vector_norm(pairs, dim=(0, 2, 3)) / pairs[:, 0].numel() ** 0.5
    scales = torch.cat([sizes[:-channels], sizes[-channels:].mean(0, keepdim=True)])
    scales = scales.nan_to_num().clamp(*SCALE_RANGE).half().float()
    refiner = Refiner(_initial_weights(channels, generator).requires_grad_(), scales)
    floor = FLOOR * float(scales[-1]) ** 2
    optimizer = torch.optim.AdamW([refiner.weights], LEARNING_RATE, (0.9, 0.99), weight_decay=WEIGHT_DECAY)
    updates = min(MAX_UPDATES, UPDATES_PER_SAMPLE * len(views))
    candidates = []
    for update in range(updates + 1):
        if update % CHECK_EVERY == 0 or update == updates:
            candidate = Refiner(refiner.weights.detach().half().float(), scales)
            error = visible_error(candidate(views[:checked]) - missing[:checked], floor).nan_to_num(math.inf)
            candidates.append((float(error), update, candidate))
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((update + 1) / 20, 1 - update / updates)
        batch = _crops(pairs, generator)
        visible_error(refiner(batch[:, :-channels]) - batch[:, -channels:], floor).backward()
        optimizer.step()
        optimizer.zero_grad()
    return min(candidates)[2]
