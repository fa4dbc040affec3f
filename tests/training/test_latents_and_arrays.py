"""Folders of arrays, latents and transformers, from the command line."""

import json

import diffusers
import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from runs import COLOURS, assert_same_state, colour_folder
from test_training import crash, interrupt_at, mean_colours
from text_models import HALVING
from torch.nn.functional import avg_pool2d, interpolate

import diffusers_schedules as ds
from diffusers_schedules.cli import main
from diffusers_schedules.evaluation import evaluate
from diffusers_schedules.evaluation.loading import load_pipeline
from diffusers_schedules.training.codecs import LatentCodec

MEANS, SPREADS = np.array([300, -2, 0, 5, 1e4]), np.array([10, 0.01, 1, 2, 100])


def command(line):
    main(line.split())


def fields(folder, count=12, shape=(5, 4, 8)):
    folder.mkdir()
    for index in range(count):
        values = np.random.default_rng(index).normal(size=shape)
        np.save(folder / f"{index}.npy", (values.T * SPREADS + MEANS).T if shape[0] == 5 else values)
    return folder


def dit_config(folder, **changes):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 4, "in_channels": 4}
    diffusers.DiTTransformer2DModel(**sizes | changes).save_config(folder)
    return folder


@pytest.fixture
def vae(tmp_path, monkeypatch):
    """A random autoencoder loses the picture, so this one averages 2×2 blocks, and puts them on an odd scale."""

    def encode(self, pixels):
        means = avg_pool2d(torch.cat([pixels, pixels[:, :1]], 1), 2) * 30 + 100
        return torch.cat([means, torch.full_like(means, -2)], 1)

    def decode(self, latents, return_dict=True):
        return diffusers.models.autoencoders.vae.DecoderOutput(interpolate(latents[:, :3] - 100, scale_factor=2) / 30)

    monkeypatch.setattr(diffusers.AutoencoderKL, "_encode", encode)
    monkeypatch.setattr(diffusers.AutoencoderKL, "_decode", decode)
    diffusers.AutoencoderKL(**HALVING).save_pretrained(tmp_path / "vae")
    return tmp_path / "vae"


def test_arrays_come_back_in_their_units_from_every_command(tmp_path, capsys):
    run = tmp_path / "run"
    data, apart = fields(tmp_path / "data"), fields(tmp_path / "apart", 4)
    command(f"train --train_data_dir {data} --validation_data_dir {apart} --max_train_steps 2 --output_dir {run}")
    assert "validation loss" in capsys.readouterr().out and (run / "samples.png").exists()
    command(f"sample {run} --output {tmp_path}/made.npy")
    made = np.load(tmp_path / "made.npy")
    assert made.shape == (16, 5, 4, 8)
    assert (np.abs(made.mean((0, 2, 3)) - MEANS) < 0.3 * SPREADS).all()
    assert made.std((0, 2, 3)) == pytest.approx(SPREADS, rel=0.3)
    command(f"sample {run} --output {tmp_path}/each --num_images 2")
    assert np.load(tmp_path / "each/00001.npy") == pytest.approx(made[1], rel=1e-4, abs=1e-4)
    command(f"sample {run} --output {tmp_path}/made.png --num_images 1")
    command(f"tune {run} --num_inference_steps 3 --budget 100 --batch_size 2 --output_dir {tmp_path}/fit")
    command(f"sample {run} --scheduler {tmp_path}/fit --output {tmp_path}/tuned.npy")
    assert (np.abs(np.load(tmp_path / "tuned.npy").mean((0, 2, 3)) - MEANS) < 0.5 * SPREADS).all()
    command(f"compare {run} --num_inference_steps 2 --num_images 2 --reference_steps 6 --output {tmp_path}/c.png")
    results = ds.evaluate(run, num_images=2)
    assert results["real_images"] == "the validation split" and results["validation_loss"][0.0] < 2
    for name in ("made.npy", "data/0.npy"):
        with pytest.raises(SystemExit):
            command(f"sample {run} --output {tmp_path}/{name}")


class Planted:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (np.array([Planted()]), "Cannot read .*3.npy"),
        (np.full((5, 4, 8), np.nan), "3.npy holds NaN"),
        (np.zeros((5, 8, 4)), r"3.npy has shape \(5, 8, 4\)"),
        (np.array(["a"]), "real numbers"),
        (b"", "Cannot read .*3.npy"),
        (None, "Cannot read .*3.npy"),
    ],
    ids=["pickle", "nan", "shape", "text", "empty", "cut"],
)
def test_a_bad_array_is_named(tmp_path, odd, message):
    path = fields(tmp_path / "data") / "3.npy"
    if isinstance(odd, np.ndarray):
        np.save(path, odd)
    else:
        path.write_bytes(path.read_bytes()[:200] if odd is None else odd)
    with pytest.raises(ValueError, match=message):
        ds.train(train_data_dir=path.parent, output_dir=tmp_path / "run")


