"""What differs between the text-to-image families: their prompts' embeddings, and how their network is called."""

from inspect import signature
from typing import ClassVar

import torch
from diffusers import DiffusionPipeline, ModelMixin
from torch import Tensor

ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
JOINT_ATTENTION = tuple(f"attn.{n}" for n in (*ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"))
Embeddings = dict[str, Tensor]


class StableDiffusion:
    """Embeddings go under the names by which the pipeline takes them."""

    component = "unet"
    lora_layers: tuple[str, ...] = ATTENTION
    batch_size = 16
    # The place of each embedding in what `encode_prompt` returns.
    returned: ClassVar[dict[str, int]] = {"prompt_embeds": 0}

    def __init__(self, pipe: DiffusionPipeline) -> None:
        self.pipe, self.model = pipe, getattr(pipe, self.component)

    @property
    def sample_size(self) -> int | tuple[int, int]:
        return self.model.config.sample_size

    @property
    def patch_size(self) -> int:
        return 1

    @property
    def takes_guidance(self) -> bool:
        """Whether the network is told a guidance scale, having been distilled, and needs no blank prompt."""
        return False

    def embed(self, captions: list[str], device: torch.device) -> Embeddings:
        takes = signature(self.pipe.encode_prompt).parameters
        options = {"prompt_2": None, "prompt_3": None, "do_classifier_free_guidance": False}
        options = {name: value for name, value in options.items() if name in takes}
        found = self.pipe.encode_prompt(prompt=captions, device=device, num_images_per_prompt=1, **options)
        return {name: found[place] for name, place in self.returned.items()}

    def call(
        self, model: ModelMixin, sample: Tensor, timesteps: Tensor, given: Embeddings, guidance: float | None
    ) -> Tensor:
        """`given` holds the embeddings, and each example's `frames`."""
        return model(sample, timesteps, given["prompt_embeds"]).sample

    def mu(self, latent_size: tuple[int, int]) -> float:
        """The dynamic shift that the pipeline samples this size with: a line in the number of tokens."""
        config, tokens = self.pipe.scheduler.config, latent_size[0] * latent_size[1] / self.patch_size**2
        few, many = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
        low, high = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
        return low + (high - low) * (tokens - few) / (many - few)

    def unpacked(self, latents: Tensor, size: tuple[int, int]) -> Tensor:
        """The autoencoder's latents, from those that the pipeline returns for pictures of this size."""
        return latents


class StableDiffusionXL(StableDiffusion):
    batch_size = 1
    returned: ClassVar[dict[str, int]] = {"prompt_embeds": 0, "pooled_prompt_embeds": 2}

    def embed(self, captions: list[str], device: torch.device) -> Embeddings:
        found = super().embed(captions, device)
        if self.pipe.config.force_zeros_for_empty_prompt:
            # The pipeline then guides away from zeros, not from the empty prompt's embedding.
            for embeddings in found.values():
                embeddings[[not caption for caption in captions]] = 0
        return found

    def call(
        self, model: ModelMixin, sample: Tensor, timesteps: Tensor, given: Embeddings, guidance: float | None
    ) -> Tensor:
        added = {"text_embeds": given["pooled_prompt_embeds"], "time_ids": given["frames"]}
        return model(sample, timesteps, given["prompt_embeds"], added_cond_kwargs=added).sample


class StableDiffusion3(StableDiffusion):
    component = "transformer"
    lora_layers = JOINT_ATTENTION
    batch_size = 1
    returned = StableDiffusionXL.returned

    @property
    def patch_size(self) -> int:
        return self.model.config.patch_size

    def call(
        self, model: ModelMixin, sample: Tensor, timesteps: Tensor, given: Embeddings, guidance: float | None
    ) -> Tensor:
        return model(sample, given["prompt_embeds"], given["pooled_prompt_embeds"], timesteps).sample


class Flux(StableDiffusion):
    component = "transformer"
    lora_layers = (*JOINT_ATTENTION, "ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2")
    batch_size = 1
    returned: ClassVar[dict[str, int]] = {"prompt_embeds": 0, "pooled_prompt_embeds": 1}

    @property
    def sample_size(self) -> int:
        return self.pipe.default_sample_size

    @property
    def patch_size(self) -> int:
        return 2

    @property
    def takes_guidance(self) -> bool:
        return self.model.config.guidance_embeds

    def call(
        self, model: ModelMixin, sample: Tensor, timesteps: Tensor, given: Embeddings, guidance: float | None
    ) -> Tensor:
        pipe, text, (height, width) = self.pipe, given["prompt_embeds"], sample.shape[2:]
        packed = model(
            hidden_states=pipe._pack_latents(sample.contiguous(), *sample.shape),
            timestep=timesteps / 1000,
            guidance=None if guidance is None else torch.full_like(timesteps, guidance),
            encoder_hidden_states=text,
            pooled_projections=given["pooled_prompt_embeds"],
            txt_ids=torch.zeros(text.shape[1], 3, device=sample.device),
            img_ids=pipe._prepare_latent_image_ids(1, height // 2, width // 2, sample.device, torch.float32),
        ).sample
        return pipe._unpack_latents(packed, height, width, 1)

    def unpacked(self, latents: Tensor, size: tuple[int, int]) -> Tensor:
        return self.pipe._unpack_latents(latents, *size, self.pipe.vae_scale_factor)


Family = StableDiffusion
# By name, because importing the classes takes seconds.
FAMILIES = {
    "StableDiffusionPipeline": StableDiffusion,
    "StableDiffusionXLPipeline": StableDiffusionXL,
    "StableDiffusion3Pipeline": StableDiffusion3,
    "FluxPipeline": Flux,
}


def family_of(pipe: DiffusionPipeline) -> Family | None:
    return next((FAMILIES[cls.__name__](pipe) for cls in type(pipe).__mro__ if cls.__name__ in FAMILIES), None)
