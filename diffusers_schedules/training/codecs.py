"""From what the loader gives to the samples that the network learns: as they are, or through an autoencoder."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from diffusers_schedules.interop.model_pipeline import downscale_of
from diffusers_schedules.interop.units import Units
from diffusers_schedules.training.arrays import ArrayFormat, Moments
from diffusers_schedules.training.batches import Batch, Batches, Format, moved
from diffusers_schedules.training.cache import Cache
from diffusers_schedules.training.images import Frame, ImageFormat, Record
from diffusers_schedules.training.sources import chunks

NoiseLike = Callable[[Tensor], Tensor]


def fixed_noise() -> NoiseLike:
    """One stream that is the same in every run, for measuring what a codec gives."""
    generator = torch.Generator().manual_seed(0)
    return lambda like: torch.randn(like.shape, generator=generator).to(like)


class Codec:
    """Pixels and arrays, which the network learns as `form` reads them. `units` are those of what it learns."""

    vae: Any = None
    downscale = 1

    def __init__(self, form: ImageFormat | ArrayFormat, device: torch.device, units: Units | None = None) -> None:
        self.form, self.device, self.units = form, device, units

    def encode(self, batch: Batch, noise_like: NoiseLike) -> Tensor:
        return moved(batch.pixels, self.device)

    def fill(self, path: Path, batches: Batches) -> None:
        """Cache the encoding of all that `batches` may take."""

    def cached(self, path: Path, held: ExitStack) -> Format:
        """What reads that cache."""
        return self.form


def stated_units(config: Any) -> Units:
    """The scale that an autoencoder's config gives its latents, which a pretrained network has learned."""
    mean = config.get("latents_mean") or [config.get("shift_factor") or 0.0]
    std = config.get("latents_std") or [1.0] * len(mean)
    return Units(tuple(mean), tuple(value / config.scaling_factor for value in std))


def _key(record: Record, flip: bool) -> str:
    return f"{flip:d}{record.name}"


@dataclass(frozen=True)
class CachedLatents:
    """Gives the posterior of each image's centre crop, without opening the image."""

    cache: Cache
    encoded: ClassVar[bool] = True

    def example(self, record: Record, place: float = 0.5, flip: bool = False) -> tuple[np.ndarray, Frame]:
        entry = self.cache[_key(record, flip)]
        return entry["posterior"].numpy(), tuple(entry["frame"].tolist())


class LatentCodec(Codec):
    """A frozen autoencoder. Its posterior is sampled afresh each time, also from the cache."""

    def __init__(
        self, form: ImageFormat | ArrayFormat, device: torch.device, vae: Any, units: Units | None, bf16: bool
    ) -> None:
        super().__init__(form, device, units)
        # It keeps its float32 weights, because they are saved again, and some overflow in fp16.
        self.vae, self.bf16 = vae.requires_grad_(False).eval().to(device), bf16
        self.downscale = downscale_of(vae)

    @torch.no_grad()
    def _posterior(self, pixels: Tensor) -> Tensor:
        """The mean and the deviation, stacked after the batch's axis."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            found = self.vae.encode(moved(pixels, self.device).to(self.vae.dtype))[0]
        parts = (found, torch.zeros_like(found)) if isinstance(found, Tensor) else (found.mean, found.std)
        return torch.stack(parts, 1).float()

    def encode(self, batch: Batch, noise_like: NoiseLike) -> Tensor:
        mean, std = (moved(batch.pixels, self.device) if batch.encoded else self._posterior(batch.pixels)).unbind(1)
        latents = mean + std * noise_like(mean)
        return self.units.standardised(latents) if self.units else latents

    @torch.no_grad()
    def decode(self, samples: Tensor) -> Tensor:
        assert self.units
        with torch.autocast(self.device.type, enabled=False):
            return self.vae.decode(self.units.restored(samples).to(self.vae.dtype))[0]

    def measured(self, batches: list[Batch]) -> Units:
        """An autoencoder's own `scaling_factor` suits its authors' data, or is a default that nobody set."""
        moments, noise_like = Moments(), fixed_noise()
        for batch in batches:
            latents = self.encode(batch, noise_like)
            moments.add(["The autoencoder's output"] * len(latents), list(latents.cpu().numpy()))
        # One deviation for all, so that channels that the decoder hardly reads stay faint.
        return replace(moments.units(), std=(float(np.sqrt(moments.variance.mean())) or 1.0,) * len(moments.mean))

    def fill(self, path: Path, batches: Batches) -> None:
        cache, flips = Cache(path), (False, True)[: 1 + batches.random_flip]
        known = cache.keys()
        for records in tqdm(chunks(batches.source, size=16 * batches.size), desc="Caching latents", leave=False):
            wanted = [(record, flip) for record in records for flip in flips if _key(record, flip) not in known]
            entries = []
            for start in range(0, len(wanted), batches.size):
                part = [
                    (_key(r, flip), *batches.image_format.example(r, 0.5, flip))
                    for r, flip in wanted[start:][: batches.size]
                ]
                for _, alike in groupby(part, lambda each: each[1].shape):
                    keys, pixels, frames = zip(*alike)
                    posteriors = self._posterior(torch.from_numpy(np.stack(pixels))).cpu()
                    for key, posterior, frame in zip(keys, posteriors, frames):
                        entries.append((key, {"posterior": posterior, "frame": torch.tensor(frame)}))
            if entries:
                cache.add(entries)

    def cached(self, path: Path, held: ExitStack) -> Format:
        return CachedLatents(held.enter_context(closing(Cache(path))))
