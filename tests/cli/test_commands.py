import json

import numpy as np
import pytest
import scipy.linalg
import tiny
import torch
import transformers
from PIL import Image
from runs import colour_folder

import diffusers_schedules as ds
from diffusers_schedules.cli import COMMANDS, main
from diffusers_schedules.cli.train import read_config
from diffusers_schedules.evaluation.distances import frechet_distance, kernel_distance


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.ddpm()[0].save_pretrained("model")

    def command(line):
        capsys.readouterr()
        main(line.split())
        return capsys.readouterr().out

    return command


def pixels(path):
    return np.asarray(Image.open(path), dtype=int)


def test_distances_match_their_definitions():
    first, second = torch.randn(300, 5).double(), torch.randn(1200, 5).double() @ torch.randn(5, 5).double() + 1
    a, b = first.T.cov().numpy(), second.T.cov().numpy()
    expected = (first.mean(0) - second.mean(0)).square().sum().item() + np.trace(
        a + b - 2 * scipy.linalg.sqrtm(a @ b).real
    )
    assert frechet_distance(first, second) == pytest.approx(expected)

    def mean_kernel(x, y):
        kernel = (x @ y.T / 5 + 1) ** 3
        return kernel[~torch.eye(len(x), dtype=torch.bool)].mean() if x is y else kernel.mean()

    expected = mean_kernel(first, first) + mean_kernel(second, second) - 2 * mean_kernel(first, second)
    assert kernel_distance(first, second) == pytest.approx(expected.item())


def test_evaluate_tells_a_trained_model_from_a_random_one(run, tmp_path):
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4, initializer_range=0.3
    )
    transformers.Dinov2Model(config).save_pretrained("features")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    (tmp_path / "features/preprocessor_config.json").write_text(json.dumps(processor))
    colour_folder(tmp_path / "data", 40)
    run("train --train_data_dir data --max_train_steps 100 --output_dir trained --eval_batch_size 0 --model_size small")
    flags = "--feature_model features --num_inference_steps 8 --likelihood_images"
    good, bad = (json.loads(run(f"evaluate {model} {flags} 2")) for model in ("trained", "model --train_data_dir data"))
    assert good["samples"] == good["floor"]["samples"] == [40, 40]
    assert good["floor"]["frechet_distance"] < bad["frechet_distance"] > good["frechet_distance"]
    assert good["bits_per_dim"] < bad["bits_per_dim"] and good["validation_loss"]["0.0"] < bad["validation_loss"]["0.0"]
    assert json.loads(run(f"evaluate trained {flags} 0"))["validation_loss"] == good["validation_loss"]


def test_sample_writes_a_grid_or_a_folder_whatever_the_batch_size(run):
    flags = "--solver ddim:eta=1 --grid karras --num_inference_steps 3 --num_images 3 --seed 4"
    run(f"sample model --output one {flags} --batch_size 1")
    run(f"sample model --output all {flags}")
    run(f"sample model --output new/grid.png {flags}")
    assert np.abs(pixels("one/00002.png") - pixels("all/00002.png")).max() <= 1
    assert np.array_equal(pixels("new/grid.png")[96::12, :96:12], pixels("all/00002.png"))


def test_tune_then_sample(run):
    assert "2 steps: held-out RMSE" in run("tune model --num_inference_steps 2 --budget 200 --batch_size 4")
    run("sample model --output tuned --scheduler tuned-scheduler --num_images 2")
    run("sample model --output plain --num_inference_steps 2 --num_images 2")
    run("sample model --output exact --tolerance 0.1 --num_images 2")
    tuned, plain, exact = (pixels(f"{name}/00001.png") for name in ("tuned", "plain", "exact"))
    assert not np.array_equal(tuned, plain) and exact.shape == plain.shape


def test_plot_takes_names_configs_and_folders(run, tmp_path):
    Image.new("RGB", (16, 16), "red").save("red.png")
    run(
        "plot linear:resolution=128 ve-geometric:sigma_max=20 "
        "model model/scheduler/scheduler_config.json --image red.png --output a.png"
    )
    assert Image.open("a.png").size == (1300, 1500)
    figure = ds.plot(
        "cosine", ds.ShiftedCosineScheduler(256), ds.FlowSchedule(), labels=["a $x^$", "b", "c"], output="b.svg"
    )
    assert figure.axes[0].lines[1].get_ydata()[500] == pytest.approx(-2.7726, abs=1e-4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plot cosin --output a.png", "Did you mean 'cosine'"),
        ("plot cosine --output a.png --image nothing.png", "nothing.png"),
        ("plot ve-geometric:sigma_mx=3 --output a.png", "sigma_max"),
        ("sample model --output a.png --solver ddimm", "Did you mean 'ddim'"),
        ("sample model --output a.png --prompt cat", "takes no `prompt`"),
        ("sample model --output a.png --device quantum", "device"),
        ("sample model --output a.png --num_inference_steps 0", "num_inference_steps"),
        ("sample model/unet --output a.png", "model_index.json"),
        ("tune model --num_inference_steps 500", "num_inference_steps"),
        ("evaluate model", "--dataset_name"),
        ("train --snr_gamma -1", "snr_gamma"),
        ("train --scheduler learnt", "Did you mean 'learned'"),
        ("train --output_dir model", "not empty"),
        ("train --train_data_dir nowhere", "not a folder"),
        ("sample modle --output out.png", "modle is not a folder"),
        ("train --resolution 30 --model_config_name_or_path nowhere/at/all", "nowhere"),
    ],
)
def test_a_mistake_ends_with_one_message(run, capsys, line, message):
    with pytest.raises(SystemExit) as ending:
        run(line)
    assert ending.value.code == 1 and message in capsys.readouterr().err.split("error: ")[-1]


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit) as ending:
        main([command, "--help"])
    assert ending.value.code == 0 and COMMANDS[command][:20] in capsys.readouterr().out


def test_config_files_as_people_write_them(tmp_path):
    path, expected = tmp_path / "config", {"learning_rate": 1e-4, "mixed_precision": "no", "use_ema": False}
    for text in (
        "\ufefflearning_rate: 1e-4\r\nmixed_precision: no\r\nuse_ema: False # off\r\nseed:\r\n",
        json.dumps(expected, indent="\t"),
    ):
        path.write_bytes(text.encode())
        assert read_config(path) == expected
    for text, message in (
        ("sead: 1", "Did you mean 'seed'"),
        ("seed: 1,5", "line 1: `seed`"),
        ("seed: 1\nseed: 2", "twice"),
    ):
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            read_config(path)
