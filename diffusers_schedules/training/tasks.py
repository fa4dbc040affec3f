"""What differs between training on pixels and on text-conditioned latents. One loop serves both."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMPipeline, DiffusionPipeline, UNet2DModel
from PIL import Image
from torch import Tensor

from diffusers_schedules.interop.pipeline import LogSNRPipeline
from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.training.batches import Batch
from diffusers_schedules.training.data import Data
from diffusers_schedules.training.run_folder import RunFolder
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.unets import new_unet, unet_config


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Only CUDA keeps the source of a copy alive until the copy is done; MPS would read freed memory."""
    return tensor.to(device, non_blocking=device.type == "cuda")


class Task(ABC):
    """`model` is the network to train; its parameters that require gradients are the ones trained."""

    model: Any
    channels: int

    @abstractmethod
    def encode(self, batch: Batch, dropout: float, noise_like: Callable[[Tensor], Tensor]) -> tuple[Tensor, dict]:
        """The clean samples on the model's device, and its conditioning, of which the share `dropout` is blank."""

    @abstractmethod
    def pictures(self, scheduler: Any, count: int, captions: list[Any], **sampling: Any) -> list[Image.Image]:
        """Samples from the model as it is now."""

    @abstractmethod
    def save(self, folder: Path, scheduler: Any) -> None:
        """Write what users load."""

    def to(self, device: torch.device, frozen_dtype: torch.dtype) -> None:
        torch.nn.Module.to(self.model, device, memory_format=torch.channels_last)  # type: ignore[call-overload]


class PixelTask(Task):
    """A `UNet2DModel`. With classes, its last embedding means "no class"."""

    def __init__(self, unet: UNet2DModel, classes: list[str]) -> None:
        self.model, self.channels = unet, unet.config.in_channels
        self.classes = {name: index for index, name in enumerate(classes)}
        if self.channels not in (1, 3):
            raise ValueError(f"The model has `in_channels` {self.channels}; images are trained with 1 or 3.")
        embeddings, needed = unet.config.num_class_embeds, len(classes) + 1 if classes else None
        if embeddings != needed:
            raise ValueError(
                f"The model has `num_class_embeds` {embeddings} and this run needs {needed}: one for each class and "
                "one for none with `--class_conditional`, and otherwise none at all."
            )

    def encode(self, batch: Batch, dropout: float, noise_like: Callable[[Tensor], Tensor]) -> tuple[Tensor, dict]:
        pixels = moved(batch.pixels, self.model.device)
        if not self.classes:
            return pixels, {}
        if unknown := set(batch.labels) - self.classes.keys():
            raise ValueError(f"The class {unknown.pop()!r} was not among the first examples; make it a ClassLabel.")
        labels = torch.tensor([self.classes[str(label)] for label in batch.labels])
        labels = labels.masked_fill(batch.chance.cpu() < dropout, len(self.classes))
        return pixels, {"class_labels": moved(labels, pixels.device)}

    def pictures(self, scheduler: Any, count: int, captions: list[Any], **sampling: Any) -> list[Image.Image]:
        labels = [index % len(self.classes) for index in range(count)] if self.classes else None
        return LogSNRPipeline(self.model, scheduler)(count, class_labels=labels, **sampling).images

    def save(self, folder: Path, scheduler: Any) -> None:
        if self.classes or self.model.config.time_embedding_type == "fourier":
            LogSNRPipeline(self.model, scheduler, self.classes or None).save_pretrained(folder)
        else:
            DDPMPipeline(self.model, scheduler).save_pretrained(folder)


