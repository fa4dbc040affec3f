"""Two of the trainer's tasks on real data: a class-conditional DiT on latents, and a LoRA of a guided model.

    python benchmarks/tasks.py [dit] [lora]

Each takes a few minutes of one core, and writes its figures to results/ and its picture to the docs.
"""

import sys
import time

import fashion
import guided_models
import numpy as np
import torch
from common import CACHE, DEVICE, PICTURES, RESULTS, print_table, write_result
from diffusers import DiffusionPipeline, DiTTransformer2DModel, FluxPipeline
from diffusers.utils import make_image_grid
from guided_data import CLASSES, SIDE, PatchAutoencoder
from PIL import Image, ImageOps

import diffusers_schedules as ds
from diffusers_schedules.evaluation.distances import frechet_distance

SAMPLES, STEPS = 1000, 10
DIT = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 4, "patch_size": 2, "sample_size": SIDE // 2}
# What the emoji model has never seen, with Fashion-MNIST's class numbers.
NEW_PROMPTS = {"trousers": 1, "a boot": 9}
EXAMPLES = 50


def pictures(images):
    return [ImageOps.expand(Image.fromarray(image), 2).convert("RGB") for image in images]


class Scorer:
    """The Fréchet distance to the test images of some classes, and how often a classifier sees the wanted class."""

    def __init__(self, classes):
        self.classifier, (images, labels) = fashion.classifier(), fashion.load("t10k")
        self.real = self.classifier[:-1](fashion.to_tensor(images[np.isin(labels, classes)]))

    def __call__(self, images, wanted):
        grey = np.stack([np.asarray(image.convert("L"))[2:-2, 2:-2] for image in images])
        features = self.classifier[:-1](fashion.to_tensor(grey))
        right = self.classifier[-1](features).argmax(1) == torch.as_tensor(wanted)
        return {"distance": frechet_distance(features, self.real), "right class": right.float().mean().item()}


def timed_run(name, **settings):
    start = time.process_time()
    folder = ds.train(**settings, output_dir=CACHE / f"task-{name}", overwrite_output_dir=True, eval_batch_size=0)
    return folder, time.process_time() - start


def report(name, scores, seconds, rows):
    write_result(RESULTS / f"task-{name}.json", {"training seconds": seconds, "scores": scores})
    print_table(["", "distance", "right class"], [[label, *score.values()] for label, score in scores.items()])
    sheet = make_image_grid([image for row in rows for image in row], len(rows), len(rows[0]))
    sheet.resize((2 * sheet.width, 2 * sheet.height), Image.Resampling.NEAREST).save(PICTURES / f"task-{name}.png")


def dit():
    images, labels = (part[:20_000] for part in fashion.load("train"))
    torch.manual_seed(0)
    vae, data = PatchAutoencoder(4), pictures(images)
    vae.fit(torch.tensor(np.stack(data[:5000])).permute(0, 3, 1, 2) / 127.5 - 1)
    DiTTransformer2DModel(**DIT).save_config(CACHE / "dit-config")
    folder, seconds = timed_run(
        "dit",
        data=list(zip(data, labels.tolist())),
        vae=vae,
        model_config_name_or_path=CACHE / "dit-config",
        class_conditional=True,
        max_train_steps=2000,
        train_batch_size=32,
        checkpointing_steps=100,
        post_hoc_ema=True,
    )
    # diffusers loads no autoencoder of a class of our own.
    pipe, wanted = DiffusionPipeline.from_pretrained(folder, vae=None), torch.arange(SAMPLES) % CLASSES
    pipe.vae = vae
    pipe.to(DEVICE)

    def draw(guidance):
        call = {"guidance_scale": guidance, "num_inference_steps": STEPS, "generator": torch.Generator().manual_seed(0)}
        return [image for part in wanted.split(100) for image in pipe(class_labels=part, **call).images]

    score, guided = Scorer(range(CLASSES)), draw(2.0)
    scores = {"real images": score(data[:SAMPLES], labels[:SAMPLES].copy()), "guidance 2": score(guided, wanted)}
    scores["guidance 1"] = score(draw(1.0), wanted)
    for length in (0.05, 0.2):
        ds.load_ema(pipe.transformer, folder, length)
        scores[f"guidance 1, EMA length {length}"] = score(draw(1.0), wanted)
    report("dit", scores, seconds, [guided[start : start + CLASSES] for start in range(0, 4 * CLASSES, CLASSES)])


class PromptedFlux(FluxPipeline):
    """The guided models have no text encoder: a prompt is a fixed embedding."""

    known = guided_models.prompts_for(CLASSES)

    def encode_prompt(self, prompt, prompt_embeds=None, device=None, **options):
        if prompt_embeds is None:
            new = torch.randn(len(NEW_PROMPTS), *self.known.shape[1:], generator=torch.Generator().manual_seed(1))
            table = dict(zip([*map(str, range(CLASSES)), "", *NEW_PROMPTS], [*self.known, *new]))
            prompt_embeds = torch.stack([table[text] for text in prompt]).to(device)
        return prompt_embeds, prompt_embeds[:, 0], torch.zeros(guided_models.TOKENS, 3, device=device)


def lora():
    def base():
        pipe = PromptedFlux(**guided_models.load("flux-emoji").pipe.components)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def draw(pipe, prompts):
        call = {"height": SIDE, "width": SIDE, "true_cfg_scale": 2.0, "negative_prompt": [""] * len(prompts)}
        return pipe(prompts, num_inference_steps=2 * STEPS, generator=torch.Generator().manual_seed(0), **call).images

    images, labels = fashion.load("train")
    shown = {prompt: pictures(images[labels == label][:250]) for prompt, label in NEW_PROMPTS.items()}
    data = [(image, prompt) for prompt in shown for image in shown[prompt][:EXAMPLES]]
    settings = {"rank": 8, "resolution": SIDE, "max_train_steps": 1500, "train_batch_size": 16, "learning_rate": 3e-3}
    folder, seconds = timed_run("lora", model=base(), data=data, **settings)

    pipe, prompts, score = base(), [*NEW_PROMPTS] * 250, Scorer([*NEW_PROMPTS.values()])
    wanted, before = [NEW_PROMPTS[prompt] for prompt in prompts], draw(pipe, prompts)
    pipe.load_lora_weights(folder)
    after, real = draw(pipe, prompts), [image for pair in zip(*shown.values()) for image in pair]
    scores = {"real images": score(real, wanted), "base": score(before, wanted), "with the LoRA": score(after, wanted)}
    report("lora", scores, seconds, [row[:10] for row in (real, before, after)])


if __name__ == "__main__":
    for name in sys.argv[1:] or ("dit", "lora"):
        {"dit": dit, "lora": lora}[name]()
