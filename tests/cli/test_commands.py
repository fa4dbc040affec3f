import json
import shutil
from pathlib import Path

import diffusers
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
from diffusers_schedules.evaluation.distances import colour_errors, frechet_distance, kernel_distance
from diffusers_schedules.evaluation.real_images import real_images
from diffusers_schedules.training.configs import read_config
from diffusers_schedules.training.specs import parse_spec
from diffusers_schedules.training.trainer import Trainer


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


@pytest.mark.parametrize("channels", [1, 3])
def test_colour_errors_find_a_cast_and_a_lost_range(channels):
    real = torch.rand(50, channels, 1, 1) - 0.5 + torch.randn(50, channels, 4, 6) / 10
    gaps, ratios = torch.tensor([-12.0, 0, 30])[:channels], torch.tensor([0.5, 1, 1.25])[:channels]
    centre = real.mean((0, 2, 3), keepdim=True)
    samples = (real - centre) * ratios[:, None, None] + centre + gaps[:, None, None] / 127.5
    for errors in colour_errors(samples, real), colour_errors(samples.mean((2, 3)), real):
        assert errors["mean_colour_gap"] == pytest.approx(gaps.tolist(), abs=1e-3)
        assert errors["colour_spread_ratio"] == pytest.approx(ratios.tolist(), abs=1e-4)
    flat, four_levels = torch.zeros(3, channels, 2, 2), torch.tensor([[-4.0], [0], [4]]).expand(3, channels) / 127.5
    assert colour_errors(flat, flat)["colour_spread_ratio"] == [1] * channels
    assert colour_errors(four_levels, flat)["colour_spread_ratio"] == pytest.approx([4] * channels)
    for wrong in real[:1], torch.zeros(3, 4, 2, 2):
        with pytest.raises(ValueError, match="Colours need"):
            colour_errors(wrong, real)


@pytest.fixture
def features(run, tmp_path):
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4, initializer_range=0.3
    )
    transformers.Dinov2Model(config).save_pretrained("features")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    (tmp_path / "features/preprocessor_config.json").write_text(json.dumps(processor))


def test_evaluate_tells_a_trained_model_from_a_random_one(run, features, tmp_path):
    colour_folder(tmp_path / "data", 40)
    run("train --train_data_dir data --max_train_steps 100 --output_dir trained --eval_batch_size 0 --model_size small")
    flags = "--feature_model features --num_inference_steps 8 --likelihood_images"
    good, bad = (json.loads(run(f"evaluate {model} {flags} 2")) for model in ("trained", "model --train_data_dir data"))
    assert good["samples"] == good["floor"]["samples"] == [40, 40]
    assert good["floor"]["frechet_distance"] < bad["frechet_distance"] > good["frechet_distance"]
    assert good["bits_per_dim"] < bad["bits_per_dim"] and good["training_loss"]["0.0"] < bad["validation_loss"]["0.0"]
    assert json.loads(run(f"evaluate trained {flags} 0"))["training_loss"] == good["training_loss"]


@pytest.mark.parametrize(("mode", "colour"), [("RGB", (200, 100, 0)), ("L", (70,))])
def test_evaluate_reports_colours_by_channel(run, features, mode, colour):
    pipe = tiny.ddpm()[0]
    channels = {"in_channels": len(colour), "out_channels": len(colour)}
    diffusers.DDPMPipeline(type(pipe.unet).from_config(pipe.unet.config, **channels), pipe.scheduler).save_pretrained(
        "m"
    )
    Path("data").mkdir()
    for number in range(8):
        Image.new(mode, (8, 8), colour).save(f"data/{number}.png")
    flags = "--num_images 4 --num_inference_steps 2"
    results = json.loads(
        run(f"evaluate m --train_data_dir data --feature_model features --likelihood_images 0 {flags}")
    )
    run(f"sample m --output out {flags}")
    means = np.array([np.atleast_3d(pixels(path)).mean((0, 1)) for path in Path("out").glob("*.png")])
    assert results["mean_colour_gap"] == pytest.approx(means.mean(0) - colour, abs=0.01)
    assert results["colour_spread_ratio"] == pytest.approx(means.std(0, ddof=1), abs=0.01)
    assert results["floor"]["mean_colour_gap"] == [0] * len(colour)


def test_sample_writes_a_grid_or_a_folder_whatever_the_batch_size(run):
    flags = "--solver ddim:eta=1 --grid karras --num_inference_steps 3 --num_images 3 --seed 4"
    run(f"sample model --output one {flags} --batch_size 1")
    run(f"sample model --output all {flags}")
    run(f"sample model --output new/grid.png {flags}")
    assert np.abs(pixels("one/00002.png") - pixels("all/00002.png")).max() <= 1
    assert np.array_equal(pixels("new/grid.png")[96::12, :96:12], pixels("all/00002.png"))


