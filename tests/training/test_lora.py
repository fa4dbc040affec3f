"""Fine-tuning each text-to-image family, on data as fine-tuners keep it."""

import math
from collections import Counter

import diffusers
import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from PIL import Image
from runs import assert_same_state
from safetensors.torch import load_file
from test_training import crash, interrupt_at
from text_models import FAMILIES, text_model
from torch.nn.functional import mse_loss
from torch.testing import assert_close

import diffusers_schedules as ds
from diffusers_schedules.cli import main
from diffusers_schedules.evaluation.real_images import real_images
from diffusers_schedules.training.batches import collated
from diffusers_schedules.training.buckets import BucketOrder, bucket_of
from diffusers_schedules.training.parts import Supplied, load_parts
from diffusers_schedules.training.run_folder import LORA_FILE
from diffusers_schedules.training.splits import find_splits
from diffusers_schedules.training.trainer import Trainer

QUICK = {"resolution": 16, "rank": 2, "train_batch_size": 2, "max_train_steps": 4, "mixed_precision": "no"}


def photos(folder, sizes=((24, 16), (16, 16), (16, 32), (24, 16), (8, 8))):
    folder.mkdir()
    for index, (width, height) in enumerate(sizes):
        pixels = np.random.default_rng(index).integers(256, size=(height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(f"a {'bcdefg'[index % 6]}\n")
    return folder


def trainer_of(pipe, tmp_path, **settings):
    data = tmp_path / "photos" if (tmp_path / "photos").exists() else photos(tmp_path / "photos")
    chosen = QUICK | {"train_data_dir": data, "output_dir": tmp_path / "run"} | settings
    return Trainer(ds.TrainingSettings(**chosen), supplied=Supplied(pipe))


def stock_loss(family, pipe, pixels, captions, posterior_noise, noise, timesteps):
    """What diffusers' LoRA script for the family computes, from stock parts alone."""
    posterior, vae = pipe.vae.encode(pixels).latent_dist, pipe.vae.config
    latents = (posterior.mean + posterior.std * posterior_noise - (vae.shift_factor or 0)) * vae.scaling_factor
    if family in ("sd", "sdxl"):
        scheduler = diffusers.DDPMScheduler.from_config(pipe.scheduler.config)
        noisy, snr = (
            scheduler.add_noise(latents, noise, timesteps),
            diffusers.training_utils.compute_snr(scheduler, timesteps),
        )
        if family == "sd":
            output = pipe.unet(noisy, timesteps, pipe.encode_prompt(captions, "cpu", 1, False)[0]).sample
        else:
            text, _, pooled, _ = pipe.encode_prompt(captions)
            # A 24×16 and a 16×16 image, cropped in the centre.
            time_ids = torch.tensor([[16.0, 24, 0, 4, 16, 16], [16, 16, 0, 0, 16, 16]])
            output = pipe.unet(noisy, timesteps, text, added_cond_kwargs={"text_embeds": pooled, "time_ids": time_ids})[
                0
            ]
        return (mse_loss(output, noise, reduction="none").mean((1, 2, 3)) * snr.clamp(max=5) / snr).mean()
    noisy = latents.lerp(noise, timesteps[:, None, None, None] / 1000)
    if family == "sd3":
        text, _, pooled, _ = pipe.encode_prompt(captions, None, None)
        output = pipe.transformer(noisy, timestep=timesteps, encoder_hidden_states=text, pooled_projections=pooled)[0]
    else:
        text, pooled, text_ids = pipe.encode_prompt(captions, None)
        packed = pipe.transformer(
            pipe._pack_latents(noisy, *noisy.shape),
            timestep=timesteps / 1000,
            guidance=torch.full((2,), 3.5),
            encoder_hidden_states=text,
            pooled_projections=pooled,
            txt_ids=text_ids,
            img_ids=pipe._prepare_latent_image_ids(2, 4, 4, "cpu", torch.float32),
        )[0]
        output = pipe._unpack_latents(packed, 16, 16, pipe.vae_scale_factor)
    return mse_loss(output, noise - latents)


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_those_of_diffusers_scripts(family, tmp_path):
    pipe = text_model(family, tmp_path)
    trainer = trainer_of(pipe, tmp_path, gradient_checkpointing=True)
    task, weights, seen = trainer.plan.task, trainer.learner.weights, []
    for weight in weights:
        weight.data.normal_(std=0.3)
    batch = collated(task.codec.form, [trainer.plan.data.training[index] for index in (0, 1)])
    posterior_noise, noise = torch.randn(2, 2, 4, 8, 8)
    samples, conditioning = task.encode(batch, 0.0, lambda _: posterior_noise)
    call = trainer.learner.module.call
    trainer.learner.module.call = lambda x, t, **given: seen.append(t) or call(x, t, **given)
    ours = trainer.learner.module(samples, noise=noise, quantiles=torch.tensor([0.05, 0.7]), **conditioning)
    our_gradients = torch.autograd.grad(ours, weights, materialize_grads=True)

    assert task.model.is_gradient_checkpointing
    task.model.disable_gradient_checkpointing()
    theirs = stock_loss(family, pipe, batch.pixels, ["a b", "a c"], posterior_noise, noise, seen[0])
    assert_close(ours, theirs, rtol=1e-4, atol=0)
    assert_close(our_gradients, torch.autograd.grad(theirs, weights, materialize_grads=True), rtol=1e-3, atol=1e-6)
    assert max(gradient.abs().max() for gradient in our_gradients) > 1e-3
    shift = {"sd3": 3, "flux": math.exp(calculate_shift(16, 4, 16, 0.5, 1.15))}.get(family)
    expected = 1000 * shift * 0.7 / (1 + (shift - 1) * 0.7) if shift else 700
    assert seen[0][1].item() == pytest.approx(expected, abs=1.5)


@pytest.mark.parametrize("family", ["sdxl", "sd3", "flux"])
def test_stock_diffusers_loads_the_lora_and_the_commands_open_it(family, tmp_path, monkeypatch):
    base, encoded = text_model(family, tmp_path), []
    base.save_pretrained(tmp_path / "base")
    encode = type(base).encode_prompt

    def counted(self, prompt, prompt_2=None, prompt_3=None, do_classifier_free_guidance=False, **given):
        encoded.extend(prompt or ())
        extra = {} if family == "flux" else {"do_classifier_free_guidance": do_classifier_free_guidance}
        return encode(self, prompt, None, **given, **extra, **{"prompt_3": None} if family == "sd3" else {})

    settings = {"pretrained_model_name_or_path": tmp_path / "base", "train_data_dir": photos(tmp_path / "photos")}
    settings |= {"validation_data_dir": photos(tmp_path / "photos/apart", [(16, 16), (32, 16)])}
    settings |= {"eval_batch_size": 1, "ddpm_num_inference_steps": 1, "validation_prompt": "x y", "learning_rate": 0.1}
    with monkeypatch.context() as patch:
        patch.setattr(type(base), "encode_prompt", counted)
        folder = ds.train(**QUICK, **settings, aspect_ratio_buckets=True, output_dir=tmp_path / "run")
    assert Counter(filter(None, encoded)) == Counter(["a b", "a c", "a d", "a e", "a f", "x y"])
    assert Image.open(folder / "samples.png").size == (96, 96)

    def picture():
        generator = torch.Generator().manual_seed(0)
        return np.asarray(base("a b", height=16, width=16, num_inference_steps=2, generator=generator).images[0], int)

    before = picture()
    base.load_lora_weights(folder)
    network = base.unet if family == "sdxl" else base.transformer
    loaded = [weight for name, weight in network.named_parameters() if "lora" in name]
    assert sum(w.abs().sum() for w in loaded).item() == pytest.approx(
        sum(weight.abs().sum() for weight in load_file(folder / LORA_FILE).values()).item()
    )
    assert np.abs(picture() - before).max() > 2
    main(f"sample {folder} --prompt a --height 16 --width 16 --num_inference_steps 2 --output {tmp_path}/a.png".split())
    assert "validation split" in real_images(ds.TrainingSettings(), folder).description


def test_a_blank_sdxl_prompt_is_what_the_pipeline_guides_away_from(tmp_path):
    pipe = text_model("sdxl", tmp_path)
    task = (trainer := trainer_of(pipe, tmp_path)).plan.task
    blank = task.conditioner(collated(task.codec.form, [trainer.plan.data.training[0]]), 2.0)
    _, text, _, pooled = pipe.encode_prompt("a")
    assert_close((blank["prompt_embeds"], blank["pooled_prompt_embeds"]), (text, pooled))


def test_caches_change_nothing_and_buckets_resume_exactly(tmp_path, monkeypatch):
    def run(name, **settings):
        usual = QUICK | {
            "train_data_dir": data,
            "aspect_ratio_buckets": True,
            "max_train_steps": 7,
            "eval_batch_size": 0,
        }
        usual |= {"center_crop": True, "random_flip": True, "optimizer": "adamw", "adam_epsilon": 1e-4}
        return ds.train(model=text_model("sdxl", tmp_path), **usual | settings, output_dir=tmp_path / name)

    data = photos(tmp_path / "photos")
    whole = run("whole", cache_latents=True)
    assert_same_state(whole, run("uncached", cache_text_embeddings=False), 1e-6)
    assert_same_state(whole, run("split", train_batch_size=1, gradient_accumulation_steps=2), 1e-6)
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        interrupt_at(patch, 4, crash)
        run("resumed", cache_latents=True, checkpointing_steps=3)
    assert_same_state(whole, run("resumed", resume_from_checkpoint="latest", dataloader_num_workers=1))


def test_a_lora_in_half_precision_keeps_its_own_weights_in_float32(tmp_path):
    text_model("sd3", tmp_path).save_pretrained(tmp_path / "base")
    settings = ds.TrainingSettings(pretrained_model_name_or_path=tmp_path / "base", rank=2)
    pipe = load_parts(settings, Supplied(), "bf16").pipe
    assert (pipe.transformer.dtype, pipe.text_encoder.dtype, pipe.vae.dtype) == (*[torch.bfloat16] * 2, torch.float32)
    # accelerate keeps one precision for the whole process.
    AcceleratorState._reset_state()
    try:
        settings = {"eval_batch_size": 1, "ddpm_num_inference_steps": 1, "max_train_steps": 1}
        folder = trainer_of(pipe, tmp_path, mixed_precision="bf16", **settings).run()
    finally:
        AcceleratorState._reset_state()
    assert {weight.dtype for weight in load_file(folder / LORA_FILE).values()} == {torch.float32}


def test_buckets_keep_shapes_and_show_each_image_equally_often():
    sizes = [(4000, 3000), (3000, 3000), (1080, 1920), (512, 512), (5000, 100)]
    expected = [(896, 1152), (1024, 1024), (1344, 768), (512, 512), (320, 896)]
    assert [bucket_of(size, (1024, 1024), 16) for size in sizes] == expected
    order = BucketOrder.of([(8, 8)] * 9 + [(8, 16)] * 2 + [(16, 8)])
    turns = [order.at(step) for step in range(24)]
    for bucket, count in enumerate((18, 4, 2)):
        assert [turn for own, turn in turns if own == bucket] == list(range(count))
    assert {bucket for bucket, _ in turns[:4]} == {0, 1}


def test_the_shift_follows_each_bucket(tmp_path):
    def middles(trainer):
        return {size: noise.schedule.log_snr(0.5).item() for size, noise in trainer.plan.noise_by_size.items()}

    flux = middles(trainer_of(text_model("flux", tmp_path), tmp_path, aspect_ratio_buckets=True))
    assert flux == pytest.approx(
        {(h, w): -2 * calculate_shift(h * w // 4, 4, 16, 0.5, 1.15) for h, w in flux}, abs=0.01
    )
    pixels = middles(trainer_of(None, tmp_path, aspect_ratio_buckets=True, rank=None, base_resolution=32))
    assert pixels == pytest.approx({(h, w): math.log(32 * 32 / (h * w)) for h, w in pixels}, abs=0.01)
    assert len(flux) == len(pixels) == 4 and (8, 8) in pixels


def test_caption_files_as_people_save_them(tmp_path):
    folder = photos(tmp_path / "photos", [(8, 8)] * 4)

    def captions():
        return [
            record.caption for record in find_splits(ds.TrainingSettings(train_data_dir=folder), True).open("train")
        ]

    (folder / "0.txt").write_bytes("\ufeffcafe\u0301,\r\n  at night\r\n\r\n".encode())
    (folder / "1.txt").rename(folder / "1.TXT")
    (folder / "2.txt").rename(folder / "2.png.caption")
    assert captions() == ["café, at night", "a c", "a d", "a e"]
    (folder / "metadata.csv").write_text("file_name,label\n" + "".join(f"{n}.png,x\n" for n in range(4)))
    assert captions()[3] == "a e"
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        (folder / "3.txt").write_text("cafe" if "16" in encoding else "café", encoding=encoding)
        with pytest.raises(ValueError, match=r"3\.txt is not UTF-8"):
            captions()
    (folder / "2.txt").write_text("other")
    with pytest.raises(ValueError, match="different captions"):
        captions()


def test_an_instance_prompt_stands_in_for_missing_captions(tmp_path):
    (photos(tmp_path / "photos") / "1.txt").unlink()
    pipe = text_model("sd", tmp_path)
    with pytest.raises(ValueError, match=r"caption of .*1\.png is missing"):
        trainer_of(pipe, tmp_path)
    plan = trainer_of(pipe, tmp_path, instance_prompt="my dog").plan
    given = plan.task.conditioner(collated(plan.task.codec.form, plan.data.training[:2]), 0.0)
    assert_close(given["prompt_embeds"], pipe.encode_prompt(["a b", "my dog"], "cpu", 1, False)[0])
    assert plan.settings.condition_dropout == 0
