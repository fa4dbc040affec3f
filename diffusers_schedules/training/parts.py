"""The models that a run starts from: those that the settings name, and those that a Python caller passes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline, UNet2DModel
from packaging.version import Version
from torch import nn

from diffusers_schedules.interop.model_pipeline import downscale_of
from diffusers_schedules.interop.pipeline import LogSNRPipeline
from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.training.families import Family, family_of
from diffusers_schedules.training.run_folder import INDEX_FILE, RunFolder
from diffusers_schedules.training.settings import TrainingSettings

DTYPE_KEYWORD = "dtype" if Version(diffusers.__version__) >= Version("0.44") else "torch_dtype"
HALF_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
UNET, DIT = "UNet2DModel", "DiTTransformer2DModel"
AUTOENCODERS = ("AutoencoderKL", "AutoencoderTiny", "AutoencoderDC", "VQModel")


@dataclass(frozen=True)
class Supplied:
    """The arguments of `train` that are objects, and so no settings."""

    model: Any = None
    data: Any = None
    vae: Any = None


@dataclass(frozen=True)
class Parts:
    """`pipe` is being fine-tuned. Without a `model`, a new one is made: from `config`, if there is one."""

    pipe: Any = None
    family: Family | None = None
    model: Any = None
    config: dict[str, Any] | None = None
    vae: Any = None

    @property
    def is_own(self) -> bool:
        """Whether the model is of a class that no pipeline here can hold."""
        return self.model is not None and not self.family and type(self.model).__name__ not in (UNET, DIT)

    @property
    def stock_config(self) -> Any:
        return self.config or ({} if self.model is None or self.is_own else self.model.config)

    @property
    def downscale(self) -> int:
        return 1 if self.vae is None else downscale_of(self.vae)

    def image_size(self, settings: TrainingSettings) -> tuple[int, int] | None:
        """(height, width): `resolution`, or else the size that the model or its config is made for."""
        if settings.resolution:
            return settings.resolution, settings.resolution
        if not (size := self.family.sample_size if self.family else self.stock_config.get("sample_size")):
            return None
        height, width = (size, size) if isinstance(size, int) else size
        return height * self.downscale, width * self.downscale


def _hub_options(settings: TrainingSettings) -> dict[str, Any]:
    return {"cache_dir": settings.cache_dir, "token": settings.hub_token}


def open_pipeline(name: str | Path, dtype: Any, **options: Any) -> Any:
    """diffusers saves a pipeline that lacks a part, such as SD3 without T5, but loads it only if told so again."""
    index = DiffusionPipeline.load_config(name) if Path(name, INDEX_FILE).is_file() else {}
    absent = {part: None for part, kind in index.items() if kind == [None, None]}
    return DiffusionPipeline.from_pretrained(str(name), **{DTYPE_KEYWORD: dtype}, **absent, **options)


def _load_pipeline(settings: TrainingSettings, precision: str) -> Any:
    name = str(settings.pretrained_model_name_or_path)
    name = str(RunFolder(Path(name)).newest_weights()) if Path(name).is_dir() else name
    # Under a LoRA the frozen weights are never saved, and in float32 the larger models fit no GPU.
    half = HALF_PRECISIONS.get(precision) if settings.rank else None
    dtype = {"default": half, "vae": torch.float32} if half else torch.float32
    return open_pipeline(name, dtype, **_hub_options(settings))


def _load_vae(settings: TrainingSettings) -> Any:
    """From its own folder or repository, or from a pipeline's."""
    name, options = str(settings.pretrained_vae_model_name_or_path), _hub_options(settings)
    in_pipeline = Path(name, INDEX_FILE).exists()
    try:
        config = UNet2DModel.load_config(name, subfolder="vae" if in_pipeline else None, **options)
    except OSError:
        config, in_pipeline = UNet2DModel.load_config(name, subfolder="vae", **options), True
    if (kind := config.get("_class_name")) not in AUTOENCODERS:
        raise ValueError(f"{name} holds a {kind}; pass one of these autoencoders: {', '.join(AUTOENCODERS)}.")
    return getattr(diffusers, kind).from_pretrained(name, subfolder="vae" if in_pipeline else None, **options)


def _of_pipeline(pipe: Any, vae: Any, settings: TrainingSettings) -> Parts:
    family = family_of(pipe)
    on_pixels = isinstance(getattr(pipe, "unet", None), UNet2DModel) and set(pipe.components) == {"unet", "scheduler"}
    if not (family or on_pixels or isinstance(pipe, LogSNRPipeline)):
        raise ValueError(
            f"Cannot fine-tune a {type(pipe).__name__}; pass a UNet2DModel, Stable Diffusion, SDXL, SD3 or Flux "
            "pipeline, or one that `train` wrote."
        )
    if settings.rank and not family:
        raise ValueError("`rank` is for text-to-image pipelines; leave it out to fine-tune this one whole.")
    if vae is not None and getattr(pipe, "vae", None) is None:
        raise ValueError(f"This {type(pipe).__name__} does not work on latents; leave the autoencoder out.")
    # Refuses a consistency model or the like before any time is spent.
    LogSNRScheduler.from_config(pipe.scheduler.config)
    model = family.model if family else pipe.transformer if pipe.unet is None else pipe.unet
    return Parts(pipe, family, model, vae=getattr(pipe, "vae", None) if vae is None else vae)


def load_parts(settings: TrainingSettings, supplied: Supplied, precision: str) -> Parts:
    model, vae = supplied.model, supplied.vae
    clashes = [("model", "pretrained_model_name_or_path"), ("model", "model_config_name_or_path")]
    clashes += [("vae", "pretrained_vae_model_name_or_path"), ("data", "train_data_dir"), ("data", "dataset_name")]
    for argument, name in clashes:
        if getattr(supplied, argument) is not None and getattr(settings, name):
            raise ValueError(f"Pass `{argument}` or `{name}`, not both.")
    vae = _load_vae(settings) if settings.pretrained_vae_model_name_or_path else vae
    model = _load_pipeline(settings, precision) if settings.pretrained_model_name_or_path else model
    if isinstance(model, DiffusionPipeline):
        return _of_pipeline(model, vae, settings)
    if settings.rank:
        raise ValueError("`rank` trains a LoRA on a pipeline; pass `pretrained_model_name_or_path` too.")
    if model is not None and not isinstance(model, nn.Module):
        raise ValueError(f"`model` is a {type(model).__name__}; pass an nn.Module or a pipeline.")
    if model is not None or not settings.model_config_name_or_path:
        return Parts(model=model, vae=vae)
    config = UNet2DModel.load_config(settings.model_config_name_or_path, **_hub_options(settings))
    if config.get("_class_name", UNET) not in (UNET, DIT):
        raise ValueError(
            f"The model config is a {config['_class_name']}'s; pass that of a {UNET} or a {DIT}, "
            "or give any network to `ds.train(model=...)`."
        )
    return Parts(config=config, vae=vae)
