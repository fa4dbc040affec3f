import json

import diffusers
import pytest
import tiny
import torch
from oracles import GAUSSIAN, Mixture, loop, rms
from torch.testing import assert_close

import diffusers_schedules as ds
from diffusers_schedules.tuning import refine
from diffusers_schedules.tuning.errors import rmse, visible_error
from diffusers_schedules.tuning.refiner import VIEWS, Refiner, part_sizes
from diffusers_schedules.tuning.sampler import term_counts
from diffusers_schedules.tuning.spectrum import Spectrum
from diffusers_schedules.tuning.stored import decode_refiner, encode, encode_refiner

SMALL = {"budget": 400, "batch_size": 4, "progress": False}


def prepared(name, data=GAUSSIAN):
    pipe, arguments = tiny.PIPELINES[name]()
    untuned = ds.LogSNRScheduler.from_config(pipe.scheduler.config)
    tiny.make_exact(pipe, data, untuned, blend=0.002)
    return pipe, {key: value for key, value in arguments.items() if key != "batch_size"}, untuned


def states(pipe, arguments, *runs):
    return [tiny.final_state(pipe, arguments, steps) for pipe.scheduler, steps in runs]


@pytest.mark.parametrize("name", tiny.FROM_NOISE)
def test_tuning_helps_on_new_noise_and_leaves_the_pipeline_alone(name, tmp_path):
    pipe, arguments, untuned = prepared(name, Mixture((-0.3, 0.4), 0.4))
    # diffusers adds attributes of its own to a model on its first call.
    pipe(**arguments, num_inference_steps=2, output_type="np")
    before = dict(vars(pipe)), dict(vars(tiny.denoiser_of(pipe))), torch.get_rng_state()
    ds.tune(pipe, 3, **SMALL, **arguments).save_pretrained(tmp_path)
    assert (vars(pipe), vars(tiny.denoiser_of(pipe))) == before[:2] and torch.equal(torch.get_rng_state(), before[2])
    tuned = ds.TunedScheduler.from_pretrained(tmp_path)
    truth, plain, fitted = states(pipe, arguments, (untuned, 60), (untuned, 3), (tuned, 3))
    assert rms(fitted - truth) < 0.6 * rms(plain - truth)
    assert tuned.report[3]["after"] < tuned.report[3]["before"]
    assert "3 steps" in repr(tuned) and len(repr(tuned)) < 300


@pytest.fixture(scope="module")
def tuned_sd():
    pipe, arguments, untuned = prepared("stable_diffusion")
    return pipe, arguments, untuned, ds.tune(pipe, [3, 5], **SMALL, **arguments)


def test_other_step_counts_and_shapes_get_the_untuned_solver(tuned_sd):
    pipe, arguments, untuned, tuned = tuned_sd
    assert_close(*states(pipe, arguments, (tuned, 4), (untuned, 4)))
    wide = arguments | {"height": 16, "width": 8}
    assert rms(torch.sub(*states(pipe, wide, (tuned, 5), (untuned, 5)))) < 0.03
    for steps in (3, 5):
        assert not torch.allclose(*states(pipe, arguments, (tuned, steps), (untuned, steps)), atol=1e-3)


def test_img2img_gets_the_untuned_solver(tuned_sd):
    pipe, arguments, untuned = prepared("sd-img2img")
    assert_close(*states(pipe, arguments, (tuned_sd[3], 5), (untuned, 5)))


def test_a_loop_that_copies_its_timesteps_keeps_them_and_gets_the_untuned_solver(tuned_sd):
    _, _, untuned, tuned = tuned_sd
    tuned.set_timesteps(5)
    timesteps, state = tuned.timesteps.tolist(), (noise := torch.randn(1, 7))
    for timestep in timesteps:
        state = tuned.step(GAUSSIAN.model(untuned)(state, timestep), timestep, state).prev_sample
    untuned.set_timesteps(timesteps=timesteps)
    assert_close(state, loop(untuned, GAUSSIAN.model(untuned), noise))


