"""How good a model is: distances to real images, likelihood, and loss by noise level."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import UNet2DModel
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from diffusers_schedules.checks import check_count
from diffusers_schedules.evaluation.distances import frechet_distance, kernel_distance
from diffusers_schedules.evaluation.loading import generate, load_pipeline, load_scheduler
from diffusers_schedules.evaluation.real_images import RealImages, real_images
from diffusers_schedules.interop.sampling import DEFAULT_STEPS, bits_per_dim
from diffusers_schedules.losses.validation import validation_loss
from diffusers_schedules.training.images import ImageFormat
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.sources import Source, Stream, chunks, pick, spread_sample

FEATURE_MODEL = "facebook/dinov2-small"
VALIDATION_IMAGES = 64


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


def _real_batches(source: Source, count: int, batch_size: int, seed: int) -> Iterable[list[Any]]:
    if isinstance(source, Stream):
        return chunks(source, count, batch_size)
    indices = np.random.default_rng(seed).permutation(len(source))[:count].tolist()
    return (pick(source, indices[start : start + batch_size]) for start in range(0, len(indices), batch_size))


def _distances(first: Tensor, second: Tensor) -> dict[str, Any]:
    return {
        "frechet_distance": frechet_distance(first, second),
        "kernel_distance": kernel_distance(first, second),
        "samples": [len(first), len(second)],
    }


def _model_losses(
    pipe: Any, real: RealImages, form: ImageFormat, likelihood_images: int, batch_size: int, seed: int
) -> dict[str, Any]:
    unet, scheduler = pipe.unet, load_scheduler(pipe.scheduler)
    source, classes = real.source, unet.config.num_class_embeds

    def model(sample: Tensor, timesteps: Tensor) -> Tensor:
        no_class = torch.full((len(sample),), classes - 1, device=sample.device) if classes else None
        return unet(sample, timesteps, no_class).sample

    images = form.centred(spread_sample(source, VALIDATION_IMAGES)).to(unet.device, unet.dtype)
    losses = validation_loss(model, scheduler, images, seed=seed, batch_size=batch_size)
    results: dict[str, Any] = {"training_loss" if real.trained_on else "validation_loss": losses}
    if likelihood_images:
        generator, bits = torch.Generator().manual_seed(seed), []
        for records in tqdm(_real_batches(source, likelihood_images, batch_size, seed), desc="Likelihood", leave=False):
            images = form.centred(records).to(unet.device, unet.dtype)
            bits.append(bits_per_dim(model, scheduler, images, tolerance=1e-3, generator=generator).value.cpu())
        results |= {"bits_per_dim": torch.cat(bits).mean().item(), "likelihood_images": sum(map(len, bits))}
    return results


def evaluate(
    pipe: Any,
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
        **sampling: `prompts`, `labels`, and arguments of the pipeline such as `guidance_scale`.

    Returns:
        "real_images", which says what they were; "frechet_distance", "kernel_distance" and "samples"; the same under
        "floor", for real against real; and for pixel UNets "bits_per_dim" and, by log-SNR, "validation_loss", which on
        the model's own training images is called "training_loss".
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
    features, count = Features(feature_model, pipe.device), min(num_images, available // 2)

    made = []
    batches = generate(pipe, count, batch_size, seed, num_inference_steps=num_inference_steps, **sampling)
    for images in tqdm(batches, desc="Sampling", total=-(-count // batch_size), leave=False):
        made.append(features(images))
    form = ImageFormat(images[0].size[::-1], len(images[0].getbands()), real.bit_depth, real.verbatim)
    records = tqdm(_real_batches(source, 2 * count, batch_size, seed), desc="Real images", leave=False)
    found = torch.cat([features(to_images(form.centred(batch))) for batch in records])
    results = {"real_images": real.description} | _distances(torch.cat(made), found[::2])
    results["floor"] = _distances(found[1::2], found[::2])
    if isinstance(getattr(pipe, "unet", None), UNet2DModel) and len(pipe.components) == 2:
        results |= _model_losses(pipe, real, form, likelihood_images, batch_size, seed)
    return results
