import json
import math

import diffusers
import numpy as np
import pytest
import torch
from runs import COLOURS, assert_same_run
from torch.nn.functional import interpolate

import diffusers_schedules as ds
from diffusers_schedules import plugins
from diffusers_schedules.training.scales import colour_share, spectral_shift
from diffusers_schedules.training.specs import plugin_spec


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def recipe_of(folder):
    return json.loads((folder / "training_config.json").read_text())


def test_the_shift_follows_redundancy_and_scale_but_not_size():
    assert [spectral_shift(noise(200, *shape)) for shape in [(2,), (4, 64, 64), (2, 500), (3, 4, 8, 8)]] == [0] * 4
    small, large = (interpolate(noise(200, 3, 8, 8), side, mode="bicubic") for side in (64, 128))
    assert spectral_shift(small) < -1
    assert spectral_shift(large) - spectral_shift(small) == pytest.approx(-2 * math.log(2), abs=0.15)
    assert spectral_shift(small + 3 * noise(200, 3, 1, 1)) == spectral_shift(small)
    assert spectral_shift(interpolate(noise(200, 1, 8), 512, mode="linear")) < -1
    assert spectral_shift(0.01 * noise(200, 16)) == pytest.approx(2 * math.log(0.5 / 0.01), abs=0.15)


@pytest.mark.parametrize(
    "samples", [torch.zeros(4, 3, 8, 8), torch.ones(4, 2), noise(50, 3, 1, 1) + 0.01 * noise(50, 3, 8, 8)]
)
def test_plain_data_gets_no_shift(samples):
    assert spectral_shift(samples) == 0


def test_the_share_of_colour_that_classes_explain():
    classes = torch.arange(1000) % 2
    assert colour_share(noise(1000, 1, 1, 1) + 2 * classes.view(-1, 1, 1, 1), classes) == pytest.approx(0.5, abs=0.05)
    assert abs(colour_share(noise(1000, 3, 1, 1), torch.arange(1000) % 500)) < 0.1


@pytest.mark.parametrize("scheduler", ["shifted-cosine", "ve-geometric", "learned"])
def test_a_few_steps_already_give_the_datas_colours(train, scheduler):
    pipe = diffusers.DiffusionPipeline.from_pretrained(train(scheduler=scheduler))
    images = ds.sample(pipe.unet, pipe.scheduler, noise(200, 3, 8, 8)).value.numpy()
    distances = np.abs(127.5 * (images.mean((2, 3))[:, None] + 1) - [*COLOURS.values()]).max(2)
    assert np.median(distances.min(1)) < 25 and 0.35 < distances.argmin(1).mean() < 0.65


@pytest.mark.parametrize(
    ("settings", "baseline", "callback"),
    [
        ({}, True, "sigmoid:gamma=3,boost=5"),
        ({"log_snr_shift": -2 * math.log(4)}, True, "sigmoid:gamma=12,boost=5"),
        ({"log_snr_shift": 2.0}, True, "sigmoid:gamma=3,boost=5"),
        ({"snr_gamma": 2.0}, True, "min-snr"),
        ({"noise_sampler": "logit-normal"}, True, "min-snr"),
        ({"class_conditional": True}, False, "sigmoid:gamma=3,boost=5"),
        ({"prediction_type": "v_prediction"}, False, "min-snr"),
        ({"ddpm_beta_schedule": "linear"}, False, "min-snr"),
    ],
)
def test_what_is_chosen(train, settings, baseline, callback):
    folder = train(max_train_steps=1, **settings)
    scheduler = ds.LogSNRScheduler.from_pretrained(folder / "scheduler")
    assert (scheduler.prediction.baseline is not None, recipe_of(folder)["callback"]) == (baseline, callback)
    if not baseline:
        assert scheduler.to_diffusers(diffusers.DDIMScheduler).config.trained_betas


@pytest.mark.parametrize(("scheduler", "bounds"), [("shifted-cosine", {}), ("ve-geometric", {"sigma_max": 1e3})])
def test_a_shift_adds_noisy_draws_and_keeps_most_of_the_clean_ones(train, scheduler, bounds):
    def drawn(shift):
        folder = train(str(shift), scheduler=scheduler, log_snr_shift=shift, max_train_steps=1, **bounds)
        sampler = plugins.build("noise sampler", plugin_spec(recipe_of(folder)["noise_sampler"]))
        schedule = diffusers.DiffusionPipeline.from_pretrained(folder).scheduler.schedule
        return sampler.distribution(schedule).log_snr([0.95, 0.05])

    noisy, clean = drawn(-4.0) - drawn(0.0)
    assert noisy < -3 and abs(clean) < 0.7


def test_stable_targets_are_on_only_where_they_are_sound(train):
    assert recipe_of(train("usual", max_train_steps=1))["stable_targets"]
    bucketed = recipe_of(train("buckets", max_train_steps=1, aspect_ratio_buckets=True))
    assert (bucketed["stable_targets"], bucketed["callback"]) == (False, "sigmoid:gamma=3")
    for settings in ({"aspect_ratio_buckets": True}, {"callback": "variational-bound"}):
        with pytest.raises(ValueError, match="stable_targets"):
            train(stable_targets=True, **settings)


def test_fine_tuning_keeps_the_baseline_and_compare_gives_it_to_stock_schedulers(train):
    first = train("first")
    again = train("again", pretrained_model_name_or_path=str(first), model_size=None, max_train_steps=1)
    before, after = map(diffusers.DiffusionPipeline.from_pretrained, (first, again))
    assert after.scheduler.prediction.baseline == before.scheduler.prediction.baseline is not None
    with pytest.raises(ValueError, match="keeps the `baseline`"):
        train("not", pretrained_model_name_or_path=str(first), model_size=None, baseline=False)
    results = ds.compare(before, num_inference_steps=16, num_images=4, reference_steps=32, progress=False).results
    assert min(result.rmse for result in results if result.kind == "stock") < 0.05


def test_a_resumed_run_keeps_the_baseline_that_it_measured(train, monkeypatch):
    whole, stopped = train("whole", checkpointing_steps=3), train("stopped", checkpointing_steps=3)
    monkeypatch.setattr(ds.Baseline, "fit", None)
    train("stopped", checkpointing_steps=3, resume_from_checkpoint=str(stopped / "checkpoint-3"))
    assert_same_run(whole, stopped)


def test_the_learning_rate_holds_for_half_of_the_run(train):
    rates = np.genfromtxt(train(max_train_steps=9, lr_warmup_steps=1) / "history.csv", delimiter=",")[1:10, 2]
    assert rates / 0.006 == pytest.approx([1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


def test_two_shifts_are_one_too_many(train):
    with pytest.raises(ValueError, match="keep one"):
        train(base_resolution=16, log_snr_shift=-1.0)
