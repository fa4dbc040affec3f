"""What the pipeline that is setting the timesteps expects of its scheduler.

Pipelines keep these things to themselves, yet each decides whether the result is right. So they are read from the
running `__call__`. In any other loop none of them applies.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass

from diffusers import ConfigMixin, DiffusionPipeline

UNSCALED = {
    # They start from noise times `sigma_max`.
    *("CosmosTextToWorldPipeline", "CosmosVideoToWorldPipeline"),
    # It adds `initial_audio_waveforms` to the scaled noise.
    "StableAudioPipeline",
    # It applies EDM's skip connection by itself.
    "StableDiffusionLatentUpscalePipeline",
}
# They index a table with timesteps.
WHOLE_TIMESTEPS = {"KandinskyImg2ImgPipeline", "StableDiffusionSAGPipeline"}
# They start from an inversion over the stock timesteps, or from one of those by its number.
ON_SOURCE_LEVELS = {"AudioDiffusionPipeline", "StableDiffusionDiffEditPipeline", "StableDiffusionPix2PixZeroPipeline"}
# Arguments that switch something at a step's number, each with its value for never.
SWITCHES = {
    **{"control_guidance_start": 0, "control_guidance_end": 1, "adapter_conditioning_factor": 1},
    **{"cfg_trunc_ratio": 1, "skip_guidance_layers": None, "enable_temporal_reasoning": False},
}
REFUSED = {
    "samples a flow map, whose network is told both ends of each step": ("AnyFlowPipeline", "AnyFlowFARPipeline"),
    "leaves its last step out, as LTXEulerAncestralRFScheduler needs": ("LTXI2VLongMultiPromptPipeline",),
    "takes predictor and corrector steps of its own (LogSNRPipeline runs its network)": ("ScoreSdeVePipeline",),
    "works steps out with the stock scheduler's own formulas": (
        *("LEditsPPPipelineStableDiffusion", "LEditsPPPipelineStableDiffusionXL", "CycleDiffusionPipeline"),
        *("StableDiffusionParadigmsPipeline", "TextToVideoZeroPipeline", "TextToVideoZeroSDXLPipeline"),
    ),
}
AUTOENCODERS = ("vae", "vqvae", "movq")
ENTRY_POINTS, MAX_DEPTH = ("__call__", "invert", "generate_mask"), 8
GUIDANCES = ("true_cfg_scale", "guidance_scale")
PIXELS_PER_LATENT = ("vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor")


@dataclass(frozen=True)
class Caller:
    """`strength` is the share of the steps that it will run. With `hands_over`, another pipeline runs the rest.

    With `on_source_levels`, a step's number stands for the source's level at that step. With `unscaled`, it takes the
    sample to be x₀ + σ·ε.
    `latent_size` is the channels, height and width of one frame's latent, which packed tokens do not show.
    `guidance` is the scale that steers the run, at least 1.
    """

    is_pipeline: bool = False
    strength: float = 1.0
    hands_over: bool = False
    on_source_levels: bool = False
    distilled: bool = False
    latent: bool = False
    unscaled: bool = False
    whole_timesteps: bool = False
    latent_size: tuple[int, int, int] | None = None
    guidance: float = 1.0


def looks_timesteps_up(model: object) -> bool:
    """Whether a network has an embedding for each whole timestep."""
    return getattr(getattr(model, "config", None), "time_embedding_type", None) == "learned"


def find_caller() -> Caller:
    frame = inspect.currentframe()
    for _ in range(MAX_DEPTH):
        if frame is None or (frame := frame.f_back) is None:
            break
        variables = frame.f_locals if frame.f_code.co_name in ENTRY_POINTS else {}
        if isinstance(pipe := variables.get("self"), DiffusionPipeline):
            return _describe(pipe, variables)
        # A block of a modular pipeline is handed the pipeline, and keeps its arguments in one object.
        if isinstance(pipe := variables.get("components"), ConfigMixin) and "block_state" in variables:
            return _describe(pipe, vars(variables["block_state"]))
    return Caller()


def _switches(value: object, never: object) -> bool:
    """There may be a value for each ControlNet."""
    return any(each not in (None, never) for each in (value if isinstance(value, list) else [value]))


def _describe(pipe: ConfigMixin, arguments: Mapping[str, object]) -> Caller:
    names, parts = {cls.__name__ for cls in type(pipe).__mro__}, vars(pipe)
    for reason, refused in REFUSED.items():
        if not names.isdisjoint(refused):
            raise ValueError(f"{type(pipe).__name__} {reason}, so it cannot run with this scheduler.")
    strength, guidance = arguments.get("strength"), arguments.get("guidance_scale")
    hands_over = any(isinstance(arguments.get(name), float) for name in ("denoising_start", "denoising_end"))
    switches = any(_switches(arguments.get(name), never) for name, never in SWITCHES.items())
    return Caller(
        is_pipeline=True,
        strength=strength if isinstance(strength, float) and 0 < strength < 1 else 1.0,
        hands_over=hands_over,
        on_source_levels=hands_over or switches or bool(names & ON_SOURCE_LEVELS),
        # Any scale up to 1 turns guidance off, but it is the cards of distilled models that say to pass 0.
        distilled=(isinstance(guidance, int | float) and guidance == 0) or bool(pipe.config.get("is_distilled")),
        latent=any(name in parts for name in AUTOENCODERS),
        unscaled=bool(names & UNSCALED),
        whole_timesteps=bool(names & WHOLE_TIMESTEPS) or looks_timesteps_up(parts.get("unet")),
        guidance=_guidance(parts, arguments),
        latent_size=_latent_size(parts, arguments.get("height"), arguments.get("width")),
    )


def _guidance(parts: Mapping[str, object], arguments: Mapping[str, object]) -> float:
    """Beside `true_cfg_scale`, `guidance_scale` is only an input of the network, and some networks have none."""
    embeds = getattr(parts.get("transformer"), "config", {}).get("guidance_embeds", True)
    scales = map(arguments.get, GUIDANCES if embeds or GUIDANCES[0] not in arguments else GUIDANCES[:1])
    return next((scale for scale in scales if isinstance(scale, int | float) and scale > 1), 1.0)


def _latent_size(parts: dict[str, object], height: object, width: object) -> tuple[int, int, int] | None:
    config = getattr(parts.get("vae"), "config", {})
    channels = config.get("latent_channels") or config.get("z_dim")
    scale = next((parts[name] for name in PIXELS_PER_LATENT if name in parts), None)
    if isinstance(channels, int) and isinstance(scale, int) and isinstance(height, int) and isinstance(width, int):
        return channels, height // scale, width // scale
    return None
