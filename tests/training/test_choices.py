"""What the user gave, and what follows from it."""

import json
import math
from types import SimpleNamespace

import diffusers
import pytest
import tiny
import torch
from accelerate import Accelerator
from PIL import Image
from runs import COLOURS, weights_of
from test_training import interrupt_at

import diffusers_schedules as ds
from diffusers_schedules.cli import main
from diffusers_schedules.evaluation.loading import load_pipeline
from diffusers_schedules.training.configs import read_config
from diffusers_schedules.training.processes import SHARDING, precision_for
from diffusers_schedules.training.recipe import largest_side
from diffusers_schedules.training.trainer import Trainer


def used(folder):
    return json.loads((folder / "training_config.json").read_text())


@pytest.fixture
def rerun(tmp_path, monkeypatch):
    """The settings that a config and flags come to."""

    def settle(folder, flags=""):
        found = []
        monkeypatch.setattr(Trainer, "run", lambda self: found.append(self.settings))
        main(f"train --config {folder}/training_config.json --output_dir {tmp_path}/again {flags}".split())
        return found[0]

    return settle


def test_flags_beat_the_config_and_derived_values_follow(train, rerun):
    by_steps, by_epochs = train("steps"), train("epochs", max_train_steps=None, num_epochs=1, scheduler="ve-geometric")
    longer = rerun(by_steps, "--num_epochs 500")
    assert (longer.max_train_steps, longer.lr_warmup_steps) == (2000, 100) and longer.learning_rate == 0.003
    assert rerun(by_steps, "--scheduler ve-geometric").base_resolution is None
    assert rerun(by_epochs, "--train_batch_size 2").max_train_steps == 7
    assert rerun(by_epochs, "--resolution 16").sigma_max == pytest.approx(2 * used(by_epochs)["sigma_max"], rel=0.02)
    assert rerun(by_epochs, "--scheduler shifted-cosine").sigma_max is None
    (by_steps / "training_config.json").write_text(json.dumps(used(by_steps) | {"learning_rate": 0.5}))
    assert rerun(by_steps, "--num_epochs 500").learning_rate == 0.5


def test_a_resumed_run_keeps_what_is_not_given_again(train):
    train(adam_beta2=0.9, random_flip=True, checkpoints_total_limit=50)
    config = used(train(max_train_steps=7, resume_from_checkpoint="latest"))
    assert (config["adam_beta2"], config["random_flip"], config["checkpoints_total_limit"]) == (0.9, True, 50)
    assert "learning_rate" in config["derived"] and "checkpoints_total_limit" not in config["derived"]
    with pytest.raises(ValueError, match="`random_flip` was True"):
        train(max_train_steps=8, random_flip=False, resume_from_checkpoint="latest")


def test_a_home_folder_in_a_config(train, rerun, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "training_config.json").write_text("train_data_dir: ~/data")
    assert rerun(tmp_path).train_data_dir == str(tmp_path / "data")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('seed: 1\nhub_token: "secret', "line 2"),
        ("hub_token: secret: x", "line 1"),
        ("hub_token: *secret", "line 1"),
        ("{hub_token:secret}", "space after the colon"),
        ("hub_token=secret\nseed: 1", "line 2"),
        ("seed: " + "[" * 10_000, "nested"),
        ("".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 99)).replace("*a0", "x") + "*a98 : 1", "a1"),
        ("seed: &a [1, 1]\n*a : 1", "`seed` must be one int"),
        ("? [a]\n: 1", "name: value"),
        ("#" * 2**21, "too many"),
    ],
    ids=range(10),
)
def test_bad_configs_are_refused_without_being_quoted(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ValueError, match=message) as error:
        read_config(tmp_path / "c.yaml")
    assert "secret" not in str(error.value)


