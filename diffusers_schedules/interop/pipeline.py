"""A small pipeline for what diffusers' own cannot run: error control, NCSN++, and a class-conditional UNet."""

from dataclasses import dataclass
from typing import Optional

import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput, ModelMixin, SchedulerMixin, UNet2DModel
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from diffusers_schedules.checks import check_choice, check_count
from diffusers_schedules.interop.sampling import DEFAULT_MAX_CALLS, DEFAULT_STEPS, sample, step_through
from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.solvers.error_control import Report


@dataclass
class LogSNRPipelineOutput(ImagePipelineOutput):
    """The images, and a report of model calls, rejected steps and convergence."""

    report: Report | None = None


class LogSNRPipeline(DiffusionPipeline):
    """Samples a `UNet2DModel` with a fixed number of steps or to a tolerance.

    Args:
        unet: The network. A class-conditional one has a last, extra embedding that means "no class".
        scheduler: One of ours, or a stock one, which is imported.
        class_names: The name of each class label.
    """

    model_cpu_offload_seq = "unet"

    # diffusers 0.33 reads these annotations when it loads a pipeline, and fails on `X | None`.
    def __init__(
        self,
        unet: UNet2DModel,
        scheduler: SchedulerMixin,
        class_names: Optional[dict[str, int]] = None,  # noqa: UP045
    ) -> None:
        super().__init__()
        if not isinstance(scheduler, LogSNRScheduler):
            scheduler = LogSNRScheduler.from_config(scheduler.config)
        self.register_modules(unet=unet, scheduler=scheduler)
        self.register_to_config(class_names=class_names)

    @property
    def network(self) -> ModelMixin:
        return self.unet

    @property
    def no_class(self) -> int | None:
        embeddings = self.unet.config.num_class_embeds
        return embeddings - 1 if embeddings else None

    def _labels(self, class_labels: list[int] | list[str] | Tensor | None, count: int) -> Tensor | None:
        if (no_class := self.no_class) is None:
            if class_labels is not None:
                raise ValueError("This model has no classes; leave `class_labels` out.")
            return None
        if class_labels is None:
            return torch.full((count,), no_class)
        names, numbers = self.config.class_names or {}, []
        for label in class_labels.tolist() if isinstance(class_labels, Tensor) else class_labels:
            if isinstance(label, str):
                check_choice("class", label, names)
            numbers.append(names[label] if isinstance(label, str) else label)
            check_count("class_labels", numbers[-1], 0, no_class)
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
        output_type: str | None = "pil",
        return_dict: bool = True,
    ) -> ImagePipelineOutput:
        """`batch_size` images, or one for each of `class_labels`. `guidance_scale` is 2 by default; 1 is none."""
        network, device = self.network, self._execution_device
        count = batch_size if class_labels is None else len(class_labels)
        if batch_size not in (1, count):
            raise ValueError(f"`batch_size` is {batch_size}, but there are {count} `class_labels`; leave it out.")
        if class_labels is None and guidance_scale not in (None, 1):
            raise ValueError("`guidance_scale` has no effect without `class_labels`; leave it out.")
        # A tuned scheduler reads `guidance_scale` from this call.
        guidance_scale = 1.0 if class_labels is None else 2.0 if guidance_scale is None else guidance_scale
        labels = self._labels(class_labels, count)
        size = network.config.sample_size
        shape = (count, network.config.in_channels, *((size, size) if isinstance(size, int) else size))
        noise = randn_tensor(shape, generator=generator, device=device, dtype=network.dtype)

        def model(state: Tensor, timesteps: Tensor) -> Tensor:
            if labels is None or guidance_scale == 1:
                return network(state, timesteps, None if labels is None else labels.to(device)).sample
            both = torch.cat([labels, torch.full_like(labels, self.no_class or 0)]).to(device)
            wanted, neutral = network(torch.cat([state, state]), timesteps.repeat(2), both).sample.chunk(2)
            return neutral + guidance_scale * (wanted - neutral)

        if tolerance is None and max_calls == DEFAULT_MAX_CALLS:
            # On the pipeline's own scheduler, where `tune` listens; `sample` would run a copy.
            self.scheduler.set_timesteps(DEFAULT_STEPS if num_inference_steps is None else num_inference_steps, device)
            images, report = step_through(model, self.scheduler, noise, generator)
        else:
            # `sample` reads from this whether the network needs whole timesteps.
            vars(model)["config"] = network.config
            images, report = sample(
                model, self.scheduler, noise, num_inference_steps, tolerance=tolerance, max_calls=max_calls
            )
        output = self._output(images, report, output_type)
        self.maybe_free_model_hooks()
        return output if return_dict else (output[0],)

    def _output(self, samples: Tensor, report: Report, output_type: str | None) -> ImagePipelineOutput:
        pixels = (samples / 2 + 0.5).clamp(0, 1)
        result = pixels if output_type == "pt" else pixels.float().cpu().permute(0, 2, 3, 1).numpy()
        return LogSNRPipelineOutput(self.numpy_to_pil(result) if output_type == "pil" else result, report)
