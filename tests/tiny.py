"""Stock pipelines around tiny random models, and networks that make their right answer known."""

import functools
import json

import diffusers
import torch
import transformers

SD_BETAS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "steps_offset": 1}
UNET = {
    "sample_size": 8,
    "block_out_channels": (8, 16),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "down_block_types": ("DownBlock2D",) * 2,
    "up_block_types": ("UpBlock2D",) * 2,
}
ATTENDING = UNET | {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "cross_attention_dim": 16,
    "attention_head_dim": 2,
}
CODER = {"block_out_channels": (8,), "norm_num_groups": 4, "latent_channels": 4, "sample_size": 8}


def absent(*names):
    return dict.fromkeys(names)


def text(**shapes):
    return {name: torch.randn(2, *shape) for name, shape in shapes.items()}


def ddpm():
    return diffusers.DDPMPipeline(diffusers.UNet2DModel(**UNET), diffusers.DDPMScheduler()), {"batch_size": 2}


def ldm():
    unet = diffusers.UNet2DModel(**UNET, in_channels=4, out_channels=4)
    return diffusers.LDMPipeline(diffusers.VQModel(**CODER), unet, diffusers.DDIMScheduler(**SD_BETAS)), {
        "batch_size": 2
    }


def dit():
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, out_channels=8, num_layers=1, sample_size=8
    )
    pipe = diffusers.DiTPipeline(transformer.eval(), diffusers.AutoencoderKL(**CODER), diffusers.DDIMScheduler())
    return pipe, {"class_labels": [1, 2]}


def stable_diffusion(kind=diffusers.StableDiffusionPipeline, **parts):
    pipe = kind(
        vae=diffusers.AutoencoderKL(**CODER),
        unet=parts.pop("unet", None) or diffusers.UNet2DConditionModel(**ATTENDING),
        scheduler=diffusers.PNDMScheduler(**SD_BETAS, skip_prk_steps=True),
        requires_safety_checker=False,
        **absent("text_encoder", "tokenizer", "safety_checker", "feature_extractor") | parts,
    )
    return pipe, text(prompt_embeds=(3, 16), negative_prompt_embeds=(3, 16))


def controlnet():
    unet = diffusers.UNet2DConditionModel(**ATTENDING)
    control = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4,))
    pipe, arguments = stable_diffusion(diffusers.StableDiffusionControlNetPipeline, controlnet=control)
    return pipe, arguments | {"image": torch.rand(1, 3, 8, 8)}


def sdxl(kind=diffusers.StableDiffusionXLPipeline):
    extra = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 2,
        "projection_class_embeddings_input_dim": 20,
    }
    pipe = kind(
        vae=diffusers.AutoencoderKL(**CODER, force_upcast=False),
        unet=diffusers.UNet2DConditionModel(**ATTENDING, **extra),
        scheduler=diffusers.EulerDiscreteScheduler(**SD_BETAS),
        add_watermarker=False,
        **absent("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"),
    )
    embeds = text(prompt_embeds=(3, 16), pooled_prompt_embeds=(8,))
    return pipe, embeds | {f"negative_{name}": -value for name, value in embeds.items()}


def sd3(kind=diffusers.StableDiffusion3Pipeline):
    transformer = diffusers.SD3Transformer2DModel(
        *(8, 1, 4, 1, 8, 2), joint_attention_dim=16, caption_projection_dim=16, pooled_projection_dim=8, out_channels=4
    )
    encoders = absent(*(f"{part}{number}" for part in ("text_encoder", "tokenizer") for number in ("", "_2", "_3")))
    scheduler, vae = (
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        diffusers.AutoencoderKL(**CODER, shift_factor=0.0),
    )
    arguments = text(prompt_embeds=(3, 16), pooled_prompt_embeds=(8,)) | {"guidance_scale": 1.0}
    return kind(transformer=transformer, scheduler=scheduler, vae=vae, **encoders), arguments