class TextTask(Task):
    """Stable Diffusion's UNet, whole or through a LoRA. The autoencoder and text encoder stay frozen."""

    channels = 3

    def __init__(self, pipe: Any, rank: int | None, size: tuple[int, int]) -> None:
        self.pipe, self.model, self.rank, self.size = pipe, pipe.unet, rank, size
        pipe.set_progress_bar_config(disable=True)
        for frozen in (pipe.vae, pipe.text_encoder):
            frozen.requires_grad_(False).eval()
        if rank:
            from peft import LoraConfig

            self.model.requires_grad_(False)
            targets = ["to_q", "to_k", "to_v", "to_out.0"]
            lora = LoraConfig(r=rank, lora_alpha=rank, init_lora_weights="gaussian", target_modules=targets)
            self.model.add_adapter(lora)

    def to(self, device: torch.device, frozen_dtype: torch.dtype) -> None:
        super().to(device, frozen_dtype)
        # The frozen parts keep their float32 weights, because they are saved again; autocast makes them fast.
        self.pipe.to(device)
        self.autocast = torch.autocast(device.type, torch.bfloat16, enabled=frozen_dtype == torch.bfloat16)

    @torch.no_grad()
    def encode(self, batch: Batch, dropout: float, noise_like: Callable[[Tensor], Tensor]) -> tuple[Tensor, dict]:
        pipe, device = self.pipe, self.model.device
        captions = ["" if chance < dropout else text for text, chance in zip(batch.captions, batch.chance.tolist())]
        with self.autocast:
            posterior = pipe.vae.encode(moved(batch.pixels, device)).latent_dist
            text, _ = pipe.encode_prompt(captions, device, 1, False)
        mean = posterior.mean.float()
        latents = (mean + posterior.std * noise_like(mean)) * pipe.vae.config.scaling_factor
        return latents, {"encoder_hidden_states": text}

    def pictures(self, scheduler: Any, count: int, captions: list[Any], **sampling: Any) -> list[Image.Image]:
        self.pipe.scheduler = scheduler
        prompts = [captions[index % len(captions)] for index in range(count)]
        # The pipeline takes only multiples of 8.
        height, width = (-(-side // 8) * 8 for side in self.size)
        return self.pipe(prompts, height=height, width=width, **sampling).images

    def save(self, folder: Path, scheduler: Any) -> None:
        if self.rank:
            from diffusers.utils import convert_state_dict_to_diffusers
            from peft.utils import get_peft_model_state_dict

            self.pipe.save_lora_weights(folder, convert_state_dict_to_diffusers(get_peft_model_state_dict(self.model)))
            scheduler.save_pretrained(folder / "scheduler")
        else:
            self.pipe.scheduler = scheduler
            self.pipe.save_pretrained(folder)


def load_pretrained(settings: TrainingSettings) -> Any:
    if settings.pretrained_model_name_or_path is None:
        return None
    name = settings.pretrained_model_name_or_path
    name = str(RunFolder(Path(name)).newest_weights()) if Path(name).is_dir() else name
    pipe = DiffusionPipeline.from_pretrained(name, cache_dir=settings.cache_dir, token=settings.hub_token)
    on_pixels = isinstance(getattr(pipe, "unet", None), UNet2DModel) and set(pipe.components) == {"unet", "scheduler"}
    if not (is_text_to_image(pipe) or on_pixels):
        raise ValueError(f"Cannot fine-tune a {type(pipe).__name__}; pass a UNet2DModel or Stable Diffusion pipeline.")
    if settings.rank and on_pixels:
        raise ValueError("`rank` is for Stable Diffusion pipelines; leave it out to fine-tune this one whole.")
    # Refuses a consistency model or the like before any time is spent.
    LogSNRScheduler.from_config(pipe.scheduler.config)
    return pipe.to(torch.float32)


def is_text_to_image(pipe: Any) -> bool:
    # By name, because importing the class takes seconds.
    return type(pipe).__name__ == "StableDiffusionPipeline"


def _model_config(settings: TrainingSettings) -> dict[str, Any]:
    name = settings.model_config_name_or_path
    return UNet2DModel.load_config(name, cache_dir=settings.cache_dir, token=settings.hub_token)


def image_size(settings: TrainingSettings, pretrained: Any) -> tuple[int, int] | None:
    """(height, width): `resolution`, or else the size that the given model or model config is made for."""
    if settings.resolution:
        return settings.resolution, settings.resolution
    if pretrained is not None:
        size = pretrained.unet.config.sample_size
    else:
        size = _model_config(settings).get("sample_size") if settings.model_config_name_or_path else None
    if not size:
        return None
    (height, width), scale = (size, size) if isinstance(size, int) else size, getattr(pretrained, "vae_scale_factor", 1)
    return height * scale, width * scale


def _classes(settings: TrainingSettings, pretrained: Any, data: Data) -> list[str]:
    """The names of the class embeddings, in their order."""
    if not settings.class_conditional:
        return []
    if data.survey.unlabelled and not data.partition.verbatim:
        raise ValueError(f"{data.survey.unlabelled} has no class; use class subfolders or a `label` column.")
    classes, spellings = data.survey.classes, dict[str, str]()
    for name in classes:
        if (other := spellings.setdefault(name.casefold(), name)) != name and len(name) > 1:
            raise ValueError(f"The classes {other!r} and {name!r} differ only in case; spell them alike or rename one.")
    if not (known := pretrained is not None and pretrained.config.get("class_names")):
        return classes
    ours = {unicodedata.normalize("NFC", name): name for name in classes}
    theirs = [ours.get(unicodedata.normalize("NFC", name), name) for name in sorted(known, key=known.get)]
    if unknown := set(classes) - set(theirs):
        raise ValueError(f"The pretrained model has no class {unknown.pop()!r}; it has {', '.join(known)}.")
    return theirs


def build_task(settings: TrainingSettings, pretrained: Any, data: Data, size: tuple[int, int]) -> Task:
    if is_text_to_image(pretrained):
        if data.survey.uncaptioned and not data.partition.verbatim:
            raise ValueError(
                f"The caption of {data.survey.uncaptioned} is missing, empty or NaN; "
                "give every image one in a `text` column."
            )
        return TextTask(pretrained, settings.rank, size)
    classes = _classes(settings, pretrained, data)
    if pretrained is not None:
        unet = pretrained.unet
    else:
        if settings.model_config_name_or_path:
            config = _model_config(settings)
        else:
            config = unet_config(str(settings.model_size), size[0], data.channels)
        unet = new_unet(config | ({"num_class_embeds": len(classes) + 1} if classes else {}))
    multiple = 2 ** (len(unet.config.block_out_channels) - 1)
    if any(side % multiple for side in size):
        raise ValueError(f"`resolution` is {settings.resolution or size}; this model needs a multiple of {multiple}.")
    unet.register_to_config(sample_size=settings.resolution or size)
    return PixelTask(unet, classes)
