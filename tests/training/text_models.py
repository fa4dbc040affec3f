"""Tiny text-to-image pipelines with real tokenizers and text encoders."""

import json
import string

import diffusers
import tiny
import torch
import transformers
from diffusers import AutoencoderKL

WORDS = ["<|startoftext|>", "<|endoftext|>", *string.ascii_lowercase, *(f"{x}</w>" for x in string.ascii_lowercase)]
# Two pixels to a latent, so that a size in the wrong one of the two shows.
HALVING = tiny.CODER | {
    "block_out_channels": (4, 4),
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}


def tokenizer(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(WORDS)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=8)


def clip(width, projection=None):
    sizes = {"hidden_size": width, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.CLIPTextConfig(**sizes, **tokens, projection_dim=projection or 8)
    return (transformers.CLIPTextModelWithProjection if projection else transformers.CLIPTextModel)(config).eval()


def sd(words):
    pipe = tiny.stable_diffusion(tokenizer=words, text_encoder=clip(16))[0]
    return diffusers.StableDiffusionPipeline(
        **pipe.components | {"vae": AutoencoderKL(**HALVING)}, requires_safety_checker=False
    )


def sdxl(words):
    parts = {"text_encoder": clip(8), "text_encoder_2": clip(8, 8), "tokenizer": words, "tokenizer_2": words}
    parts["vae"] = AutoencoderKL(**HALVING, scaling_factor=0.13)
    return diffusers.StableDiffusionXLPipeline(**tiny.sdxl()[0].components | parts, add_watermarker=False)


def sd3(words):
    parts = {"text_encoder": clip(8, 4), "text_encoder_2": clip(8, 4), "tokenizer": words, "tokenizer_2": words}
    parts["vae"] = AutoencoderKL(**HALVING, scaling_factor=1.5, shift_factor=0.06)
    pipe = tiny.sd3()[0]
    config = {key: value for key, value in pipe.transformer.config.items() if key[0] != "_"}
    parts["transformer"] = type(pipe.transformer)(**config | {"num_layers": 2, "patch_size": 2})
    return diffusers.StableDiffusion3Pipeline(**pipe.components | parts)


def flux(words):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(WORDS), **sizes)).eval()
    parts = {"text_encoder": clip(8), "text_encoder_2": t5, "tokenizer": words, "tokenizer_2": words}
    parts["vae"] = AutoencoderKL(**HALVING, scaling_factor=0.36, shift_factor=0.12)
    pipe = tiny.flux()[0]
    pipe.scheduler.register_to_config(base_image_seq_len=4, max_image_seq_len=16)
    parts["transformer"] = type(pipe.transformer).from_config(pipe.transformer.config, guidance_embeds=True)
    return diffusers.FluxPipeline(**pipe.components | parts)


FAMILIES = {build.__name__: build for build in (sd, sdxl, sd3, flux)}


def text_model(family, folder):
    torch.manual_seed(0)
    pipe = FAMILIES[family](tokenizer(folder / "words"))
    pipe.set_progress_bar_config(disable=True)
    return pipe
