"""Four small guided latent models in stock pipelines, trained on first use and cached.

    python benchmarks/guided_models.py [NAME ...]

trains them, in about five minutes of one core each, and draws their samples into the cache. Constants are chosen on the
Fashion-MNIST models, `flux-photos`, `sd-photos8`, `sd-stamps` and `sd-stamps100`; the last four are trained only if
named, as is `sd-emoji100`. The emoji models are only ever reported on.
"""

import sys
from dataclasses import dataclass
from functools import partial

import diffusers
import torch
from common import CACHE, DEVICE
from diffusers import FluxPipeline
from diffusers.utils import make_image_grid
from guided_data import CLASSES, FIGURES, SIDE, PatchAutoencoder, clothes, emoji, photos, stamps
from torch.nn import functional
from tqdm.auto import trange

from diffusers_schedules.muon import MuonAdamW

# The pictures, the latent's channels and the number of prompts.
DATA = {
    "fashion": (clothes, 4, CLASSES),
    "emoji": (emoji, 8, CLASSES),
    "emoji100": (partial(emoji, each_its_own=True), 8, FIGURES),
    "photos": (photos, 4, CLASSES),
    "photos8": (photos, 8, CLASSES),
    "stamps": (stamps, 8, CLASSES),
    "stamps100": (partial(stamps, each_its_own=True), 8, FIGURES),
}
NAMES = ("sd-fashion", "flux-fashion", "sd-emoji", "flux-emoji")
MANY_PROMPTS = "sd-emoji100"
TOKENS, TEXT_WIDTH, BLANK_SHARE = 2, 32, 0.15
BATCH_SIZE, LEARNING_RATE = 32, 0.005
# Every fifth batch is stretched to this width, so that the models know a second aspect ratio.
WIDE = SIDE * 3 // 2


class StableDiffusion:
    """An ε-predicting UNet with Stable Diffusion's betas and scheduler."""

    updates, guidance, guidance_name = 1600, 7.5, "guidance_scale"
    image_to_image = diffusers.StableDiffusionImg2ImgPipeline

    def network(self, channels):
        return diffusers.UNet2DConditionModel(
            sample_size=SIDE // 2,
            in_channels=channels,
            out_channels=channels,
            block_out_channels=(32, 48),
            layers_per_block=1,
            norm_num_groups=8,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            mid_block_type=None,
            cross_attention_dim=TEXT_WIDTH,
            attention_head_dim=2,
            use_linear_projection=True,
        )

    def scheduler(self):
        betas = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
        return diffusers.PNDMScheduler(**betas, steps_offset=1, skip_prk_steps=True)

    def pipeline(self, network, vae):
        absent = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
        return diffusers.StableDiffusionPipeline(
            vae=vae, unet=network, scheduler=self.scheduler(), requires_safety_checker=False, **absent
        )

    def conditions(self, prompts):
        return {"prompt_embeds": prompts}

    def loss(self, network, latents, prompts, times):
        noise, timesteps = torch.randn_like(latents), (1000 * times).long().clamp(max=999)
        noisy = self.scheduler().add_noise(latents, noise, timesteps)
        return functional.mse_loss(network(noisy, timesteps, prompts).sample, noise)