def test_tune_then_sample(run):
    # Clipped, a random network's samples are all saturated, and leave a fit nothing to gain.
    diffusers.DDPMScheduler(clip_sample=False, prediction_type="v_prediction").save_pretrained("model/scheduler")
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


def test_evaluate_uses_the_model_s_own_held_out_images(run, features, tmp_path, monkeypatch):
    colour_folder(tmp_path / "data/train", 50)
    trainer = Trainer(
        ds.TrainingSettings(train_data_dir="data", max_train_steps=1, eval_batch_size=0, output_dir="run")
    )
    folder = trainer.run().resolve()
    quick = {"feature_model": str(tmp_path / "features"), "num_inference_steps": 2, "likelihood_images": 0}
    with pytest.raises(ValueError, match="Nothing says what this model was trained on"):
        ds.evaluate("model", **quick)
    monkeypatch.chdir("model")

    def report(**settings):
        results = ds.evaluate(folder, ds.TrainingSettings(**settings), **quick)
        return results["real_images"], results["samples"][0], "validation_loss" in results

    held_out = real_images(ds.TrainingSettings(), folder).source
    assert {Path(r.name) for r in held_out} == {tmp_path / r.name for r in trainer.plan.data.validation}
    assert report() == report(train_data_dir="../data") == ("the held-out share of the training data", 4, True)
    assert report(train_data_dir=shutil.copytree("../data", "../copy")) == report()
    assert report(split="train") == ("the training images", 46, False)
    with pytest.raises(ValueError, match="its splits are: train"):
        report(split="test")
    (tmp_path / "data/train/red/0.png").unlink()
    with pytest.raises(ValueError, match="changed since training"):
        report()
    colour_folder(tmp_path / "data/Test", 3)
    assert report() == ("the test split", 3, True)


@pytest.mark.parametrize(
    ("classes", "typed", "position"),
    [(["3", "12", "7"], "7", 1), (["1", "2", "3"], "1", 0), (["a", "cafe\u0301"], "caf\xe9", 1), (["a", "b"], "1", 1)],
)
def test_a_class_is_found_by_its_name(run, classes, typed, position):
    for name in classes:
        Path("data", name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(f"data/{name}/0.png")
    run("train --train_data_dir data --class_conditional --max_train_steps 5 --output_dir run --eval_batch_size 0")
    run(f"sample run --class_labels {typed} --num_inference_steps 2 --output out")
    pipe = ds.LogSNRPipeline.from_pretrained("run")
    made = [pipe(1, torch.Generator().manual_seed(0), 2, class_labels=[at]).images[0] for at in range(len(classes))]
    assert [np.array_equal(pixels("out/00000.png"), image) for image in made] == [
        n == position for n in range(len(made))
    ]


def test_booleans_in_a_plugin_s_arguments():
    assert parse_spec("x:a=False,b=True,c=false,d=None")[1] == {"a": False, "b": True, "c": False, "d": None}


@pytest.mark.parametrize(
    "line",
    [
        "plot cosine --image photo.png --output ./photo.png --overwrite",
        "plot cosine --output photo.png",
        "sample model --output photo.png",
        "tune model --num_inference_steps 2 --output photo.png",
        "tune model --num_inference_steps 2 --output model/scheduler --overwrite_output_dir",
    ],
)
def test_inputs_and_other_people_s_files_are_never_written(run, tmp_path, line):
    Image.new("RGB", (8, 8)).save("photo.png")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(SystemExit) as ending:
        run(line)
    assert ending.value.code == 1 and before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize("line", ["plot cosine", "sample model --num_images 1 --num_inference_steps 2"])
def test_a_picture_replaces_its_own_kind_and_only_when_it_is_whole(run, monkeypatch, line):
    def fail(_, file, *arguments, **options):
        Path(file).write_bytes(b"half")
        raise OSError("No space left on device")

    Path("a.png").write_text("mine")
    run(f"{line} --output a.png --overwrite")
    run(f"{line} --output a.png")
    whole = Path("a.png").read_bytes()
    monkeypatch.setattr(Image.Image, "save", fail)
    with pytest.raises(SystemExit):
        run(f"{line} --output a.png")
    assert Path("a.png").read_bytes() == whole and not [*Path().glob(".unfinished*")]


def test_a_token_after_a_misspelt_flag_is_not_printed(run, capsys):
    with pytest.raises(SystemExit):
        run("train --hub-token hf_" + "x" * 34)
    assert "--hub-token hf_…" in capsys.readouterr().err
