"""The pipeline of a trained network that is no pixel UNet: a transformer, or a model of latents or of arrays."""

from dataclasses import dataclass
from typing import Optional

import numpy as np
from diffusers import ModelMixin, SchedulerMixin
from diffusers.utils import BaseOutput, numpy_to_pil
from PIL import Image
from torch import Tensor

from diffusers_schedules.interop.pipeline import LogSNRPipeline, LogSNRPipelineOutput
from diffusers_schedules.interop.units import Units
from diffusers_schedules.solvers.error_control import Report

# The deviations from the mean that are black and white in a picture of standardised data.
SHOWN_DEVIATIONS = 2.5


def downscale_of(vae: ModelMixin) -> int:
    """How many pixels a latent has along each side."""
    return getattr(vae, "spatial_compression_ratio", None) or 2 ** (len(vae.config.block_out_channels) - 1)


def previews(samples: Tensor, standardised: bool = False) -> list[Image.Image]:
    """Pictures of the first three channels, or of the first if there are fewer."""
    shown = samples[:, : 3 if samples.shape[1] >= 3 else 1].float() / (SHOWN_DEVIATIONS if standardised else 1)
    return numpy_to_pil((shown / 2 + 0.5).clamp(0, 1).cpu().permute(0, 2, 3, 1).numpy())


@dataclass
class ArraysOutput(BaseOutput):
    """Samples (N, C, H, W) in the data's units, previews if they were asked for, and a report of the model calls."""

    arrays: np.ndarray | Tensor
    images: list[Image.Image] | None = None
    report: Report | None = None


class LogSNRModelPipeline(LogSNRPipeline):
    """Samples a `UNet2DModel` or a `DiTTransformer2DModel` of pictures, latents or arrays.

    Args:
        scheduler: One of ours, or a stock one, which is imported.
        unet, transformer: The network; one of them is None.
        vae: The autoencoder whose latents the network learned, or None.
        class_names: The name of each class label.
        data_mean, data_std: For each channel, what turns the network's samples into latents, or into the data's units.
        arrays: The data is no pictures. The output then has `arrays` (N, C, H, W) in the data's units, as a tensor for
            `output_type="pt"`, and by default previews in `images`.
    """

    model_cpu_offload_seq = "unet->transformer->vae"
    _optional_components = ["unet", "transformer", "vae"]  # noqa: RUF012

    # A part with a default could not be replaced by a keyword of `DiffusionPipeline.from_pretrained`.
    def __init__(
        self,
        scheduler: SchedulerMixin,
        unet: Optional[ModelMixin],  # noqa: UP045
        transformer: Optional[ModelMixin],  # noqa: UP045
        vae: Optional[ModelMixin],  # noqa: UP045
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
    def network(self) -> ModelMixin:
        return self.transformer if self.unet is None else self.unet

    @property
    def no_class(self) -> int | None:
        return self.transformer.config.num_embeds_ada_norm if self.unet is None else super().no_class

    def _output(self, samples: Tensor, report: Report, output_type: str | None) -> BaseOutput:
        units = Units.of(self.config)
        data = units.restored(samples) if units else samples
        if self.config.arrays:
            shown = previews(samples, standardised=units is not None) if output_type == "pil" else None
            return ArraysOutput(data if output_type == "pt" else data.float().cpu().numpy(), shown, report)
        if output_type == "latent":
            return LogSNRPipelineOutput(data, report)
        pixels = data if self.vae is None else self.vae.decode(data.to(self.vae.dtype))[0]
        return super()._output(pixels, report, output_type)
