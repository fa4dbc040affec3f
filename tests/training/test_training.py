import errno
import json
import math

import diffusers
import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from runs import COLOURS, assert_same_run, colour_folder, weights_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import diffusers_schedules as ds
from diffusers_schedules.cli import main
from diffusers_schedules.evaluation.loading import load_pipeline
from diffusers_schedules.muon import evened, orthogonalised
from diffusers_schedules.training import learner, recent
from diffusers_schedules.training.checkpoints import checkpoints_in, load_state


def mean_colours(images):
    return np.array([np.asarray(image).mean((0, 1)) for image in images])


@pytest.mark.parametrize("scheduler", ["shifted-cosine", "ve-geometric", "learned"])
def test_trains_saves_reloads_and_samples_the_data(train, scheduler):
    folder = train(scheduler=scheduler, max_train_steps=120, train_batch_size=16, eval_batch_size=2, learning_rate=0.01)
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder)
    assert type(pipe.scheduler) is ds.scheduler_class(scheduler)
    made = mean_colours(pipe(batch_size=16, num_inference_steps=12).images)
    distances = np.abs(made[:, None] - np.array([*COLOURS.values()])).max(2)
    assert np.median(distances.min(1)) < 25 and len(set(distances.argmin(1))) == 2
    assert (folder / "samples.png").exists()
    if scheduler == "learned":
        assert np.std(pipe.scheduler.config.learned["log_gains"]) > 0.05


def test_classes_are_learned(train):
    folder = train(class_conditional=True, max_train_steps=150, train_batch_size=16, eval_batch_size=2)
    images = diffusers.DiffusionPipeline.from_pretrained(folder)(
        class_labels=["blue", 1] * 3, guidance_scale=1.5
    ).images
    assert np.abs(mean_colours(images) - [*COLOURS.values()] * 3).max() < 40


