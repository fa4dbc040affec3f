"""A task is a codec, a conditioner and a network. One loop trains any of them."""

import math
import unicodedata
from dataclasses import dataclass, replace
from typing import Any

import torch
from diffusers import ModelMixin
from torch import Tensor

from diffusers_schedules.interop.units import Units
from diffusers_schedules.training.arrays import ArrayFormat, Moments
from diffusers_schedules.training.batches import Batch, collated
from diffusers_schedules.training.codecs import Codec, LatentCodec, NoiseLike, stated_units
from diffusers_schedules.training.conditioners import Captions, Classes, Conditioner
from diffusers_schedules.training.data import Data
from diffusers_schedules.training.images import ImageFormat
from diffusers_schedules.training.model_card import Kind
from diffusers_schedules.training.networks import Network, OwnNetwork, StockNetwork, TextNetwork
from diffusers_schedules.training.parts import DIT, Parts
from diffusers_schedules.training.processes import Team
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.sources import spread_sample
from diffusers_schedules.training.unets import new_dit, new_unet, unet_config

# A scale is measured on up to so many examples, or fewer if they would hold more than so many numbers.
SCALE_SAMPLES, SCALE_NUMBERS = 1024, 3 * 2**24
MOST_NUMBERED_CLASSES = 100_000


@dataclass(frozen=True)
class Task:
    """`shape` is that of one sample as the network sees it, at the run's nominal size."""

    codec: Codec
    conditioner: Conditioner
    network: Network
    shape: tuple[int, ...]

    @property
    def model(self) -> Any:
        return self.network.model

    @property
    def kind(self) -> Kind:
        if isinstance(self.network, StockNetwork):
            return "arrays" if self.network.arrays else "pictures"
        return "text" if isinstance(self.network, TextNetwork) else "own"

    def encode(self, batch: Batch, dropout: float, noise_like: NoiseLike) -> tuple[Tensor, dict[str, Tensor]]:
        """The clean samples on the device, and their conditioning, of which the share `dropout` is blank."""
        return self.codec.encode(batch, noise_like), self.conditioner(batch, dropout)


