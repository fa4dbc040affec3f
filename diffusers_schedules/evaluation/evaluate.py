"""How good a model is: distances to real images, likelihood, and loss by noise level."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline, UNet2DModel
from PIL import Image, ImageStat
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d
from tqdm.auto import tqdm

from diffusers_schedules.checks import check_count
from diffusers_schedules.evaluation.distances import LEVEL, colour_errors, frechet_distance, kernel_distance
from diffusers_schedules.evaluation.loading import generate, load_pipeline, load_scheduler
from diffusers_schedules.evaluation.real_images import RealImages, real_images
from diffusers_schedules.interop.model_pipeline import LogSNRModelPipeline
from diffusers_schedules.interop.pipeline import LogSNRPipeline
from diffusers_schedules.interop.sampling import DEFAULT_STEPS, bits_per_dim
from diffusers_schedules.interop.units import Units
from diffusers_schedules.losses.validation import validation_loss
from diffusers_schedules.training.arrays import ArrayFormat, is_array
from diffusers_schedules.training.batches import collated
from diffusers_schedules.training.codecs import Codec, LatentCodec
from diffusers_schedules.training.columns import BLANKS
from diffusers_schedules.training.images import ImageFormat, Record
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.sources import Source, Stream, chunks, pick, spread_sample

FEATURE_MODEL = "facebook/dinov2-small"
VALIDATION_IMAGES = 64
ARRAY_SIDE = 8


class Features:
    """Pooled features of a `transformers` vision model, after that model's own preprocessing."""

    def __init__(self, name: str = FEATURE_MODEL, device: torch.device | str = "cpu") -> None:
        from transformers import AutoImageProcessor, AutoModel

        self.processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        model = AutoModel.from_pretrained(name, trust_remote_code=False)
        self.model = getattr(model, "vision_model", model).to(device).eval()
        self.device = device

    @torch.no_grad()
    def __call__(self, images: Sequence[Image.Image]) -> Tensor:
        pixels = self.processor(images=[image.convert("RGB") for image in images], return_tensors="pt")["pixel_values"]
        output = self.model(pixel_values=pixels.to(self.device, self.model.dtype))
        # A ViT's pooler is often missing from its checkpoint and left random, so transformers give their first token.
        hidden = output.last_hidden_state
        return (hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))).to("cpu", torch.float32, copy=True)


