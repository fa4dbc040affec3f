"""One of diffusers' pipelines for each way of calling a scheduler, around stand-ins for its models.

Each builder returns the pipeline, with the scheduler that its checkpoints ship, and the arguments of a call.
"""

import contextlib
import inspect
import math

import diffusers
import pytest
import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.utils import BaseOutput
from oracles import Mixture
from PIL import Image
from tiny import SD_BETAS

import diffusers_schedules as ds

Flow = diffusers.FlowMatchEulerDiscreteScheduler
EMBEDS = {name: torch.zeros(1, 3, 4) for name in ("prompt_embeds", "negative_prompt_embeds")}
MASKED = EMBEDS | {name: torch.ones(1, 3) for name in ("prompt_attention_mask", "negative_prompt_attention_mask")}
WAN_CODER = {"temperal_downsample": [False, True, True], "scale_factor_temporal": 4, "scale_factor_spatial": 8}
COG_BETAS = SD_BETAS | {"prediction_type": "v_prediction", "timestep_spacing": "trailing", "steps_offset": 0}


def pattern(*shape):
    return torch.linspace(0, 5 * math.prod(shape), math.prod(shape)).sin().view(shape)


class Part(torch.nn.Module):
    """A model that is only its settings, which it has both as attributes and in its config."""

    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, **settings):
        super().__init__()
        vars(self).update(settings, config=FrozenDict(settings))


class Network(Part):
    """Answers with `function(sample, timestep)`, and keeps in `told` the largest timestep of each call."""

    def __init__(self, function, **settings):
        super().__init__(function=function, told=[], **{"in_channels": 4, "sample_size": 4, "patch_size": 1} | settings)

    def cache_context(self, *_, **__):
        return contextlib.nullcontext()

    def forward(self, hidden_states=None, timestep=None, *_, sample=None, **__):
        self.told.append(timestep.max().item())
        answer = self.function(sample if hidden_states is None else hidden_states, timestep.float())
        return BaseOutput(sample=answer, predicted_image_embedding=answer)


def smooth(scale, place=lambda timesteps: timesteps.max()):
    """A field that depends on the sample and on the timestep. `place` lines timesteps up with the sample."""

    def function(sample, timesteps):
        time, offsets = place(timesteps) / scale, pattern(*sample.shape[1:])
        return 0.7 * torch.sin(2.5 * time - 0.7) * sample + torch.sin(4 * time + 0.5) * offsets

    return function


def exact(scheduler):
    """An epsilon model must be a true denoiser, or its samples blow up."""
    model = Mixture((-0.3, 0.4), 0.3).model(ds.LogSNRScheduler.from_config(scheduler.config))
    return lambda sample, timesteps: model(sample, timesteps.max())


def coder(*shape, **settings):
    """An autoencoder that encodes anything as one latent of `shape`, and decodes to the latent itself."""
    latents = 0.5 * pattern(*shape)
    return Part(
        encode=lambda *_, **__: BaseOutput(latents=latents),
        decode=lambda latents, **_: BaseOutput(sample=latents),
        **{"block_out_channels": (8,), "scaling_factor": 1.0, "latent_channels": 4} | settings,
    )


def build(name, **parts):
    """Parts that are not given are absent."""
    kind = getattr(diffusers, name, None) or pytest.skip(f"this diffusers has no {name}")
    needed = [p.name for p in inspect.signature(kind).parameters.values() if p.default is p.empty]
    pipe = kind(**dict.fromkeys(needed) | parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def wan_scheduler():
    return diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, flow_shift=3.0, prediction_type="flow_prediction")