@pytest.mark.parametrize("rank", [None, 8])
def test_captions_are_learned_and_stock_diffusers_loads_the_result(train, tmp_path, rank):
    base = tiny.text_to_image(tmp_path / "base")
    rows = [{"file_name": f"{name}/{index}.png", "text": name[0]} for name in COLOURS for index in range(7)]
    (tmp_path / "data/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tuning = {"pretrained_model_name_or_path": str(tmp_path / "base"), "learning_rate": 0.01, "train_batch_size": 8}
    if rank:
        # A LoRA needs a base that can already denoise, but ignores its prompt.
        tuning["pretrained_model_name_or_path"] = str(
            train("blind", **tuning, max_train_steps=100, condition_dropout=0.999)
        )
    folder = train(**tuning, rank=rank, max_train_steps=150, eval_batch_size=1, ddpm_num_inference_steps=2)
    pipe = diffusers.StableDiffusionPipeline.from_pretrained(
        tuning["pretrained_model_name_or_path"] if rank else folder
    )
    if rank:
        pipe.load_lora_weights(folder)
        assert load_pipeline(folder / "checkpoint-150").get_active_adapters()
    assert isinstance(pipe.scheduler, diffusers.PNDMScheduler)
    assert_close(pipe.text_encoder.state_dict(), base.text_encoder.state_dict())
    with torch.no_grad():
        pixels = (torch.tensor([*COLOURS.values()]) / 127.5 - 1)[:, :, None, None].expand(2, 3, 8, 8)
        truth = pipe.vae.encode(pixels).latent_dist.mean * pipe.vae.config.scaling_factor
    scheduler, texts = (
        ds.LogSNRScheduler.from_config(pipe.scheduler.config),
        pipe.encode_prompt(["b", "r"], "cpu", 1, False)[0],
    )
    right, swapped = (
        ds.validation_loss(
            pipe.unet, scheduler, truth.repeat(16, 1, 1, 1), [-4], encoder_hidden_states=text.repeat(16, 1, 1)
        )[-4]
        for text in (texts, texts.flip(0))
    )
    # A model that ignored its prompt would score the same both ways. A LoRA has far less to learn with.
    assert right < (0.95 if rank else 0.8) * swapped


def test_fine_tuning_keeps_the_schedule_and_the_weights(train, tmp_path):
    pipe = diffusers.DDPMPipeline(tiny.ddpm()[0].unet, diffusers.DDPMScheduler(beta_schedule="sigmoid"))
    pipe.save_pretrained(tmp_path / "base")
    tuned = diffusers.DiffusionPipeline.from_pretrained(train(pretrained_model_name_or_path=str(tmp_path / "base")))
    assert (
        torch.equal(tuned.scheduler.betas, pipe.scheduler.betas) and tuned.scheduler.config.prediction_type == "epsilon"
    )
    moved = max((new - old).abs().max() for new, old in zip(tuned.unet.parameters(), pipe.unet.parameters()))
    assert 0 < moved < 1e-4


def test_choices_from_the_data_are_printed_and_saved(train, capsys):
    config = ds.VEGeometricScheduler.from_pretrained(
        train("ve", scheduler="ve-geometric"), subfolder="scheduler"
    ).config
    # Ten times the mean image, which is half as bright in red and blue and dark in green.
    assert config.sigma_max == pytest.approx(10 * (1 - 30 / 127.5) * 8, rel=0.05)
    assert config.sigma_data == pytest.approx(0.75, abs=0.02)
    assert f"sigma_max {config.sigma_max:.3g}" in capsys.readouterr().out
    shifted = ds.ShiftedCosineScheduler.from_pretrained(train(resolution=16, base_resolution=8) / "scheduler")
    assert shifted.schedule.log_snr_shift == pytest.approx(-2 * math.log(2))


def interrupt_at(monkeypatch, step, action):
    update = learner.Learner.update

    def interrupted(self, *arguments):
        if self.step == step:
            action(self)
        return update(self, *arguments)

    monkeypatch.setattr(learner.Learner, "update", interrupted)


def crash(_):
    raise SystemError


@pytest.mark.parametrize(
    "settings", [{"scheduler": "learned"}, {"noise_sampler": "adaptive", "optimizer": "adamw"}], ids=str
)
def test_resuming_twice_mid_epoch_gives_the_same_bits(train, monkeypatch, settings):
    settings = settings | {"max_train_steps": 11, "random_flip": True, "class_conditional": True}
    monkeypatch.setattr(recent, "MOST_STEPS", 4)
    whole = train("whole", **settings)
    for step in (4, 8):
        with monkeypatch.context() as patch, pytest.raises(SystemError):
            interrupt_at(patch, step, crash)
            train(**settings, checkpointing_steps=3, resume_from_checkpoint="latest", eval_batch_size=1)
    assert_same_run(whole, train(**settings, resume_from_checkpoint="latest", dataloader_num_workers=1))


def test_accumulation_gives_the_run_of_the_whole_batch(train):
    settings = {"scheduler": "learned", "optimizer": "adamw", "adam_epsilon": 1e-4}
    assert_same_run(
        train("whole", **settings), train(**settings, train_batch_size=1, gradient_accumulation_steps=4), 1e-4
    )


def test_a_non_finite_loss_leaves_the_last_good_checkpoint(train, monkeypatch, tmp_path):
    interrupt_at(monkeypatch, 3, lambda self: self.weights[0].data.fill_(math.nan))
    with pytest.raises(FloatingPointError, match="checkpoint-2"):
        train(checkpointing_steps=2, checkpoints_total_limit=1)
    (kept,) = checkpoints_in(tmp_path / "run")
    assert np.isfinite(
        diffusers.DiffusionPipeline.from_pretrained(kept)(num_inference_steps=2, output_type="np").images
    ).all()


def test_a_full_disk_leaves_the_last_good_checkpoint(train, monkeypatch, tmp_path):
    def full(state, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"disk full.*checkpoint-2"):
        interrupt_at(patch, 3, lambda _: patch.setattr(torch, "save", full))
        train(checkpointing_steps=2, checkpoints_total_limit=1)
    assert [path.name for path in (tmp_path / "run").iterdir() if path.is_dir()] == ["checkpoint-2"]
    assert_same_run(train("whole"), train(resume_from_checkpoint="latest"))


def test_nothing_is_overwritten_unasked(train):
    folder = train(checkpointing_steps=2)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="not empty"):
        train()
    with pytest.raises(ValueError, match="being fine-tuned"):
        train(overwrite_output_dir=True, pretrained_model_name_or_path=str(folder / "checkpoint-2"))
    train(overwrite_output_dir=True, max_train_steps=3)
    assert [path.name for path in checkpoints_in(folder)] == ["checkpoint-3"] and (folder / "notes.txt").exists()