def test_flux_at_another_size_gets_the_untuned_solver():
    pipe, arguments, untuned = prepared("flux")
    tuned = ds.tune(pipe, 3, **SMALL, **arguments)
    assert_close(*states(pipe, arguments | {"height": 16}, (tuned, 3), (untuned, 3)))


def test_a_fit_that_does_not_help_is_dropped(monkeypatch):
    pipe, arguments, untuned = prepared("ddpm")
    monkeypatch.setattr(
        "diffusers_schedules.tuning.fit._least_squares",
        lambda spectrum, terms, _: torch.ones(len(terms), spectrum.band_count),
    )
    tuned = ds.tune(pipe, 3, **SMALL)
    assert_close(*states(pipe, arguments, (tuned, 3), (untuned, 3)))
    assert tuned.report[3]["after"] == tuned.report[3]["before"]


def test_an_interrupted_run_leaves_the_pipeline_alone():
    pipe, _ = tiny.ddpm()

    def interrupt(*_):
        raise KeyboardInterrupt

    pipe.unet.register_forward_hook(interrupt)
    before = dict(vars(pipe)), dict(vars(pipe.unet))
    with pytest.raises(KeyboardInterrupt):
        ds.tune(pipe, 3, **SMALL)
    assert (vars(pipe), vars(pipe.unet)) == before


def test_tuning_keeps_to_its_budget_and_shares_references():
    pipe, _ = tiny.ddpm()
    counted = []
    pipe.unet.conv_in.register_forward_hook(lambda module, args, output: counted.append(len(output)))
    ds.tune(pipe, 4, **SMALL | {"budget": 1000})
    alone = sum(counted)
    ds.tune(pipe, [3, 4], **SMALL | {"budget": 1000})
    assert 700 < alone <= 1050 and sum(counted) - alone < 1.7 * alone


@pytest.mark.parametrize("counts", [range(25, 33), range(refine.MAX_CALLS - 7, refine.MAX_CALLS + 1)])
def test_the_largest_tuned_scheduler_is_under_a_megabyte(counts):
    spectrum = Spectrum((channels := refine.MAX_CHANNELS, 128, 128), torch.device("cpu"))
    refiner = encode_refiner(Refiner(torch.rand(sum(part_sizes(channels))), torch.rand(VIEWS * channels + 1)))
    fits = {
        str(count): {
            "log_snr": [0.1] * count,
            "request": [],
            "gains": encode(torch.rand(sum(term_counts(count, count <= refine.MAX_CALLS)), spectrum.band_count)),
            "refiners": [refiner, refiner] * (count <= refine.MAX_CALLS),
        }
        for count in counts
    }
    tuned = {"shape": spectrum.shape, "mean": encode(spectrum.coarse(torch.rand(spectrum.shape))), "fits": fits}
    assert len(ds.TunedScheduler(tuned=tuned).to_json_string()) < 1_000_000


def test_a_faint_error_in_a_clean_area_counts_for_more_than_in_a_busy_one():
    torch.manual_seed(0)
    error, grain = torch.randn(4, 3, 16, 16) * (torch.arange(16) < 8), 0.2 * torch.randn(4, 3, 16, 8)
    in_busy, in_clean = (error + torch.nn.functional.pad(grain, sides) for sides in ((0, 8), (8, 0)))
    assert rmse(in_busy, 0) == pytest.approx(rmse(in_clean, 0), rel=0.02)
    plain, busy, clean = (visible_error(part, floor=1e-4) for part in (error, in_busy, in_clean))
    assert clean - plain > 10 * (busy - plain) > 0


def test_a_refiner_learns_a_nonlinear_rule_from_crops_and_is_stored_exactly():
    torch.manual_seed(0)
    views, fresh = torch.randn(2, 32, VIEWS, 8, 40)
    with torch.inference_mode():
        refiner = refine.train_refiner(views.clone(), views[:, :1] * (views[:, 1:2] > 0))
    truth = fresh[:, :1] * (fresh[:, 1:2] > 0)
    assert rms(refiner(fresh) - truth) < 0.7 * rms(fresh[:, :1] / 2 - truth)
    assert torch.equal(decode_refiner(encode_refiner(refiner), (1, 8, 40))(fresh), refiner(fresh))