def ltx_per_token():
    """The first frame is held until the run reaches its level."""
    ratios = {"spatial_compression_ratio": 16, "temporal_compression_ratio": 8}
    vae = coder(1, 4, 1, 2, 2, latents_mean=torch.zeros(4), latents_std=torch.ones(4), **ratios)
    network = Network(smooth(1000, lambda timesteps: timesteps[..., None]), patch_size_t=1)
    sizes = {"height": 32, "width": 32, "num_frames": 9, "image_cond_noise_scale": 0}
    pipe = build("LTXConditionPipeline", scheduler=Flow(), vae=vae, transformer=network)
    return pipe, MASKED | sizes | {"image": torch.zeros(1, 3, 32, 32), "strength": 0.4}


def cogview4():
    """It tells its network the unshifted `timesteps`, and steps over the shifted `sigmas`."""
    scheduler = Flow(use_dynamic_shifting=True, time_shift_type="linear", base_shift=2.0, max_shift=0.75)
    pipe = build("CogView4Pipeline", scheduler=scheduler, vae=coder(1), transformer=Network(smooth(1000)))
    return pipe, EMBEDS | {"height": 16, "width": 16}


def skyreels():
    """Each frame has its own copy of the scheduler and its own whole timestep."""
    field = smooth(1000, lambda timesteps: timesteps[:, None, :, None, None])
    network = Network(field, num_frame_per_block=1, _set_ar_attention=lambda size: None)
    pipe = build("SkyReelsV2DiffusionForcingPipeline", scheduler=wan_scheduler(), transformer=network)
    return pipe, EMBEDS | {"height": 16, "width": 16, "num_frames": 9, "ar_step": 2, "prompt": None}


def cosmos():
    """It steps twice for each timestep, and scales its held frame by the scheduler's own factors."""
    vae = coder(1, 4, 2, 2, 2, temporal_compression_ratio=8, spatial_compression_ratio=8, latents_mean=None)
    scheduler = diffusers.EDMEulerScheduler(final_sigmas_type="sigma_min")
    network = Network(smooth(3), in_channels=5)
    pipe = build("CosmosVideoToWorldPipeline", scheduler=scheduler, vae=vae, transformer=network, safety_checker=Part())
    return pipe, EMBEDS | {"image": torch.zeros(1, 3, 16, 16), "height": 16, "width": 16, "num_frames": 9}


def cosmos_predict2():
    """It passes rising `sigmas`, and uses a flow class on x₀ + σ·ε."""
    parts = {"transformer": Network(smooth(1)), "safety_checker": Part()}
    pipe = build("Cosmos2TextToImagePipeline", scheduler=Flow(use_karras_sigmas=True), **parts)
    return pipe, EMBEDS | {"height": 16, "width": 16}


def cogvideox_video_to_video():
    """Its curve is shifted and ends in pure noise, and it slices `timesteps` with no `set_begin_index`."""
    scheduler = diffusers.CogVideoXDDIMScheduler(**COG_BETAS, rescale_betas_zero_snr=True, snr_shift_scale=3.0)
    network = Network(smooth(1000), patch_size_t=None, use_rotary_positional_embeddings=False)
    vae = coder(1, 4, 2, 8, 8, temporal_compression_ratio=4)
    pipe = build("CogVideoXVideoToVideoPipeline", scheduler=scheduler, vae=vae, transformer=network)
    return pipe, EMBEDS | {"video": torch.zeros(5, 3, 8, 8), "height": 8, "width": 8, "strength": 0.5}


def mochi():
    """Its timesteps rise."""
    pipe = build("MochiPipeline", scheduler=Flow(invert_sigmas=True), transformer=Network(smooth(1000)))
    return pipe, MASKED | {"height": 16, "width": 16, "num_frames": 7}


def chronoedit():
    """It drops frames in the middle of the run."""
    vae = coder(1, 4, 3, 2, 2, z_dim=4, latents_mean=[0.0] * 4, latents_std=[1.0] * 4, **WAN_CODER)
    network = Network(lambda sample, timesteps: smooth(1000)(sample[:, :4], timesteps))
    pipe = build("ChronoEditPipeline", scheduler=wan_scheduler(), vae=vae, transformer=network)
    pipe.encode_image = lambda *_: torch.zeros(1, 1, 4)
    reasoning = {"enable_temporal_reasoning": True, "num_temporal_reasoning_steps": 100, "num_frames": 9}
    return pipe, EMBEDS | reasoning | {"image": torch.zeros(1, 3, 16, 16), "height": 16, "width": 16}


