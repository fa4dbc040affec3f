"""What the pipeline that is setting the timesteps expects of its scheduler.

Pipelines keep these things to themselves, yet each decides whether the result is right. So they are read from the
running `__call__`. In any other loop none of them applies.
"""

import inspect
from dataclasses import dataclass

from diffusers import DiffusionPipeline

# They take the sample to be x₀ + σ·ε.
UNSCALED = {
    "CosmosTextToWorldPipeline",
    "CosmosVideoToWorldPipeline",
    "StableAudioPipeline",
    "StableDiffusionLatentUpscalePipeline",
}
# They cut timesteps to whole numbers, or index a table with them.
WHOLE_TIMESTEPS = {"StableDiffusionSAGPipeline"}
REFUSED = {
    "LEditsPPPipelineStableDiffusion": "inverts with the stock scheduler's own formulas",
    "LEditsPPPipelineStableDiffusionXL": "inverts with the stock scheduler's own formulas",
}
AUTOENCODERS = ("vae", "vqvae", "movq")
MAX_DEPTH = 8


@dataclass(frozen=True)
class Caller:
    """`strength` is the share of the steps that it will run. With `hands_over`, another pipeline runs the rest."""

    is_pipeline: bool = False
    strength: float = 1.0
    hands_over: bool = False
    distilled: bool = False
    latent: bool = False
    unscaled: bool = False
    whole_timesteps: bool = False


def looks_timesteps_up(model: object) -> bool:
    """Whether a network has an embedding for each whole timestep."""
    return getattr(getattr(model, "config", None), "time_embedding_type", None) == "learned"


def find_caller() -> Caller:
    frame = inspect.currentframe()
    for _ in range(MAX_DEPTH):
        if frame is None or (frame := frame.f_back) is None:
            break
        if frame.f_code.co_name == "__call__" and isinstance(pipe := frame.f_locals.get("self"), DiffusionPipeline):
            return _describe(pipe, frame.f_locals)
    return Caller()


def _describe(pipe: DiffusionPipeline, arguments: dict[str, object]) -> Caller:
    names, parts = {cls.__name__ for cls in type(pipe).__mro__}, vars(pipe)
    for name in names & REFUSED.keys():
        raise ValueError(f"{name} {REFUSED[name]}, so it cannot run with this scheduler.")
    strength, guidance = arguments.get("strength"), arguments.get("guidance_scale")
    return Caller(
        is_pipeline=True,
        strength=strength if isinstance(strength, float) and 0 < strength < 1 else 1.0,
        hands_over=any(isinstance(arguments.get(name), float) for name in ("denoising_start", "denoising_end")),
        # Any scale up to 1 turns guidance off, but it is the cards of distilled models that say to pass 0.
        distilled=(isinstance(guidance, int | float) and guidance == 0) or bool(pipe.config.get("is_distilled")),
        latent=any(name in parts for name in AUTOENCODERS),
        unscaled=bool(names & UNSCALED),
        whole_timesteps=bool(names & WHOLE_TIMESTEPS) or looks_timesteps_up(parts.get("unet")),
    )