def test_a_refiner_that_only_memorised_is_turned_off():
    torch.manual_seed(0)
    views = torch.randn(20, VIEWS, 8, 8)
    assert not refine.train_refiner(views, torch.randn(20, 1, 8, 8))(views).any()


def test_a_refiner_of_overflowed_states_can_still_be_stored_and_judged():
    views = torch.full((16, VIEWS, 4, 4), torch.nan)
    assert decode_refiner(encode_refiner(refine.train_refiner(views, views[:, :1])), (1, 4, 4)).scales.min() > 0


def test_a_refined_step_beats_every_linear_one_and_survives_saving(tmp_path):
    pipe, arguments, untuned = prepared("stable_diffusion", Mixture((-0.5, 0.5), 0.3))
    arguments |= {"height": 16, "width": 16}
    random_state, noise = torch.get_rng_state(), torch.randn(2, 4, 16, 16, generator=torch.Generator().manual_seed(1))
    ds.tune(pipe, 1, budget=2500, batch_size=16, progress=False, **arguments).save_pretrained(tmp_path)
    assert torch.equal(torch.get_rng_state(), random_state)
    tuned = ds.TunedScheduler.from_pretrained(tmp_path)
    truth, refined = states(pipe, arguments | {"latents": noise}, (untuned, 60), (tuned, 1))
    best_linear = noise * (noise * truth).sum() / noise.square().sum()
    assert rms(refined - truth) < 0.85 * rms(best_linear - truth)


def test_refiners_that_do_harm_are_dropped(monkeypatch):
    pipe, _, _ = prepared("ddpm")
    harmful = Refiner(torch.full([sum(part_sizes(3))], 0.01), torch.ones(3 * VIEWS + 1))
    monkeypatch.setattr("diffusers_schedules.tuning.fit.train_refiner", lambda *_: harmful)
    assert not ds.tune(pipe, 2, budget=1800, progress=False).config["tuned"]["fits"]["2"]["refiners"]


def test_a_damaged_config_is_refused(tuned_sd):
    config = json.loads(tuned_sd[3].to_json_string())
    config["tuned"]["fits"]["3"]["gains"] = config["tuned"]["fits"]["3"]["gains"][:-16]
    with pytest.raises(ValueError, match="damaged"):
        ds.TunedScheduler.from_config(config)


def test_text_prompts_and_a_saved_pipeline(tmp_path):
    pipe = tiny.text_to_image(tmp_path / "base")
    pipe.scheduler = ds.tune(pipe, 3, **SMALL, prompt=list("abcdefgh"), negative_prompt="z", guidance_scale=2.0)
    pipe.save_pretrained(tmp_path / "tuned")
    again = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "tuned")
    assert again.scheduler.report == pipe.scheduler.report
    assert_close(*(tiny.final_state(p, {"prompt": "q"}, 3) for p in (pipe, again)))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("dit", {}, "class_labels"),
        ("ddpm", {"promt": "a"}, "promt"),
        ("ddpm", {"num_inference_steps": 99}, "num_inference_steps"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        ds.tune(tiny.PIPELINES[name]()[0], **arguments, **SMALL)


def test_img2img_cannot_be_tuned():
    pipe, arguments, _ = prepared("sd-img2img")
    with pytest.raises(ValueError, match="pure noise"):
        ds.tune(pipe, 3, **SMALL, **arguments)


@pytest.mark.parametrize("name", ["ddpm", "sd3"])
def test_one_and_two_steps(name):
    pipe, arguments, _ = prepared(name)
    report = ds.tune(pipe, [1, 2], **SMALL, **arguments).report
    assert all(report[count]["after"] < report[count]["before"] / 2 for count in (1, 2))