def scale_batches(codec: Codec, data: Data, size: int) -> list[Batch]:
    """Centre crops from all over the training data."""
    numbers = math.prod(codec.form.shape)
    records = spread_sample(data.training, max(2, min(SCALE_SAMPLES, SCALE_NUMBERS // numbers)))
    return [collated(codec.form, records[start : start + size]) for start in range(0, len(records), size)]


def _array_format(settings: TrainingSettings, parts: Parts, found: Moments) -> ArrayFormat:
    shape, flat = found.shape, len(found.shape) == 2 and not parts.is_own
    shape = (1, *shape) if flat else shape
    if not parts.is_own and len(shape) != 3:
        raise ValueError(
            f"{found.first} has shape {shape}; make each example (channels, height, width), "
            "or pass a network for that shape to `ds.train(model=...)`."
        )
    if not (parts.is_own or flat) and shape[2] <= 4 < shape[0] == shape[1] != parts.stock_config.get("in_channels"):
        raise ValueError(f"{found.first} has shape {shape}, with its channels last; move them to the front.")
    if settings.resolution and shape[-2:] != (settings.resolution,) * 2:
        raise ValueError(f"Arrays are not resized, and {found.first} has shape {shape}; leave `resolution` out.")
    if settings.random_flip and len(shape) < 2:
        raise ValueError(f"Examples of shape {shape} have no width to mirror; leave `random_flip` out.")
    if parts.pipe is None and parts.vae is None:
        return ArrayFormat(shape, None if found.suits_a_network else found.units(pooled=flat))
    # A pretrained network or autoencoder has its own scale.
    units = Units.of(parts.pipe.config) if parts.vae is None else None
    if not (units or found.is_bounded):
        raise ValueError(f"The arrays reach {found.largest:g}, but the pretrained model takes values on [−1, 1].")
    if units and len(units.std) not in (1, shape[0]):
        raise ValueError(f"The model has `in_channels` {len(units.std)}, but {found.first} has shape {shape}.")
    return ArrayFormat(shape, units)


def _image_format(settings: TrainingSettings, parts: Parts, data: Data) -> ImageFormat:
    channels = (parts.stock_config if parts.vae is None else parts.vae.config).get("in_channels", data.channels)
    if channels not in (1, 3):
        raise ValueError(
            f"The model has `in_channels` {channels}; images are trained with 1 or 3, "
            "and their latents with `--pretrained_vae_model_name_or_path`."
        )
    size = parts.image_size(settings)
    assert size
    return ImageFormat(size, channels, settings.bit_depth or 16, data.partition.verbatim)


def _codec(settings: TrainingSettings, parts: Parts, data: Data, device: torch.device, bf16: bool) -> Codec:
    arrays = data.survey.arrays
    form = _array_format(settings, parts, arrays) if arrays else _image_format(settings, parts, data)
    if parts.vae is None:
        return Codec(form, device, form.units if isinstance(form, ArrayFormat) else None)
    if len(form.shape) != 3 or form.shape[0] != parts.vae.config.in_channels:
        raise ValueError(f"The autoencoder takes {parts.vae.config.in_channels} channels; the data is {form.shape}.")
    if any(side % parts.downscale for side in form.shape[1:]):
        raise ValueError(f"`resolution` is {form.shape[1:]}; the autoencoder needs a multiple of {parts.downscale}.")
    units = stated_units(parts.vae.config) if parts.family else Units.of(getattr(parts.pipe, "config", {}))
    return LatentCodec(form, device, parts.vae, units, bf16)


def _classes(settings: TrainingSettings, parts: Parts, data: Data) -> list[str]:
    """The names of the class embeddings, in their order."""
    if data.survey.unlabelled and not data.partition.verbatim:
        raise ValueError(f"{data.survey.unlabelled} has no class; use class subfolders or a `label` column.")
    classes, spellings = data.survey.classes, dict[str, str]()
    for name in classes:
        if (other := spellings.setdefault(name.casefold(), name)) != name and len(name) > 1:
            raise ValueError(f"The classes {other!r} and {name!r} differ only in case; spell them alike or rename one.")
    if parts.is_own and all(name.isdecimal() and name == str(int(name)) for name in classes):
        # The user's network gets the user's own numbers, even if some are missing.
        return [str(number) for number in range(min(max(map(int, classes)) + 1, MOST_NUMBERED_CLASSES))]
    if not (known := parts.pipe is not None and parts.pipe.config.get("class_names")):
        return classes
    ours = {unicodedata.normalize("NFC", name): name for name in classes}
    theirs = [ours.get(unicodedata.normalize("NFC", name), name) for name in sorted(known, key=known.get)]
    if unknown := set(classes) - set(theirs):
        raise ValueError(f"The pretrained model has no class {unknown.pop()!r}; it has {', '.join(known)}.")
    return theirs


def _conditioner(settings: TrainingSettings, parts: Parts, data: Data, device: torch.device, bf16: bool) -> Conditioner:
    if parts.family:
        if data.survey.uncaptioned and not (data.partition.verbatim or settings.instance_prompt):
            raise ValueError(
                f"The caption of {data.survey.uncaptioned} is missing, empty or NaN; give every image one in a .txt "
                "file of its name or in a `text` column, or pass `--instance_prompt`."
            )
        return Captions(device, parts.family, settings.instance_prompt, settings.validation_prompt, bf16)
    for name in ("instance_prompt", "validation_prompt", "cache_text_embeddings"):
        if getattr(settings, name):
            raise ValueError(f"`{name}` is for text-to-image pipelines; leave it out.")
    return Classes(device, _classes(settings, parts, data)) if settings.class_conditional else Conditioner(device)


def _stock_model(settings: TrainingSettings, parts: Parts, shape: tuple[int, ...], classes: int) -> ModelMixin:
    channels, height, width = shape
    size = height if height == width else (height, width)
    config = parts.stock_config or unet_config(str(settings.model_size), size, channels)
    config = {"in_channels": channels, "out_channels": config.get("in_channels", channels)} | dict(config)
    if config["in_channels"] != channels or config["out_channels"] not in (None, channels, 2 * channels):
        raise ValueError(
            f"The model has `in_channels` {config['in_channels']} and `out_channels` {config['out_channels']}, "
            f"but its samples have shape {shape}; set both to {channels}."
        )
    is_dit = DIT in (config.get("_class_name"), type(parts.model).__name__)
    if is_dit and (height != width or settings.aspect_ratio_buckets):
        raise ValueError(f"diffusers' {DIT} makes only squares; train on one square size, or use a UNet2DModel.")
    if parts.model is not None:
        if is_dit and config["sample_size"] != size:
            raise ValueError(f"The model has `sample_size` {config['sample_size']}, but its samples are {shape}.")
        parts.model.register_to_config(sample_size=size)
        return parts.model
    if is_dit:
        return new_dit(config | {"sample_size": size, "num_embeds_ada_norm": classes or 1})
    return new_unet(config | {"sample_size": size} | ({"num_class_embeds": classes + 1} if classes else {}))


def _network(
    settings: TrainingSettings, parts: Parts, codec: Codec, classes: dict[str, int], shape: tuple[int, ...]
) -> Network:
    if parts.is_own:
        return OwnNetwork(parts.model, codec, shape)
    if not parts.family:
        arrays = isinstance(codec.form, ArrayFormat) and codec.vae is None
        return StockNetwork(_stock_model(settings, parts, shape, len(classes)), codec, classes, arrays)
    assert isinstance(codec, LatentCodec)
    size = (shape[1] * codec.downscale, shape[2] * codec.downscale)
    network = TextNetwork(parts.family, codec, size, settings.guidance_scale)
    if settings.rank:
        named = settings.lora_layers and [name.strip() for name in settings.lora_layers.split(",")]
        network.add_lora(settings.rank, list(named or parts.family.lora_layers))
    else:
        network.model.requires_grad_(True)
    return network


def _check_model(task: Task, settings: TrainingSettings, precision: str) -> None:
    trained = {weight.dtype for weight in task.model.parameters() if weight.requires_grad}
    if trained != {torch.float32}:
        problem = "has no weights that require gradients" if not trained else "must train in float32; call `.float()`"
        raise ValueError(f"The model {problem}.")
    if precision == "no" and isinstance(task.network, TextNetwork) and task.model.dtype != torch.float32:
        raise ValueError(f"The pipeline is in {task.model.dtype}; pass `mixed_precision` to match.")
    for flag in ("gradient_checkpointing", "enable_xformers_memory_efficient_attention"):
        if getattr(settings, flag) and not hasattr(task.model, "enable_" + flag.removeprefix("enable_")):
            raise ValueError(f"A {type(task.model).__name__} has no switch for `{flag}`; leave it out.")


def try_out(task: Task, timesteps: Tensor) -> None:
    """Call the user's own network once, so that a wrong shape is named before anything is written."""
    if not isinstance(task.network, OwnNetwork):
        return
    device, classes = next(task.model.parameters()).device, task.conditioner.classes
    samples = torch.zeros(len(timesteps), *task.shape, device=device)
    labels = {"class_labels": torch.full((len(samples),), len(classes), device=device)} if classes else {}
    try:
        with torch.no_grad():
            task.model.eval()
            task.network(samples, timesteps.to(device), **labels)
    except (RuntimeError, TypeError, IndexError) as error:
        also = f", and `class_labels` up to {len(classes)}, which means no class" if classes else ""
        raise ValueError(
            f"The model failed on samples of shape {tuple(samples.shape)} with {timesteps.dtype} timesteps of shape "
            f"{tuple(timesteps.shape)}{also}: {error}"
        ) from error


def build_task(
    settings: TrainingSettings,
    parts: Parts,
    data: Data,
    units: Units | None,
    device: torch.device,
    precision: str,
    team: Team,
) -> Task:
    """`units` are those of the run that is being resumed."""
    codec = _codec(settings, parts, data, device, precision == "bf16")
    shape = tuple(codec.encode(collated(codec.form, spread_sample(data.training, 1)), torch.zeros_like).shape[1:])
    if isinstance(codec, LatentCodec) and codec.units is None:
        size = settings.train_batch_size or 1
        codec.units = units or team.from_main(lambda: codec.measured(scale_batches(codec, data, size)))
    conditioner = _conditioner(settings, parts, data, device, precision == "bf16")
    torch.manual_seed(settings.seed)
    task = Task(codec, conditioner, _network(settings, parts, codec, conditioner.classes, shape), shape)
    if any(side % task.network.multiple for side in shape[1:]):
        side, multiple = settings.resolution or codec.form.shape[1:], task.network.multiple * codec.downscale
        raise ValueError(f"`resolution` is {side}; this model needs a multiple of {multiple}.")
    _check_model(task, settings, precision)
    return task


def with_buckets(task: Task) -> ImageFormat:
    """The codec's format, with each image at the size of its bucket."""
    if not isinstance(form := task.codec.form, ImageFormat):
        raise ValueError("`aspect_ratio_buckets` is for images; arrays keep their one shape.")
    # Nobody knows how often the user's own network halves its input.
    multiple = 8 if isinstance(task.network, OwnNetwork) else task.network.multiple
    return replace(form, bucket_multiple=multiple * task.codec.downscale)
