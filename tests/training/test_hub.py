import json
import re
import socket

import diffusers
import huggingface_hub
import pytest
import tiny
from runs import python
from stand_in_hub import stand_in_hub
from test_choices import caption
from test_data import table
from test_training import interrupt_at

import diffusers_schedules as ds
from diffusers_schedules.evaluation.loading import load_pipeline

CHECK = """
print(type(pipe.scheduler).__name__, image.size, pipe.scheduler.config.learned)
tuned = diffusers_schedules.tune(pipe, 2, budget=100, batch_size=2, progress=False)
tuned.push_to_hub("me/sampler", token="hf_secret")
assert diffusers_schedules.TunedScheduler.from_pretrained("me/sampler").config.tuned == tuned.config.tuned
"""


def test_train_from_a_hub_data_set_push_and_load_by_id_in_a_fresh_process(tmp_path):
    table().to_parquet(tmp_path / "data.parquet")
    card = "---\nconfigs:\n- config_name: grey\n  data_files:\n  - split: test\n    path: data.parquet\n---\n"
    with stand_in_hub(tmp_path / "home") as (hub, variables):
        hub.repos["me/shades"] = {"data.parquet": (tmp_path / "data.parquet").read_bytes(), "README.md": card.encode()}
        hub.private.add("me/shades")
        flags = (
            "--dataset_name me/shades --dataset_config_name grey --split test --scheduler learned --max_train_steps 4"
        )
        command = ["-m", "diffusers_schedules", "train", *flags.split(), "--eval_batch_size", 1, "--output_dir"]
        run = python(*command, tmp_path / "shady", "--push_to_hub", "--hub_token", "hf_secret", **variables)
        assert "10 images" in run.stdout
        by_address = ["--dataset_name", "hf://datasets/me/shades/data.parquet", "--split", "train", "--streaming"]
        streamed = python(
            *command,
            tmp_path / "streamed",
            *by_address,
            "--train_batch_size",
            2,
            "--hub_token",
            "hf_secret",
            **variables,
        )
        assert "a stream of" in streamed.stdout

        files = hub.repos["me/shady"]
        assert "Bearer hf_secret" in hub.tokens and "hf_secret" not in run.stdout + run.stderr
        assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        assert not any(name.startswith(("checkpoint", "training")) for name in files)
        (code,) = re.findall(r"```python\n(.*?)```", files["README.md"].decode(), re.S)
        learned = json.loads(files["scheduler/scheduler_config.json"])["learned"]
        assert f"LearnedScheduler (8, 8) {learned}" in python("-c", code + CHECK, **variables).stdout
        assert any(learned["log_gains"])


def only_this_machine(host, *arguments, look_up=socket.getaddrinfo, **options):
    if host not in ("127.0.0.1", "localhost"):
        pytest.fail(f"A request was meant for the stand-in, but is going to {host}")
    return look_up(host, *arguments, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with stand_in_hub(tmp_path / "home") as (server, variables):
        address = variables["HF_ENDPOINT"]
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value, raising=False)
        # The client copies its address into these two when it is imported.
        monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr(socket, "getaddrinfo", only_this_machine)
        monkeypatch.setattr("diffusers_schedules.training.hub.LAST_WAITS", (0,))
        yield server


PUSH = {"push_to_hub": True, "hub_token": "hf_secret"}


def test_nothing_local_is_shared(train, hub, tmp_path):
    tiny.text_to_image(tmp_path / "base")
    caption(tmp_path)
    (tmp_path / "run/unet").mkdir(parents=True)
    for name in ("README.md", "unet/notes.txt"):
        (tmp_path / "run" / name).write_text(f"my notes on {tmp_path}")
    folder = train(**PUSH, pretrained_model_name_or_path=tmp_path / "base", overwrite_output_dir=True)
    assert {"unet/config.json", "vae/config.json", "README.md"} < hub.repos["me/run"].keys()
    assert not [name for name, data in hub.repos["me/run"].items() if tmp_path.name.encode() in data]
    assert (folder / "README.md").read_text().startswith("my notes")
    assert load_pipeline(folder)("a", num_inference_steps=2).images


def test_a_public_repository_is_refused_when_a_private_one_was_asked_for(train, hub, tmp_path):
    hub.repos["me/run"] = {}
    with pytest.raises(ValueError, match="already public"):
        train(**PUSH, hub_private_repo=True)
    assert not hub.repos["me/run"] and not (tmp_path / "run/training_config.json").exists()
    train(**PUSH, hub_private_repo=True, hub_model_id="me/secret")
    assert hub.private == {"me/secret"} and "model_index.json" in hub.repos["me/secret"]


def test_a_card_is_replaced_only_until_it_is_edited(train, hub):
    train(**PUSH)
    train(**PUSH, resume_from_checkpoint="latest", ddpm_num_inference_steps=7)
    files = hub.repos["me/run"]
    assert b"num_inference_steps=7" in files["README.md"]
    edited = files["README.md"] = files["README.md"].replace(b"Trained", b"Lovingly trained")
    train(**PUSH, resume_from_checkpoint="latest", ddpm_num_inference_steps=9)
    assert files["README.md"] == edited


def test_a_failed_upload_is_tried_again(train, hub, monkeypatch, tmp_path):
    uploaded, hub.failures = [], 1
    for step in (4, 5):
        interrupt_at(monkeypatch, step, lambda _: uploaded.append("model_index.json" in hub.repos["me/run"]))
    train(**PUSH, save_model_epochs=1, checkpointing_steps=5)
    assert uploaded == [False, True]
    hub.failures = 2
    with pytest.raises(OSError, match=r"saved in .* could not be uploaded"):
        train(**PUSH, max_train_steps=7, resume_from_checkpoint="latest")
    train(**PUSH, max_train_steps=7, resume_from_checkpoint="latest")
    name = "unet/diffusion_pytorch_model.safetensors"
    assert hub.repos["me/run"][name] == (tmp_path / "run/checkpoint-7" / name).read_bytes()


def test_a_lora_of_another_prediction_type_loads_with_its_scheduler(train, hub, tmp_path):
    base = tiny.text_to_image(tmp_path / "base")
    base.scheduler.register_to_config(prediction_type="epsilon")
    base.save_pretrained(tmp_path / "base")
    caption(tmp_path)
    folder = train(**PUSH, pretrained_model_name_or_path=tmp_path / "base", rank=2, prediction_type="v_prediction")
    (code,) = re.findall(r"```python\n(.*?)```", hub.repos["me/run"]["README.md"].decode(), re.S)
    names = {}
    exec(code.replace("BASE_MODEL", str(tmp_path / "base")).replace("me/run", str(folder)), names)
    for pipe in (names["pipe"], load_pipeline(folder), load_pipeline(folder / "checkpoint-6")):
        assert isinstance(pipe, diffusers.StableDiffusionPipeline) and isinstance(pipe.scheduler, ds.LogSNRScheduler)
        assert pipe.scheduler.config.prediction_type == "v_prediction" and pipe.get_active_adapters()