def test_conflicting_settings_are_refused(train, tmp_path):
    train()
    for change in ({"learning_rate": 0.1}, {"seed": 1}, {"scheduler": "learned"}, {"train_batch_size": 2}):
        with pytest.raises(ValueError, match="Cannot resume"):
            train(**change, resume_from_checkpoint="latest")
    assert load_state(train(max_train_steps=8, resume_from_checkpoint="checkpoint-6") / "checkpoint-8")["step"] == 8
    Image.new("RGB", (10, 8)).save(tmp_path / "data/red/0.png")
    with pytest.raises(ValueError, match="data differs"):
        train(max_train_steps=9, resume_from_checkpoint="latest")


def test_a_saved_config_repeats_the_run_and_tensorboard_sees_it(train, tmp_path):
    colour_folder(tmp_path / "data/more", 50)
    folder = train(logger="tensorboard", hub_token="hf_secret", scheduler="ve-geometric", eval_batch_size=1)
    main(["train", "--config", str(folder / "training_config.json"), "--output_dir", str(tmp_path / "again")])
    assert_close(weights_of(folder), weights_of(tmp_path / "again"), atol=0, rtol=0)
    events = EventAccumulator(str(folder / "logs/train")).Reload()
    assert len(events.Scalars("loss")) == 6 and events.Scalars("validation_loss") and events.Images("samples")
    assert not any(b"hf_secret" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_the_flags_of_train_unconditional(tmp_path):
    tiny.ddpm()[0].unet.save_config(tmp_path / "unet")
    flags = f"""--train_data_dir={colour_folder(tmp_path / "data")} --model_config_name_or_path {tmp_path / "unet"}
        --output_dir {tmp_path / "run"} --resolution=8 --center_crop --random_flip --train_batch_size=4 --num_epochs=2
        --eval_batch_size 2 --save_images_epochs 1 --save_model_epochs 1 --gradient_accumulation_steps=1 --use_ema
        --learning_rate=1e-4 --lr_scheduler cosine --lr_warmup_steps=2 --mixed_precision=no --prediction_type sample
        --ddpm_num_steps 50 --ddpm_num_inference_steps 3 --ddpm_beta_schedule scaled_linear --checkpointing_steps 2
        --checkpoints_total_limit 2 --adam_beta1 0.95 --ema_power 0.7 --local_rank -1 --preserve_input_precision"""
    main(["train", *flags.split()])
    scheduler = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "run").scheduler
    assert_close(scheduler.alphas_cumprod, diffusers.DDPMScheduler(50, beta_schedule="scaled_linear").alphas_cumprod)
    assert scheduler.config.prediction_type == "sample" and scheduler.config.discrete_time
    assert [path.name for path in checkpoints_in(tmp_path / "run")] == ["checkpoint-6", "checkpoint-8"]
    assert {path.name for path in (tmp_path / "run/samples").iterdir()} == {"step-4.png", "step-8.png"}


def test_orthogonalisation_keeps_directions_and_evens_out_their_sizes():
    stacks = [torch.randn(1, *shape) for shape in ((8, 20), (20, 8), (8, 14), (120, 70))]
    for (matrix,), (update,) in zip(stacks, orthogonalised(stacks)):
        left, _, right = torch.linalg.svd(matrix, full_matrices=False)
        core = left.T @ update @ right.T
        assert_close(core, torch.eye(len(core)), atol=0.35, rtol=0)


@pytest.mark.parametrize("axis", [2, 3])
def test_evening_takes_out_what_a_kernels_taps_or_inputs_have_in_common(axis):
    plain = torch.randn(1, 32, 9, 8)
    lopsided = plain + 10 * plain.mean(axis, keepdim=True)
    before, after = (
        torch.cosine_similarity(k.flatten(), plain.flatten(), dim=0) for k in (lopsided, *evened([lopsided]))
    )
    assert before < 0.65 and after > 0.9