class CosineEuler(diffusers.EDMEulerScheduler):
    """Stable Audio's own class needs torchsde and draws noise. This is Euler's method on its clock."""

    def precondition_noise(self, sigma):
        return torch.atan(torch.as_tensor(sigma)) / math.pi * 2


def stable_audio():
    """Its config, as a class makes it in memory, has nearly EDM's keys and another clock."""
    noise = {"sigma_min": 0.3, "sigma_max": 500, "sigma_data": 1.0, "sigma_schedule": "exponential"}
    scheduler = CosineEuler(**noise, prediction_type="v_prediction")
    scheduler.register_to_config(solver_order=2, solver_type="midpoint", lower_order_final=True, euler_at_final=False)
    vae = coder(1, hop_length=2, sampling_rate=4, audio_channels=2)
    network = Network(smooth(1), attention_head_dim=4)
    seconds = Part(min_value=0, max_value=9)
    pipe = build("StableAudioPipeline", scheduler=scheduler, vae=vae, transformer=network, projection_model=seconds)
    pipe.encode_prompt, pipe.encode_duration = lambda *_: torch.zeros(1, 3, 4), lambda *_: [torch.zeros(1, 1, 4)] * 2
    return pipe, {"prompt": "rain", "guidance_scale": 1.0}


def stable_audio_3():
    """`num_train_timesteps` is 1, and it passes sigmas of its own."""
    vae = coder(1, sampling_rate=4, downsampling_ratio=2, latent_dim=4)
    network = Network(smooth(1), local_add_cond_dim=5)
    pipe = build("StableAudio3Pipeline", scheduler=Flow(num_train_timesteps=1), vae=vae, transformer=network)
    pipe.encode_prompt = lambda *_: (torch.zeros(1, 3, 4), torch.ones(1, 3))
    pipe.encode_duration = lambda *_: torch.zeros(1, 4)
    return pipe, {"prompt": "rain", "duration": 2.0, "guidance_scale": 1.0}


def ace_step():
    """`num_train_timesteps` is 1, and its sigmas are a tensor."""
    network = Network(smooth(1), audio_acoustic_hidden_dim=4, is_turbo=False)
    conditions = Part(silence_latent=torch.zeros(1, 800, 4))
    conditions.forward = lambda **_: (torch.zeros(1, 3, 4), torch.ones(1, 3))
    pipe = build("AceStepPipeline", scheduler=Flow(1), transformer=network, condition_encoder=conditions)
    pipe.encode_prompt = lambda **_: [torch.zeros(1, 3, 4)] * 4
    return pipe, {"prompt": "piano", "audio_duration": 0.4, "guidance_scale": 1.0}


def latent_upscaler():
    """It scales by σ itself, and reads the level from `sigmas`."""
    network = Network(lambda sample, timesteps: smooth(3)(sample[:, :5], timesteps), in_channels=8)
    scheduler = diffusers.EulerDiscreteScheduler(prediction_type="sample")
    pipe = build("StableDiffusionLatentUpscalePipeline", scheduler=scheduler, vae=coder(1), unet=network)
    pooled = {name: torch.zeros(1, 4) for name in ("pooled_prompt_embeds", "negative_pooled_prompt_embeds")}
    return pipe, EMBEDS | pooled | {"image": pattern(1, 4, 2, 2)}


def pixart():
    """At one step it takes the denoised estimate."""
    scheduler = diffusers.DDPMScheduler(clip_sample=False)
    network = Network(exact(scheduler), out_channels=4)
    pipe = build("PixArtAlphaPipeline", scheduler=scheduler, vae=coder(1), transformer=network)
    return pipe, MASKED | {"height": 8, "width": 8, "use_resolution_binning": False, "negative_prompt": None}