class Flux:
    """A flow transformer on packed latents. Its shift is Flux's at 1,024 px, and grows with the size as Flux's does."""

    updates, guidance, guidance_name = 3000, 4.0, "true_cfg_scale"
    image_to_image = diffusers.FluxImg2ImgPipeline

    def network(self, channels):
        return diffusers.FluxTransformer2DModel(
            in_channels=4 * channels,
            num_layers=1,
            num_single_layers=3,
            attention_head_dim=32,
            num_attention_heads=2,
            joint_attention_dim=TEXT_WIDTH,
            pooled_projection_dim=TEXT_WIDTH,
            axes_dims_rope=(4, 14, 14),
        )

    def pipeline(self, network, vae):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
            shift=3.0, use_dynamic_shifting=True, base_image_seq_len=4, max_image_seq_len=(SIDE // 4) ** 2
        )
        absent = dict.fromkeys(("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
        return FluxPipeline(transformer=network, vae=vae, scheduler=scheduler, **absent)

    def conditions(self, prompts):
        return {"prompt_embeds": prompts, "pooled_prompt_embeds": prompts[:, 0]}

    def loss(self, network, latents, prompts, times):
        rows, columns = (side // 2 for side in latents.shape[2:])
        clean = FluxPipeline._pack_latents(latents.contiguous(), *latents.shape)
        noise, times = torch.randn_like(clean), 2 * times / (1 + times)
        velocity = network(
            hidden_states=clean.lerp(noise, times[:, None, None]),
            timestep=times,
            encoder_hidden_states=prompts,
            pooled_projections=prompts[:, 0],
            txt_ids=torch.zeros(TOKENS, 3, device=DEVICE),
            img_ids=FluxPipeline._prepare_latent_image_ids(1, rows, columns, DEVICE, torch.float32),
        ).sample
        return functional.mse_loss(velocity, noise - clean)


FAMILIES = {"sd": StableDiffusion(), "flux": Flux()}


def prompts_for(classes):
    """One for each class, then the blank one."""
    return torch.randn(classes + 1, TOKENS, TEXT_WIDTH, generator=torch.Generator().manual_seed(0))


def train(family, prompts, network, vae, images, labels):
    vae.fit(images[:5000] / 127.5 - 1)
    hidden, others = [], []
    for name, weight in network.to(DEVICE, memory_format=torch.channels_last).named_parameters():
        at_an_end = name.startswith(("conv_in.", "conv_out.", "x_embedder.", "proj_out."))
        (hidden if weight.ndim > 1 and not at_an_end else others).append(weight)
    groups = [{"params": others}, {"params": hidden, "muon": True}]
    optimizer = MuonAdamW(groups, lr=LEARNING_RATE, betas=(0.9, 0.99), weight_decay=0.05, fused=True)
    for update in trange(family.updates, mininterval=20):
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * min((update + 1) / 30, 1 - update / family.updates)
        chosen = torch.randint(len(images), (BATCH_SIZE,))
        size = (SIDE, SIDE if update % 5 else WIDE)
        with torch.no_grad():
            batch = functional.interpolate(images[chosen] / 127.5 - 1, size, mode="bicubic")
            latents = vae.encode(batch).latent_dist.mode()
        told = prompts[labels[chosen].masked_fill(torch.rand(BATCH_SIZE) < BLANK_SHARE, -1)]
        times = (torch.arange(BATCH_SIZE) + torch.rand(())) / BATCH_SIZE
        family.loss(network, latents.to(DEVICE), told.to(DEVICE), times.to(DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad()


@dataclass
class GuidedModel:
    """`pipe` holds the scheduler that such a model ships with."""

    name: str
    family: StableDiffusion | Flux
    pipe: diffusers.DiffusionPipeline
    prompts: torch.Tensor

    def arguments(self, count, guidance=None, width=SIDE, first=0):
        """What to call the pipeline with for `count` prompts, which go round the classes from the `first`."""
        wanted = self.family.conditions(self.prompts[torch.arange(first, first + count) % (len(self.prompts) - 1)])
        blank = self.family.conditions(self.prompts[[-1] * count])
        scale = {self.family.guidance_name: self.family.guidance if guidance is None else guidance}
        return wanted | {f"negative_{k}": v for k, v in blank.items()} | scale | {"height": SIDE, "width": width}

    def image_to_image(self):
        """The img2img pipeline on the same parts. Stable Diffusion's takes no `height` or `width`."""
        pipe = self.family.image_to_image(**self.pipe.components)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    @torch.no_grad()
    def decode(self, latents):
        """Pictures on [-1, 1] from what the pipeline returns with `output_type="latent"`."""
        if latents.ndim == 3:
            width = latents.shape[1] * 16 // SIDE
            latents = FluxPipeline._unpack_latents(latents, SIDE, width, self.pipe.vae_scale_factor)
        return self.pipe.vae.decode(latents.to(DEVICE)).sample.clamp(-1, 1)


def load(name):
    kind, data = name.split("-")
    family, (pictures, channels, classes), path = FAMILIES[kind], DATA[data], CACHE / f"guided-{name}.pt"
    prompts = prompts_for(classes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        parts = torch.nn.ModuleList([family.network(channels), PatchAutoencoder(channels)])
        if not path.exists():
            train(family, prompts, *parts, *pictures())
            CACHE.mkdir(exist_ok=True)
            torch.save(parts.state_dict(), path)
    parts.load_state_dict(torch.load(path, map_location="cpu"))
    pipe = family.pipeline(*parts.eval().requires_grad_(False)).to(DEVICE)
    pipe.set_progress_bar_config(disable=True)
    return GuidedModel(name, family, pipe, prompts.to(DEVICE))


def sheet(model):
    """Rows at guidance 1 and at the usual guidance, square and then wide."""
    images = []
    for width in (SIDE, WIDE):
        for guidance in (1.0, None):
            arguments = model.arguments(2 * CLASSES, guidance, width)
            images += model.pipe(**arguments, num_inference_steps=25, generator=torch.Generator().manual_seed(0)).images
    return make_image_grid([image.crop((0, 0, WIDE, SIDE)) for image in images], 8, CLASSES)


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        sheet(load(name)).save(CACHE / f"guided-{name}.png")