def test_array_shapes(tmp_path):
    def train(shape, **settings):
        data = fields(tmp_path / f"{shape}{len(settings)}", 3, shape)
        return ds.train(train_data_dir=data, output_dir=data / "run", max_train_steps=1, **settings)

    assert load_pipeline(train((8, 6)))(num_inference_steps=1).arrays.shape == (1, 1, 8, 6)
    for shape, settings, message in (
        ((8, 8, 3), {}, "channels last"),
        ((7,), {}, r"\(channels, height, width\)"),
        ((3, 4, 4), {"model_config_name_or_path": dit_config(tmp_path / "dit")}, "`in_channels` 4"),
        ((4, 4, 8), {"model_config_name_or_path": tmp_path / "dit"}, "only squares"),
        ((4, 4, 4), {"resolution": 8}, "not resized"),
    ):
        with pytest.raises(ValueError, match=message):
            train(shape, **settings)


def test_a_dit_learns_classes_on_latents_that_are_encoded_once(tmp_path, vae, monkeypatch):
    encoded, posterior = [], LatentCodec._posterior
    monkeypatch.setattr(LatentCodec, "_posterior", lambda self, x: encoded.append(len(x)) or posterior(self, x))
    run, flags = tmp_path / "run", f"--pretrained_vae_model_name_or_path {vae} --class_conditional"
    flags += f" --model_config_name_or_path {dit_config(tmp_path / 'dit')} --max_train_steps 100"
    command(f"train --train_data_dir {colour_folder(tmp_path / 'data')} {flags} --output_dir {run}")
    # One for its shape, and each for the scale, the spectrum and the cache.
    assert sum(encoded) == 1 + 3 * 14
    pipe = diffusers.DiffusionPipeline.from_pretrained(run)
    assert diffusers.DiffusionPipeline.from_pretrained(run, vae=pipe.vae).vae is pipe.vae
    images = pipe(class_labels=["blue", 1] * 3, guidance_scale=1.5).images
    assert images[0].size == (8, 8) and np.abs(mean_colours(images) - [*COLOURS.values()] * 3).max() < 40
    assert not any(str(tmp_path) in path.read_text() for path in run.glob("[!c]*/config.json"))

    command(f"sample {run} --class_labels red --guidance_scale 1 --output {tmp_path}/red.png")
    assert np.abs(mean_colours([Image.open(tmp_path / "red.png")]) - COLOURS["red"]).max() < 40
    command(f"tune {run} --class_labels red --num_inference_steps 3 --budget 100 --output_dir {tmp_path}/fit")
    command(f"compare {run} --num_inference_steps 2 --num_images 2 --reference_steps 6 --output {tmp_path}/c.png")
    monkeypatch.setattr(evaluate, "Features", lambda *_: lambda images: torch.tensor(mean_colours(images)) / 255)
    results = ds.evaluate(run, num_images=6)
    assert results["frechet_distance"] < 0.2 and results["training_loss"][0.0] < 0.5
    again = ds.train(
        train_data_dir=tmp_path / "data",
        pretrained_model_name_or_path=run,
        class_conditional=True,
        max_train_steps=1,
        output_dir=tmp_path / "again",
    )
    assert np.abs(mean_colours(load_pipeline(again)(class_labels=["red"]).images) - COLOURS["red"]).max() < 40


@pytest.mark.parametrize("scheduler", ["learned", "ve-geometric"])
def test_latents_resume_exactly(train, tmp_path, vae, monkeypatch, scheduler):
    diffusers.UNet2DModel(**tiny.UNET | {"sample_size": (2, 4)}, in_channels=4, out_channels=4).save_config(
        tmp_path / "unet"
    )
    settings = {"pretrained_vae_model_name_or_path": vae, "model_config_name_or_path": tmp_path / "unet"}
    settings |= {"scheduler": scheduler, "random_flip": True, "checkpointing_steps": 3}
    whole = train("whole", **settings)
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        interrupt_at(patch, 4, crash)
        train(**settings)
    assert_same_state(whole, train(**settings, resume_from_checkpoint="latest"))
    assert load_pipeline(whole)(num_inference_steps=2).images[0].size == (8, 4)


def test_a_new_run_does_not_read_the_last_one_s_cache(train, tmp_path, vae):
    train(pretrained_vae_model_name_or_path=vae)
    Image.new("RGB", (10, 8)).save(tmp_path / "data/red/0.png")
    settings = {"pretrained_vae_model_name_or_path": vae, "overwrite_output_dir": True}
    assert_same_state(train(**settings), train("fresh", **settings))


def test_a_dit_on_pixels_without_classes(train, tmp_path):
    folder = train(model_config_name_or_path=dit_config(tmp_path / "dit", in_channels=3, out_channels=6), resolution=8)
    assert json.loads((folder / "transformer/config.json").read_text())["sample_size"] == 8
    assert load_pipeline(folder)(2, num_inference_steps=2, output_type="np").images.shape == (2, 8, 8, 3)
