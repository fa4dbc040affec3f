"""Calling a user's pipeline on batches of the user's prompts, classes or images."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from diffusers import DiffusionPipeline
from torch import Tensor

from diffusers_schedules.interop.callers import AUTOENCODERS

CONDITIONS = ("prompt", "prompt_embeds", "class_labels", "image")
IMAGES = ("image", "control_image", "mask_image")
SET_HERE = (
    *("generator", "latents", "timesteps", "sigmas", "tolerance", "denoising_start", "denoising_end"),
    *("num_images_per_prompt", "num_videos_per_prompt"),
)


class Conditions:
    """The `arguments` that a user gave to `owner`. The one called `name` lists `count` conditions, if there are any.

    A pipeline that draws from text, and is given no conditions, gets `prompts`.
    """

    def __init__(
        self,
        pipe: DiffusionPipeline,
        arguments: Mapping[str, object],
        owner: str,
        prompts: Sequence[str],
        also_refused: Collection[str] = (),
    ) -> None:
        self.takes, refused = inspect.signature(pipe.__call__).parameters, (*SET_HERE, *also_refused)
        for name in arguments:
            if name in refused or name not in self.takes:
                reason = "sets it itself" if name in refused else f"cannot pass it to {type(pipe).__name__}"
                raise ValueError(f"Leave `{name}` out: `{owner}` {reason}.")
        self.arguments = dict(arguments)
        self.name = next((name for name in CONDITIONS if arguments.get(name) is not None), None)
        reads_text = any(name.startswith("text_encoder") and part is not None for name, part in vars(pipe).items())
        if self.name is None and reads_text and {"prompt", "height"} <= self.takes.keys():
            self.name, self.arguments["prompt"] = "prompt", prompts
        given = self.arguments[self.name] if self.name else []
        if not isinstance(given, list | tuple | Tensor):
            given = self.arguments[str(self.name)] = [given]
        self.count = len(given)
        if not self.count and (self.name or "batch_size" not in self.takes):
            wanted = " or ".join(f"`{name}`" for name in CONDITIONS if name in self.takes)
            raise ValueError(f"Pass {wanted} to `{owner}`: a list like those that you will sample with.")

    def of(self, numbers: Sequence[int]) -> dict[str, object]:
        """The arguments for one image of each of these conditions. Larger numbers go round."""
        if not self.count:
            return {**self.arguments, "batch_size": len(numbers)}
        arguments, chosen = dict(self.arguments), [number % self.count for number in numbers]
        for name, value in self.arguments.items():
            if "prompt" in name and isinstance(value, str):
                arguments[name] = [value] * len(chosen)
            elif not ("prompt" in name or name in (*IMAGES, self.name)):
                continue
            elif isinstance(value, Tensor) and len(value) == self.count:
                arguments[name] = value[chosen]
            elif isinstance(value, list | tuple) and len(value) == self.count:
                arguments[name] = [value[index] for index in chosen]
        return arguments


def default_batch_size(pipe: DiffusionPipeline) -> int:
    return 2 if any(name in vars(pipe) for name in AUTOENCODERS) else 16


@contextmanager
def wearing(pipe: DiffusionPipeline, **attributes: object) -> Iterator[None]:
    """Hooks and callbacks may hold the pipeline itself, so it is not copied. Its config is never touched."""
    before = dict(vars(pipe))
    vars(pipe).update(attributes)
    try:
        yield
    finally:
        vars(pipe).clear()
        vars(pipe).update(before)
        pipe.maybe_free_model_hooks()