def to_images(pixels: Tensor) -> list[Image.Image]:
    """(N, C, H, W) on [−1, 1] as 8-bit images."""
    arrays = ((pixels.float().cpu().clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 1).numpy()
    return [Image.fromarray(array[..., 0] if array.shape[2] == 1 else array) for array in arrays]


def _real_batches(source: Source, count: int, batch_size: int, seed: int) -> Iterable[list[Record]]:
    if isinstance(source, Stream):
        return chunks(source, count, batch_size)
    indices = np.random.default_rng(seed).permutation(len(source))[:count].tolist()
    return (pick(source, indices[start : start + batch_size]) for start in range(0, len(indices), batch_size))


@dataclass(frozen=True)
class _Measured:
    """A row for each image. Arrays have no colours."""

    features: Tensor
    colours: Tensor | None = None

    def every_other(self, start: int) -> "_Measured":
        return _Measured(self.features[start::2], None if self.colours is None else self.colours[start::2])

    def against(self, real: "_Measured") -> dict[str, Any]:
        return {
            "frechet_distance": frechet_distance(self.features, real.features),
            "kernel_distance": kernel_distance(self.features, real.features),
            **({} if self.colours is None or real.colours is None else colour_errors(self.colours, real.colours)),
            "samples": [len(self.features), len(real.features)],
        }


def _array_features(samples: Tensor) -> Tensor:
    """No pretrained network knows such data, so its values stand for it, averaged down to a few along each side."""
    height, width = (min(side, ARRAY_SIDE) for side in samples.shape[2:])
    return adaptive_avg_pool2d(samples.float().cpu(), (height, width)).flatten(1)


def _model_losses(
    pipe: DiffusionPipeline,
    real: RealImages,
    form: ImageFormat | ArrayFormat,
    likelihood_images: int,
    batch_size: int,
    seed: int,
) -> dict[str, Any]:
    """In what the network sees, without a class."""
    pipe = pipe if isinstance(pipe, LogSNRModelPipeline) else LogSNRModelPipeline(pipe.scheduler, pipe.unet, None, None)
    network, scheduler, vae = pipe.network, load_scheduler(pipe.scheduler), getattr(pipe, "vae", None)
    device, units = network.device, Units.of(pipe.config)
    codec = Codec(form, device) if vae is None else LatentCodec(form, device, vae, units, bf16=False)

    def model(sample: Tensor, timesteps: Tensor) -> Tensor:
        no_class = None if pipe.no_class is None else torch.full((len(sample),), pipe.no_class, device=device)
        return network(sample, timesteps, no_class).sample

    def samples_of(records: list[Record]) -> Tensor:
        parts = (collated(form, records[start : start + batch_size]) for start in range(0, len(records), batch_size))
        return torch.cat([codec.encode(part, torch.zeros_like) for part in parts]).to(network.dtype)

    samples = samples_of(spread_sample(real.source, VALIDATION_IMAGES))
    losses = validation_loss(model, scheduler, samples, seed=seed, batch_size=batch_size)
    results: dict[str, Any] = {"training_loss" if real.trained_on else "validation_loss": losses}
    if likelihood_images and vae is None and isinstance(form, ImageFormat):
        generator, bits = torch.Generator().manual_seed(seed), []
        batches = _real_batches(real.source, likelihood_images, batch_size, seed)
        for records in tqdm(batches, desc="Likelihood", leave=False):
            found = bits_per_dim(model, scheduler, samples_of(records), tolerance=1e-3, generator=generator)
            bits.append(found.value.cpu())
        results |= {"bits_per_dim": torch.cat(bits).mean().item(), "likelihood_images": sum(map(len, bits))}
    return results


def _measure_pictures(batches: Iterable[Sequence[Image.Image]], features: Features) -> tuple[_Measured, Image.Image]:
    """With the last picture, which shows their size and channels."""
    found, levels = [], []
    for images in batches:
        found.append(features(images))
        levels += [ImageStat.Stat(image).mean for image in images]
    return _Measured(torch.cat(found), torch.tensor(levels) * LEVEL - 1), images[-1]


def _picture_features(
    made: Iterable[Any], records: Iterable[list[Record]], real: RealImages, features: Features
) -> tuple[_Measured, _Measured, ImageFormat]:
    """Of the samples, and of real images at the samples' size."""
    samples, example = _measure_pictures(made, features)
    form = ImageFormat(example.size[::-1], len(example.getbands()), real.bit_depth, real.verbatim)
    return samples, _measure_pictures((to_images(form.centred(batch)) for batch in records), features)[0], form


def _arrays_features(
    made: Iterable[np.ndarray], records: Iterable[list[Record]], units: Units | None
) -> tuple[_Measured, _Measured, ArrayFormat]:
    found = []
    for arrays in map(torch.from_numpy, made):
        found.append(_array_features(units.standardised(arrays) if units else arrays))
    form = ArrayFormat(tuple(arrays.shape[1:]), units)
    real = [_array_features(collated(form, batch).pixels) for batch in records]
    return _Measured(torch.cat(found)), _Measured(torch.cat(real)), form


def evaluate(
    pipe: DiffusionPipeline,
    data: TrainingSettings | str | Path | None = None,
    *,
    num_images: int = 1000,
    num_inference_steps: int = DEFAULT_STEPS,
    likelihood_images: int = 16,
    feature_model: str = FEATURE_MODEL,
    batch_size: int = 16,
    seed: int = 0,
    **sampling: Any,
) -> dict[str, Any]:
    """Compare a pipeline's samples with real images.

    Args:
        pipe: A pipeline, or its folder or Hub id.
        data: A folder or hub id, or `TrainingSettings` that name one. By default the data that `train` trained
            the model on. Unless the settings name a `split`, held-out images are used where there are any.
        num_images: Samples to draw. Twice as many real images are used, so that the floor is at the same count.
        likelihood_images: Real images for bits per dimension; 0 leaves it out.
        feature_model: A `transformers` vision model.
        **sampling: `prompts`, `labels`, and arguments of the pipeline such as `guidance_scale`. The prompts are by
            default captions of the data.

    Returns:
        "real_images", which says what they were; "frechet_distance", "kernel_distance" and "samples"; for each
        channel of pictures "mean_colour_gap", the samples' mean less the data's in levels of 255, and
        "colour_spread_ratio", the spread of the samples' mean colours over the data's; the same under "floor", for real
        against real; for models without text "validation_loss" by log-SNR, which on the model's own training images is
        called "training_loss"; and for models of pixels "bits_per_dim".
    """
    check_count("num_images", num_images, least=2)
    check_count("likelihood_images", likelihood_images, least=0)
    if not isinstance(data, TrainingSettings):
        data = TrainingSettings(dataset_name=None if data is None else str(data))
    pipe = load_pipeline(pipe) if isinstance(pipe, str | Path) else pipe
    real = real_images(data, Path(pipe.name_or_path) if pipe.name_or_path else None)
    source = real.source
    available = 2 * num_images if isinstance(source, Stream) else len(source)
    if available < 4:
        raise ValueError(f"The data has {available} images; distances need at least 4.")
    count, examples = min(num_images, available // 2), spread_sample(source, VALIDATION_IMAGES)
    if is_array(examples[0]) != (on_arrays := bool(pipe.config.get("arrays"))):
        raise ValueError(f"This model makes {'arrays' if on_arrays else 'pictures'}, but the data is of another kind.")
    if not sampling.get("prompts") and "prompt" in signature(pipe.__call__).parameters:
        sampling["prompts"] = [record.caption for record in examples if record.caption not in BLANKS]

    batches = generate(pipe, count, batch_size, seed, num_inference_steps=num_inference_steps, **sampling)
    batches = tqdm(batches, desc="Sampling", total=-(-count // batch_size), leave=False)
    records = tqdm(_real_batches(source, 2 * count, batch_size, seed), desc="Real images", leave=False)
    made, found, form = (
        _arrays_features(batches, records, Units.of(pipe.config))
        if on_arrays
        else _picture_features(batches, records, real, Features(feature_model, pipe.device))
    )
    results = {"real_images": real.description} | made.against(found.every_other(0))
    results["floor"] = found.every_other(1).against(found.every_other(0))
    on_pixels = isinstance(getattr(pipe, "unet", None), UNet2DModel) and len(pipe.components) == 2
    if on_pixels or isinstance(pipe, LogSNRPipeline):
        results |= _model_losses(pipe, real, form, likelihood_images, batch_size, seed)
    return results
