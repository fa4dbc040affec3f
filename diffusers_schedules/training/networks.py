"""The network of a run: how it is called, what it draws, and how it is saved."""

import copy
from abc import ABC, abstractmethod
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMPipeline, DiffusionPipeline, ModelMixin, SchedulerMixin, UNet2DModel
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

from diffusers_schedules.interop.model_pipeline import LogSNRModelPipeline, previews
from diffusers_schedules.interop.pipeline import LogSNRPipeline
from diffusers_schedules.interop.sampling import sample
from diffusers_schedules.training.codecs import Codec, LatentCodec
from diffusers_schedules.training.conditioners import TEXT_ENCODERS
from diffusers_schedules.training.families import Family
from diffusers_schedules.training.run_folder import NETWORK_FILE


class Network(ABC):
    """The parameters of `model` that require gradients are the ones trained."""

    model: Any
    # The sides of what it learns must be multiples of this.
    multiple = 1

    @abstractmethod
    def __call__(self, sample: Tensor, timesteps: Tensor, **conditioning: Tensor) -> Tensor: ...

    @abstractmethod
    def pictures(self, scheduler: SchedulerMixin, **call: Any) -> list[Image.Image]:
        """Samples from the model as it is now; none if they cannot be shown."""

    @abstractmethod
    def save(self, folder: Path, scheduler: SchedulerMixin) -> None:
        """Write what users load."""

    def to(self, device: torch.device) -> None:
        nn.Module.to(self.model, device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def on(self, model: nn.Module) -> "Network":
        """The same, calling another copy of the model."""
        twin = copy.copy(self)
        twin.model = model
        return twin

    def untrained_state(self) -> dict[str, Tensor]:
        """What a checkpoint needs besides the trained weights, because no config can make it again."""
        return {}


class OwnNetwork(Network):
    """Any module that takes (sample, timesteps). `shape` is one sample's."""

    def __init__(self, model: nn.Module, codec: Codec, shape: tuple[int, ...]) -> None:
        self.model, self.codec, self.shape = model, codec, shape

    def __call__(self, sample: Tensor, timesteps: Tensor, **conditioning: Tensor) -> Tensor:
        output = self.model(sample.contiguous(), timesteps, **conditioning)
        output = output[0] if isinstance(output, tuple | list) else getattr(output, "sample", output)
        if not isinstance(output, Tensor) or output.shape != sample.shape:
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ValueError(f"The model's output is {found}; return a tensor of its input's, {tuple(sample.shape)}.")
        return output

    def pictures(self, scheduler: SchedulerMixin, **call: Any) -> list[Image.Image]:
        if len(self.shape) != 3:
            return []
        labels, device = call.pop("class_labels", None), self.codec.device
        noise = torch.randn(call.pop("batch_size", len(labels or ())), *self.shape, generator=call["generator"])
        call |= {"class_labels": torch.tensor(labels, device=device)} if labels else {}
        made = sample(self, scheduler, noise.to(device), **call).value
        if isinstance(self.codec, LatentCodec):
            return previews(self.codec.decode(made))
        return previews(made, standardised=self.codec.units is not None)

    def save(self, folder: Path, scheduler: SchedulerMixin) -> None:
        # Copies, so that tied weights keep all their names and plain `load_state_dict` takes the file.
        weights = self.model.state_dict().items()
        save_file({name: value.to("cpu", copy=True).contiguous() for name, value in weights}, folder / NETWORK_FILE)
        scheduler.save_pretrained(folder / "scheduler")

    def to(self, device: torch.device) -> None:
        # Channels-last would break a `view` in someone else's code.
        self.model.to(device)

    def untrained_state(self) -> dict[str, Tensor]:
        frozen = {name: weight.data for name, weight in self.model.named_parameters() if not weight.requires_grad}
        return frozen | dict(self.model.named_buffers())


class StockNetwork(Network):
    """A `UNet2DModel` or a `DiTTransformer2DModel`, saved in a pipeline. `arrays` says that it learns no pictures."""

    def __init__(self, model: ModelMixin, codec: Codec, classes: dict[str, int], arrays: bool) -> None:
        self.model, self.codec, self.classes, self.arrays = model, codec, classes, arrays
        self.is_unet, config = isinstance(model, UNet2DModel), model.config
        if self.is_unet:
            self.multiple = 2 ** (len(config.block_out_channels) - 1)
            key, needed = "num_class_embeds", len(classes) + 1 if classes else None
        else:
            self.multiple = config.patch_size
            key, needed = "num_embeds_ada_norm", len(classes) or 1
            for module in model.modules():
                if hasattr(module, "token_drop"):
                    # Each block would drop labels by itself, so that no example is ever wholly without its class.
                    module.dropout_prob = 0.0
        if config[key] != needed:
            raise ValueError(
                f"The model has `{key}` {config[key]} and this run needs {needed}, "
                f"for {len(classes)} classes{'' if classes else ' without `--class_conditional`'}."
            )

    def __call__(self, sample: Tensor, timesteps: Tensor, **conditioning: Tensor) -> Tensor:
        if not (self.is_unet or conditioning):
            conditioning = {"class_labels": torch.ones(len(sample), dtype=torch.long, device=sample.device)}
        return self.model(sample, timesteps, **conditioning).sample

    def _pipeline(self, scheduler: SchedulerMixin) -> LogSNRPipeline:
        codec, names = self.codec, self.classes or None
        if self.is_unet and codec.vae is None and not self.arrays:
            return LogSNRPipeline(self.model, scheduler, names)
        unet, transformer = (self.model, None) if self.is_unet else (None, self.model)
        units: dict[str, Any] = codec.units.config() if codec.units else {}
        return LogSNRModelPipeline(scheduler, unet, transformer, codec.vae, names, arrays=self.arrays, **units)

    def pictures(self, scheduler: SchedulerMixin, **call: Any) -> list[Image.Image]:
        return self._pipeline(scheduler)(output_type="pil", **call).images

    def save(self, folder: Path, scheduler: SchedulerMixin) -> None:
        pipe = self._pipeline(scheduler)
        if type(pipe) is LogSNRPipeline and not self.classes and self.model.config.time_embedding_type != "fourier":
            pipe = DDPMPipeline(self.model, scheduler)
        pipe.save_pretrained(folder)


class TextNetwork(Network):
    """The network of a text-to-image pipeline, whole or through a LoRA. `size` is that of its pictures."""

    def __init__(self, family: Family, codec: LatentCodec, size: tuple[int, int], guidance: float | None) -> None:
        self.family, self.model, self.codec, self.size, self.guidance = family, family.model, codec, size, guidance
        self.multiple, self.is_lora = family.patch_size, False

    def add_lora(self, rank: int, layers: list[str]) -> None:
        from peft import LoraConfig

        if getattr(self.model, "peft_config", None):
            raise ValueError("The pipeline already has a LoRA; call `pipe.unload_lora_weights()`, or fuse it first.")
        self.is_lora = True
        self.model.requires_grad_(False)
        self.model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, init_lora_weights="gaussian", target_modules=layers))
        for weight in self.model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()

    def __call__(self, sample: Tensor, timesteps: Tensor, **conditioning: Tensor) -> Tensor:
        return self.family.call(self.model, sample, timesteps, conditioning, self.guidance)

    def _pipeline(self, **parts: object) -> DiffusionPipeline:
        """A twin, so that a pipeline that the user passed keeps its own parts."""
        pipe = copy.copy(self.family.pipe)
        pipe.register_modules(**{name: part for name, part in parts.items() if name in pipe.config})
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def pictures(self, scheduler: SchedulerMixin, **call: Any) -> list[Image.Image]:
        # The pipeline would take the device of a text encoder for its own.
        pipe = self._pipeline(scheduler=scheduler, **dict.fromkeys((*TEXT_ENCODERS, "safety_checker", "image_encoder")))
        call = {name: value for name, value in call.items() if name in signature(pipe.__call__).parameters}
        # Some pipelines take only multiples of 8.
        height, width = (-(-side // 8) * 8 for side in self.size)
        latents = pipe(height=height, width=width, output_type="latent", **call).images
        samples = self.family.unpacked(latents, (height, width)).float()
        return previews(torch.cat([self.codec.decode(one) for one in samples.split(1)]))

    def save(self, folder: Path, scheduler: SchedulerMixin) -> None:
        if not self.is_lora:
            self._pipeline(scheduler=scheduler).save_pretrained(folder)
            return
        from diffusers.utils import convert_state_dict_to_diffusers
        from peft.utils import get_peft_model_state_dict

        layers, component = get_peft_model_state_dict(self.model), self.family.component
        layers = convert_state_dict_to_diffusers(layers) if component == "unet" else layers
        contiguous = {name: weight.contiguous() for name, weight in layers.items()}
        self.family.pipe.save_lora_weights(folder, **{f"{component}_lora_layers": contiguous})
        scheduler.save_pretrained(folder / "scheduler")