def test_one_icon_does_not_decide_the_size(train, tmp_path, capsys):
    Image.new("RGB", (4, 4)).save(tmp_path / "data/red/icon.png")
    assert used(train(max_train_steps=1))["resolution"] == 8
    assert f"1 of the images, such as {tmp_path}/data/red/icon.png." in capsys.readouterr().out


def test_large_photos_get_a_size_that_suits_the_device(tmp_path, monkeypatch):
    Image.new("RGB", (1024, 1024)).save(tmp_path / "photo.png")
    plan = Trainer(ds.TrainingSettings(train_data_dir=tmp_path, output_dir=tmp_path / "run")).plan
    assert "1024 px or more; training at 64 px" in plan.summary(torch.device("cpu"), "no")
    for memory, side in ((8, 64), (23.6, 128), (79, 256)):
        card = SimpleNamespace(total_memory=memory * 2**30)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, card=card: card)
        assert largest_side(torch.device("cuda")) == side


def test_a_model_that_is_not_square(train, tmp_path):
    diffusers.UNet2DModel(**tiny.UNET | {"sample_size": (4, 12)}).save_config(tmp_path / "unet")
    train(model_config_name_or_path=tmp_path / "unet", eval_batch_size=1, base_resolution=32)
    pipe = load_pipeline(train(model_config_name_or_path=tmp_path / "unet", resume_from_checkpoint="latest"))
    assert pipe(num_inference_steps=2).images[0].size == (12, 4)
    assert pipe.scheduler.schedule.log_snr_shift == pytest.approx(2 * math.log(32 / math.sqrt(48)))


def caption(tmp_path, first="a"):
    rows = [{"file_name": f"{name}/{index}.png", "text": "b"} for name in COLOURS for index in range(7)]
    rows[0]["text"] = first
    (tmp_path / "data/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_blank_captions_are_named_and_numbers_are_text(train, tmp_path):
    tiny.text_to_image(tmp_path / "base")
    settings = ds.TrainingSettings(
        train_data_dir=tmp_path / "data", pretrained_model_name_or_path=tmp_path / "base", output_dir=tmp_path / "run"
    )
    for blank in ("", " ", None, math.nan, "NaN", []):
        caption(tmp_path, blank)
        with pytest.raises(ValueError, match=r"caption of .*blue/0\.png is missing"):
            Trainer(settings)
    caption(tmp_path, 1984)
    assert Trainer(settings).plan.data.training[0].caption == "1984"


@pytest.mark.parametrize(("launcher", "precision"), [(None, "bf16"), ("no", None), ("fp16", None)])
def test_the_launcher_s_precision_is_obeyed(monkeypatch, launcher, precision):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: True)
    monkeypatch.setattr("os.environ", {"ACCELERATE_MIXED_PRECISION": launcher} if launcher else {})
    assert precision_for(ds.TrainingSettings()) == precision


@pytest.mark.parametrize("name", SHARDING)
def test_sharded_launches_are_refused(train, monkeypatch, name):
    monkeypatch.setenv(SHARDING[name], "true")
    with pytest.raises(ValueError, match=name):
        train()


def test_an_overflow_that_the_scaler_skips_does_not_end_the_run(train, monkeypatch):
    prepare, scaler = Accelerator.prepare, torch.amp.GradScaler("cpu", init_scale=4.0)

    def with_scaler(self, *parts):
        self.scaler = scaler
        return prepare(self, *parts)

    def overflow(learner, steps):
        learner.task.model.conv_out.register_forward_hook(lambda *a: a[2] + math.inf if learner.step in steps else None)

    monkeypatch.setattr(Accelerator, "prepare", with_scaler)
    with monkeypatch.context() as patch:
        interrupt_at(patch, 0, lambda learner: overflow(learner, [2]))
        assert all(weight.isfinite().all() for weight in weights_of(train()).values()) and scaler.get_scale() == 2
    interrupt_at(monkeypatch, 0, lambda learner: overflow(learner, range(50)))
    with pytest.raises(FloatingPointError, match="step 40"):
        train("lasting", max_train_steps=50)
