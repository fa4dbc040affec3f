"""The pipeline of a trained network that is no pixel UNet: a transformer, or a model of latents or of arrays."""

from typing import Any, Optional

import torch
from diffusers import ImagePipelineOutput, ModelMixin, SchedulerMixin
from diffusers.utils import numpy_to_pil
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image
from torch import Tensor

from diffusers_schedules.checks import check_choice, check_count
from diffusers_schedules.interop.pipeline import LogSNRPipeline, LogSNRPipelineOutput
from diffusers_schedules.interop.sampling import DEFAULT_MAX_CALLS, sample
from diffusers_schedules.interop.units import Units

# The deviations from the mean that are black and white in a picture of standardised data.
SHOWN_DEVIATIONS = 2.5


def downscale_of(vae: Any) -> int:
    """How many pixels a latent has along each side."""
    return getattr(vae, "spatial_compression_ratio", None) or 2 ** (len(vae.config.block_out_channels) - 1)


def previews(samples: Tensor, standardised: bool = False) -> list[Image.Image]:
    """Pictures of the first three channels, or of the first if there are fewer."""
    shown = samples[:, : 3 if samples.shape[1] >= 3 else 1].float() / (SHOWN_DEVIATIONS if standardised else 1)
    return numpy_to_pil((shown / 2 + 0.5).clamp(0, 1).cpu().permute(0, 2, 3, 1).numpy())


class LogSNRModelPipeline(LogSNRPipeline):
    """Samples a `UNet2DModel` or a `DiTTransformer2DModel` of pictures, latents or arrays.

    Args:
        scheduler: One of ours, or a stock one, which is imported.
        unet, transformer: The network; pass one of them.
        vae: The autoencoder whose latents the network learned.
        class_names: The name of each class label.
        data_mean, data_std: For each channel, what turns the network's samples into latents, or into the data's units.
        arrays: The data is no pictures. `images` is then an array (N, C, H, W) in its units, or a tensor for
            `output_type="pt"`; "pil" gives previews.
    """

    model_cpu_offload_seq = "unet->transformer->vae"
    _optional_components = ["unet", "transformer", "vae"]  # noqa: RUF012

    def __init__(
        self,
        scheduler: SchedulerMixin,
        unet: Optional[ModelMixin] = None,  # noqa: UP045
        transformer: Optional[ModelMixin] = None,  # noqa: UP045
        vae: Optional[ModelMixin] = None,  # noqa: UP045
        class_names: Optional[dict[str, int]] = None,  # noqa: UP045
        data_mean: Optional[list[float]] = None,  # noqa: UP045
        data_std: Optional[list[float]] = None,  # noqa: UP045
        arrays: bool = False,
    ) -> None:
        if (unet is None) == (transformer is None):
            raise ValueError("Pass a `unet` or a `transformer`, and not both.")
        super().__init__(unet, scheduler, class_names)
        self.register_modules(transformer=transformer, vae=vae)
        self.register_to_config(data_mean=data_mean, data_std=data_std, arrays=arrays)

    @property
    def network(self) -> Any:
        return self.transformer if self.unet is None else self.unet

    @property
    def no_class(self) -> int | None:
        return (
            self.transformer.config.num_embeds_ada_norm
            if self.unet is None
            else (n := self.unet.config.num_class_embeds) and n - 1
        )

    def _finished(self, samples: Tensor, output_type: str | None) -> object:
        units = Units.of(self.config)
        if self.config.arrays and output_type == "pil":
            return previews(samples, standardised=units is not None)
        data = units.restored(samples) if units else samples
        if self.config.arrays:
            return data if output_type == "pt" else data.float().cpu().numpy()
        if output_type == "latent":
            return data
        images = data if self.vae is None else self.vae.decode(data.to(self.vae.dtype))[0]
        pixels = (images / 2 + 0.5).clamp(0, 1)
        if output_type == "pt":
            return pixels
        result = pixels.float().cpu().permute(0, 2, 3, 1).numpy()
        return result if output_type == "np" else self.numpy_to_pil(result)

    def _labels(self, class_labels: list[int] | list[str] | Tensor | None, count: int) -> Tensor | None:
        if self.no_class is None:
            if class_labels is not None:
                raise ValueError("This model has no classes; leave `class_labels` out.")
            return None
        if class_labels is None:
            return torch.full((count,), self.no_class)
        names, numbers = self.config.class_names or {}, []
        for label in class_labels.tolist() if isinstance(class_labels, Tensor) else class_labels:
            if isinstance(label, str):
                check_choice("class", label, names)
            numbers.append(names[label] if isinstance(label, str) else label)
            check_count("class_labels", numbers[-1], 0, self.no_class)
        return torch.tensor(numbers)

    @torch.no_grad()
    def __call__(
        self,
        batch_size: int = 1,
        generator: torch.Generator | list[torch.Generator] | None = None,
        num_inference_steps: int | None = None,
        tolerance: float | None = None,
        max_calls: int = DEFAULT_MAX_CALLS,
        class_labels: list[int] | list[str] | Tensor | None = None,
        guidance_scale: float | None = None,
        output_type: str | None = None,
        return_dict: bool = True,
    ) -> ImagePipelineOutput:
        """`batch_size` images, or one for each of `class_labels`. `guidance_scale` is 2 by default; 1 is none."""
        network, device = self.network, self._execution_device
        count = batch_size if class_labels is None else len(class_labels)
        labels, guidance = self._labels(class_labels, count), 2.0 if guidance_scale is None else guidance_scale
        size = network.config.sample_size
        shape = (count, network.config.in_channels, *((size, size) if isinstance(size, int) else size))
        noise = randn_tensor(shape, generator=generator, device=device, dtype=network.dtype)

        def model(state: Tensor, timesteps: Tensor) -> Tensor:
            if labels is None or class_labels is None or guidance == 1:
                return network(state, timesteps, None if labels is None else labels.to(device)).sample
            both = torch.cat([labels, torch.full_like(labels, self.no_class or 0)]).to(device)
            wanted, neutral = network(torch.cat([state, state]), timesteps.repeat(2), both).sample.chunk(2)
            return neutral + guidance * (wanted - neutral)

        vars(model)["config"] = network.config
        options: dict[str, Any] = {"tolerance": tolerance, "max_calls": max_calls, "generator": generator}
        samples, report = sample(model, self.scheduler, noise, num_inference_steps, **options)
        result = self._finished(samples, output_type)
        self.maybe_free_model_hooks()
        return LogSNRPipelineOutput(result, report) if return_dict else (result,)