def stable_diffusion(name, scheduler=None, **parts):
    scheduler = scheduler or diffusers.DDIMScheduler(**SD_BETAS, clip_sample=False)
    network = Network(exact(scheduler), sample_size=8, time_cond_proj_dim=4 if "Consistency" in name else None)
    parts |= {"vae": coder(1, 4, 8, 8), "unet": network, "requires_safety_checker": False}
    return build(name, scheduler=scheduler, **parts), EMBEDS


def lcm():
    """It passes `original_inference_steps`, and decodes the second of exactly two results."""
    pipe, _ = stable_diffusion("LatentConsistencyModelPipeline", diffusers.LCMScheduler(**SD_BETAS))
    return pipe, {"prompt_embeds": EMBEDS["prompt_embeds"], "original_inference_steps": 40}


def lcm_img2img():
    """It hands `strength` to `set_timesteps`."""
    pipe, _ = stable_diffusion("LatentConsistencyModelImg2ImgPipeline", diffusers.LCMScheduler(**SD_BETAS))
    return pipe, {"prompt_embeds": EMBEDS["prompt_embeds"], "image": pattern(1, 4, 8, 8), "strength": 0.5}


def panorama():
    """It saves and restores the scheduler's attributes for each view."""
    pipe, arguments = stable_diffusion("StableDiffusionPanoramaPipeline")
    pipe.get_views = lambda *_, **__: [(0, 8, 0, 8), (0, 8, 4, 12)]
    return pipe, arguments | {"height": 8, "width": 16}


def diffedit():
    """It blends in the latents of an inversion, one for each of the stock timesteps."""
    pipe, arguments = stable_diffusion("StableDiffusionDiffEditPipeline")
    inverted = torch.linspace(1, 0, 100).view(1, -1, 1, 1, 1) * pattern(4, 8, 8)
    return pipe, arguments | {"mask_image": torch.ones(1, 8, 8), "image_latents": inverted, "inpaint_strength": 0.5}


def kandinsky_prior():
    """It passes `prev_timestep`. Its own class draws noise, so it has no result to converge to."""
    scheduler = diffusers.UnCLIPScheduler(prediction_type="sample", clip_sample_range=10.0)
    network = Network(exact(scheduler), embedding_dim=2000, post_process_latents=lambda latents: latents)
    pipe = build("KandinskyV22PriorPipeline", scheduler=scheduler, prior=network)
    pipe._encode_prompt, pipe.get_zero_embed = lambda *_: [torch.zeros(2, 4)] * 3, lambda *_, **__: torch.zeros(1)
    return pipe, {"prompt": "cat", "output_type": "pt"}


def kandinsky_img2img():
    """It indexes a table of its own with a timestep."""
    scheduler = diffusers.DDIMScheduler(clip_sample=False)
    network = Network(lambda sample, timesteps: exact(scheduler)(sample, timesteps).repeat(1, 2, 1, 1))
    pipe = build("KandinskyImg2ImgPipeline", scheduler=scheduler, unet=network, movq=coder(1, 4, 8, 8))
    pipe._encode_prompt = lambda *_: [torch.zeros(2, 4)] * 3
    embeds = {name: torch.zeros(1, 4) for name in ("image_embeds", "negative_image_embeds")}
    sizes = {"height": 8, "width": 8, "strength": 0.5, "output_type": "pt"}
    return pipe, embeds | sizes | {"prompt": "cat", "image": Image.new("RGB", (8, 8))}


def ddim():
    """It passes `use_clipped_model_output`."""
    scheduler = diffusers.DDIMScheduler(clip_sample=False)
    return build("DDIMPipeline", scheduler=scheduler, unet=Network(exact(scheduler))), {"output_type": "np"}