def flux(kind=diffusers.FluxPipeline):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )
    pipe = kind(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=diffusers.AutoencoderKL(**CODER, shift_factor=0.0),
        **absent("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"),
    )
    return pipe, text(prompt_embeds=(3, 16), pooled_prompt_embeds=(8,)) | {"height": 8, "width": 8}


def from_image(build, kind, **extra):
    pipe, arguments = build(kind)
    return pipe, arguments | {"image": torch.rand(2, 3, 8, 8), "strength": 0.6} | extra


FROM_NOISE = {build.__name__: build for build in (ddpm, ldm, dit, stable_diffusion, controlnet, sdxl, sd3, flux)}
HALF_MASK = (torch.arange(8) < 4).float().expand(2, 1, 8, 8)
FROM_IMAGE = {
    "sd-img2img": lambda: from_image(stable_diffusion, diffusers.StableDiffusionImg2ImgPipeline),
    "sd-inpaint": lambda: from_image(stable_diffusion, diffusers.StableDiffusionInpaintPipeline, mask_image=HALF_MASK),
    "sdxl-img2img": lambda: from_image(sdxl, diffusers.StableDiffusionXLImg2ImgPipeline),
    "sd3-img2img": lambda: from_image(sd3, diffusers.StableDiffusion3Img2ImgPipeline),
    "flux-img2img": lambda: from_image(flux, diffusers.FluxImg2ImgPipeline),
}
PIPELINES = FROM_NOISE | FROM_IMAGE


def denoiser_of(pipe):
    return pipe.unet if hasattr(pipe, "unet") else pipe.transformer


def make_exact(pipe, data, scheduler, blend=0.0):
    """The network still runs, but answers as the exact denoiser of `data` would, plus `blend` of its own answer.

    Returns the list to which each (input, timesteps) is added.
    """
    calls = []

    def answer(module, args, kwargs, output):
        sample = args[0] if args else kwargs["hidden_states"]
        timesteps = args[1] if len(args) > 1 else kwargs["timestep"]
        timesteps = timesteps.float() * (1000 if isinstance(module, diffusers.FluxTransformer2DModel) else 1)
        calls.append((sample, timesteps))
        exact, own = data.model(scheduler)(sample, timesteps), output[0].clone()
        own[:, : exact.shape[1]] = exact + blend * own[:, : exact.shape[1]]
        return (own,) if isinstance(output, tuple) else type(output)(sample=own)

    denoiser_of(pipe).register_forward_hook(answer, with_kwargs=True)
    return calls


def final_state(pipe, arguments, steps, seed=0):
    """What the last `step` of a whole pipeline call returned."""
    scheduler, states = pipe.scheduler, []
    original = scheduler.step

    @functools.wraps(original)
    def step(*args, **kwargs):
        states.append((output := original(*args, **kwargs))[0])
        return output

    scheduler.step = step
    pipe.set_progress_bar_config(disable=True)
    try:
        pipe(**arguments, num_inference_steps=steps, generator=torch.Generator().manual_seed(seed), output_type="np")
    finally:
        del scheduler.step
    return states[-1]


def text_to_image(folder):
    """A Stable Diffusion pipeline with a real tokenizer and text encoder, saved in `folder`."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    folder.mkdir()
    (folder / "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=8)
    config = transformers.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    # Attention at full resolution and on the way out, or a LoRA could hardly reach the output.
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    unet = diffusers.UNet2DConditionModel(**ATTENDING | blocks | {"block_out_channels": (16,)})
    pipe, _ = stable_diffusion(unet=unet, tokenizer=tokenizer, text_encoder=transformers.CLIPTextModel(config))
    pipe.scheduler.register_to_config(prediction_type="v_prediction")
    pipe.vae.register_to_config(scaling_factor=5.0)
    pipe.vae.quant_conv.bias.data[4:] = -10
    pipe.save_pretrained(folder)
    return pipe
