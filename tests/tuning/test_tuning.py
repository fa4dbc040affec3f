"""`tune` on whole pipelines."""

import copy
import re
import socket
import warnings
from pathlib import Path

import diffusers
import pytest
import tiny
import torch
from fits import DATA, SMALL, prepared, states
from oracles import GAUSSIAN, Mixture, loop, rms
from runs import python
from torch.testing import assert_close

import diffusers_schedules as ds
from diffusers_schedules.interop import prompts
from diffusers_schedules.tuning import fit, learner
from diffusers_schedules.tuning.costs import Costs


def attributes(pipe):
    return dict(vars(pipe)), dict(vars(tiny.denoiser_of(pipe)))


@pytest.mark.parametrize("name", ["ddpm", "ldm", "dit", "stable_diffusion", "controlnet", "sdxl", "sd3", "flux"])
def test_tuning_helps_on_new_noise_and_leaves_the_pipeline_alone(name, tmp_path):
    pipe, arguments, untuned = prepared(name)
    # diffusers adds attributes of its own to a model on its first call.
    pipe(**arguments, num_inference_steps=2, output_type="np")
    before, random_state = attributes(pipe), torch.get_rng_state()
    ds.tune(pipe, 3, **SMALL, **arguments).save_pretrained(tmp_path)
    assert attributes(pipe) == before and torch.equal(torch.get_rng_state(), random_state)
    tuned = ds.TunedScheduler.from_pretrained(tmp_path)
    truth, plain, fitted = states(pipe, arguments, (untuned, 60), (untuned, 3), (tuned, 3))
    assert rms(fitted - truth) < 0.6 * rms(plain - truth)
    assert tuned.report[3]["after"] < tuned.report[3]["before"]
    assert "3 steps" in repr(tuned) and len(repr(tuned)) < 300


@pytest.fixture(scope="module")
def tuned_for():
    torch.manual_seed(0)
    pipes = {name: prepared(name) for name in ("stable_diffusion", "flux")}
    enough = SMALL | {"budget": 400}
    configs = {name: ds.tune(pipe, 5, **enough, **arguments).config for name, (pipe, arguments, _) in pipes.items()}
    return lambda name: ds.TunedScheduler.from_config(configs[name])


@pytest.mark.parametrize(
    ("tuned_on", "name", "changed"),
    [
        ("stable_diffusion", "stable_diffusion", {"height": 16, "width": 8}),
        ("flux", "flux", {"height": 8, "width": 12}),
        ("stable_diffusion", "sd-img2img", {"strength": 0.8}),
        ("flux", "flux-img2img", {"strength": 0.8}),
        ("flux", "flux-img2img", {"strength": 0.6, "width": 12}),
    ],
)
def test_one_fit_serves_other_sizes_and_img2img(tuned_for, tuned_on, name, changed):
    pipe, arguments, untuned = prepared(name)
    calls = tiny.make_exact(pipe, DATA, untuned)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The tuned sampler")
        (fitted,) = states(pipe, arguments | changed, (tuned_for(tuned_on), 5))
    start, timesteps = calls[0][0][-2:], calls[0][1]
    calls.clear()
    (plain,) = states(pipe, arguments | changed, (untuned, 5))
    assert_close((calls[0][0][-2:], calls[0][1]), (start, timesteps))
    level = untuned.log_snr(timesteps.flatten()[0]).clamp(min=-24)
    truth = DATA.flow(start.double() / untuned.prediction.scales(level).a, (-level / 2).exp().item(), 1e-3)
    assert rms(fitted - truth) < 0.8 * rms(plain - truth)


@pytest.mark.parametrize(
    ("name", "changed", "steps", "reason"),
    [
        ("stable_diffusion", {}, 6, "none for 6"),
        ("stable_diffusion", {"height": 24, "width": 24}, 5, "does not suit"),
        ("stable_diffusion", {"timesteps": [900, 700, 500, 300, 100]}, 5, "timesteps"),
        ("stable_diffusion", {"eta": 1.0}, 5, "eta"),
        ("stable_diffusion", {"guidance_scale": 12.0}, 5, "guidance"),
        ("stable_diffusion", {"guidance_scale": 1.0}, 5, "guidance"),
        ("controlnet", {"control_guidance_end": 0.5}, 5, "switches"),
        ("flux", {"sigmas": [1.0, 0.9, 0.7, 0.4, 0.2]}, 5, "sigmas"),
        ("flux", {"height": 32, "width": 16}, 5, "does not suit"),
    ],
)
def test_where_a_fit_cannot_apply_the_untuned_solver_runs_and_the_user_is_told_once(
    tuned_for, name, changed, steps, reason
):
    (pipe, arguments, untuned), tuned = prepared(name), tuned_for(name.replace("controlnet", "stable_diffusion"))
    with pytest.warns(UserWarning, match=reason) as told:
        first, second, plain = states(pipe, arguments | changed, (tuned, steps), (tuned, steps), (untuned, steps))
    assert sum("tuned sampler" in str(warning.message) for warning in told) == 1
    assert_close((first, second), (plain, plain))


def test_img2img_is_fitted_to_runs_from_noised_pictures(monkeypatch):
    (pipe, arguments, untuned), references = prepared("stable_diffusion"), []
    part_way = fit.Surrogate.part_way
    monkeypatch.setattr(fit.Surrogate, "part_way", lambda *parts: references.append(parts[1]) or part_way(*parts))
    ds.tune(pipe, 3, **SMALL, **arguments)
    (pictures,) = states(pipe, arguments, (untuned, 24))
    assert len(references) == 2
    for reference in references:
        start, (a, b) = reference.samples[0], untuned.prediction.input_scales(reference.log_snr[0])
        assert rms(start) == pytest.approx(torch.hypot(a * rms(pictures), b).item(), rel=0.1)
        assert rms(reference.results - DATA.flow(start.double() / a, (b / a).item(), 1e-3)) < 0.04


@pytest.mark.parametrize("options", [{"use_karras_sigmas": True}, {"timestep_spacing": "leading"}])
def test_a_source_whose_last_step_is_at_the_clean_end_can_be_tuned(options):
    pipe, arguments, _ = prepared("stable_diffusion")
    pipe.scheduler = diffusers.EulerDiscreteScheduler(**tiny.SD_BETAS, **options)
    assert len(ds.tune(pipe, 3, **SMALL, **arguments).config.tuned["samplers"]["3"]["fits"]) == 2


def test_a_list_of_guidance_scales_gives_one_fit_for_their_range():
    (pipe, arguments, untuned), seen = prepared("stable_diffusion"), set()
    pipe.unet.register_forward_hook(lambda *_: seen.add(pipe.guidance_scale))
    tuned = ds.tune(pipe, 2, **SMALL | {"batch_size": 2}, **arguments, guidance_scale=[2.0, 12.0])
    assert seen == {2, 12}
    for scale in (1.0, 14.0):
        truth, plain, fitted = states(
            pipe, arguments | {"guidance_scale": scale}, (untuned, 24), (untuned, 2), (tuned, 2)
        )
        assert rms(fitted - truth) < 0.6 * rms(plain - truth)


def test_a_loop_that_copies_its_timesteps_keeps_them_and_gets_the_untuned_solver(tuned_for):
    tuned = tuned_for("stable_diffusion")
    untuned = ds.LogSNRScheduler.from_config(tuned.config)
    tuned.set_timesteps(5)
    timesteps, state = tuned.timesteps.tolist(), (noise := torch.randn(1, 7))
    with pytest.warns(UserWarning, match="does not suit"):
        for timestep in timesteps:
            state = tuned.step(GAUSSIAN.model(untuned)(state, timestep), timestep, state).prev_sample
    untuned.set_timesteps(timesteps=timesteps)
    assert_close(state, loop(untuned, GAUSSIAN.model(untuned), noise))


def test_a_lowered_first_call_still_falls_back_at_another_shape():
    pipe, _, untuned = prepared("ddpm", GAUSSIAN)
    tuned = ds.tune(pipe, 5, **SMALL)
    tuned.set_timesteps(5)
    assert tuned.timesteps[0] < 900
    pipe.unet.register_to_config(sample_size=16)
    with pytest.warns(UserWarning, match="does not suit"):
        assert_close(*states(pipe, {}, (tuned, 5), (untuned, 5)), atol=0.01, rtol=0)


def test_trials_in_real_runs_reject_bad_levels_within_the_stated_cost(monkeypatch, capsys):
    (pipe, arguments, _), counted = prepared("stable_diffusion"), []
    for name, value in {"MAX_UPDATES": 1, "TRIAL_UPDATES": 1, "DELAYS": ((0, -3.0), (0.5, 0.5), (5.0, 0))}.items():
        monkeypatch.setattr(fit, name, value)
    untried = ds.tune(pipe, 3, **SMALL, **arguments)
    pipe.unet.register_forward_hook(lambda module, args, output: counted.append(len(output[0]) // 2))
    tried = ds.tune(pipe, 3, budget=3000, batch_size=12, **arguments)
    assert sum(counted) <= int(re.search(r"up to (\S+) model", capsys.readouterr().out)[1].replace(",", "")) <= 3000
    before, after = (torch.tensor(s.config.tuned["samplers"]["3"]["fits"][0]["log_snr"]) for s in (untried, tried))
    assert (after - before)[0] == pytest.approx(0.5, abs=0.05) and 0.3 < (after - before)[-1] < 1


def test_plenty_of_tiles_get_wide_refiners_that_are_stored_whole(monkeypatch, tmp_path):
    pipe, arguments, untuned = prepared("ddpm")
    monkeypatch.setattr(fit, "PLENTY", 1)
    ds.tune(pipe, 2, **SMALL).save_pretrained(tmp_path)
    wide = ds.TunedScheduler.from_pretrained(tmp_path)
    truth, plain, fitted = states(pipe, arguments, (untuned, 24), (untuned, 2), (wide, 2))
    assert wide.config.tuned["samplers"]["2"]["fits"][0]["width"] == 32
    assert rms(fitted - truth) < 0.6 * rms(plain - truth)


def test_a_fit_that_does_not_help_is_dropped(monkeypatch):
    pipe, arguments, untuned = prepared("ddpm")
    solve = learner._least_squares
    monkeypatch.setattr(learner, "_least_squares", lambda *parts: (solve(*parts)[0] + 9, 0 * solve(*parts)[1]))
    tuned = ds.tune(pipe, 3, **SMALL)
    with pytest.warns(UserWarning, match="none for 3"):
        assert_close(*states(pipe, arguments, (tuned, 3), (untuned, 3)))
    assert tuned.report[3]["after"] == tuned.report[3]["before"]


def test_a_fit_ends_inside_the_clip_range():
    pipe, _ = tiny.ddpm()
    pipe.scheduler = diffusers.DDPMScheduler(100, beta_schedule="squaredcos_cap_v2")
    tiny.make_exact(pipe, Mixture((-0.9, 0.9), 0.3), ds.LogSNRScheduler.from_config(pipe.scheduler.config))
    (result,) = states(pipe, {}, (tuned := ds.tune(pipe, 3, **SMALL), 3))
    assert tuned.report[3]["after"] < tuned.report[3]["before"] and result.abs().max() == 1


def test_the_default_dtype_may_be_float64():
    torch.set_default_dtype(torch.float64)
    try:
        pipe, _, untuned = prepared("ddpm")
        truth, plain, fitted = states(pipe, {}, (untuned, 24), (untuned, 2), (ds.tune(pipe, 2, **SMALL), 2))
    finally:
        torch.set_default_dtype(torch.float32)
    assert fitted.dtype == torch.float64 and rms(fitted - truth) < 0.6 * rms(plain - truth)


def test_an_interrupted_run_leaves_the_pipeline_alone():
    pipe, _ = tiny.ddpm()

    def interrupt(*_):
        raise KeyboardInterrupt

    pipe.unet.register_forward_hook(interrupt)
    before = attributes(pipe)
    with pytest.raises(KeyboardInterrupt):
        ds.tune(pipe, 3, **SMALL)
    assert attributes(pipe) == before


def test_tuning_says_its_cost_first_and_keeps_to_it(capsys):
    (pipe, _), counted, said = tiny.ddpm(), [], []
    pipe.unet.conv_in.register_forward_hook(lambda module, args, output: counted.append(len(output)))
    pipe.unet.conv_in.register_forward_hook(lambda *_: said.append(capsys.readouterr().out))
    ds.tune(pipe, 3, budget=400, batch_size=4)
    alone = sum(counted)
    assert 300 < alone <= 400 and f"{alone} model calls" in said[1]
    ds.tune(pipe, [2, 3], **SMALL | {"budget": 400})
    assert sum(counted) - alone < 1.5 * alone


@pytest.mark.parametrize("steps", [1, 4, 8, 12, 20, 32])
def test_the_default_budget_follows_the_size(steps):
    flux, small = (Costs.within(None, [steps], 2, size, True).calls for size in (4096 * 64, 4 * 32 * 32))
    assert 2 * flux <= 1500 < small


def test_the_pipeline_sees_whole_runs_with_true_step_numbers():
    (pipe, arguments, _), runs, scales = prepared("controlnet"), [], []
    pipe.controlnet.register_forward_pre_hook(lambda _, a, k: scales.append(k["conditioning_scale"]), with_kwargs=True)

    def note(running, step, timestep, tensors):
        assert running is pipe
        runs.extend([[]] * (step == 0))
        runs[-1].append((pipe.num_timesteps, step, scales[-1]))
        return tensors

    ds.tune(pipe, 4, **SMALL, **arguments, control_guidance_end=0.5, callback_on_step_end=note)
    assert {run[0][0] for run in runs} == {4, 24}
    for run in runs:
        count = run[0][0]
        assert run == [(count, step, float(step < count / 2)) for step in range(count - 1)]


def test_prompts_are_encoded_once_and_the_pipeline_can_be_saved(tmp_path):
    pipe, encoded = tiny.text_to_image(tmp_path / "base"), []
    pipe.text_encoder.register_forward_pre_hook(lambda _, args: encoded.extend(map(tuple, args[0].tolist())))
    options = SMALL | {"budget": 300, "batch_size": 2, "prompt": list("abcdefgh"), "negative_prompt": "z"}
    pipe.scheduler = ds.tune(pipe, 3, **options)
    assert sorted(map(encoded.count, set(encoded))) == [1] * 8 + [8]
    pipe.save_pretrained(tmp_path / "tuned")
    again = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "tuned")
    assert again.scheduler.report == pipe.scheduler.report
    assert_close(*(tiny.final_state(p, {"prompt": "q"}, 3) for p in (pipe, again)))


def test_without_prompts_each_noise_gets_its_own_and_compare_gets_other_subjects(tmp_path):
    pipe, told = tiny.text_to_image(tmp_path / "base"), []
    encode = pipe.encode_prompt
    pipe.encode_prompt = lambda prompt, *rest, **options: told.append(prompt) or encode(prompt, *rest, **options)
    ds.tune(pipe, 3, **SMALL | {"budget": 300, "batch_size": 2}, negative_prompt="z")
    *fitted, _ = told
    told.clear()
    ds.compare(pipe, 3, stock=False, num_images=2, reference_steps=4, progress=False)
    subjects = [[prompts.PROMPTS.index(text) % len(prompts.SUBJECTS) for text in batch] for batch in (*fitted, told[0])]
    assert len({subject for batch in subjects for subject in batch}) == 2 * len(subjects) > 4
    pipe.text_encoder = None
    with pytest.raises(ValueError, match="Pass `prompt` or `prompt_embeds`"):
        ds.tune(pipe, 3)


def test_models_are_offloaded_after_every_run():
    (pipe, arguments, _), events = prepared("stable_diffusion"), []
    pipe.maybe_free_model_hooks = lambda: events.append("\n")
    pipe.unet.register_forward_hook(lambda *_: events.append("."))
    ds.tune(pipe, 3, **SMALL, **arguments)
    assert events[-1] == "\n" and set(map(len, "".join(events).split())) == {1, 3, 4, 6, 24}


@pytest.mark.skipif(not hasattr(diffusers, "FirstBlockCacheConfig"), reason="needs a newer diffusers")
def test_a_cache_is_on_for_the_fit_and_off_for_its_references():
    (pipe, arguments, _), seen = prepared("flux"), set()
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(0.2))
    pipe.transformer.register_forward_hook(lambda model, *_: seen.add((pipe.num_timesteps, model.is_cache_enabled)))
    ds.tune(pipe, 3, **SMALL, **arguments)
    assert seen == {(1, False), (24, False), (6, False), (4, False), (3, True)} and pipe.transformer.is_cache_enabled


def wan():
    transformer = diffusers.WanTransformer3DModel(
        (1, 2, 2), 2, 12, in_channels=4, out_channels=4, text_dim=16, freq_dim=16, ffn_dim=16, num_layers=1
    )
    vae = diffusers.AutoencoderKLWan(3, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    second = {"transformer_2": copy.deepcopy(transformer), "boundary_ratio": 0.7}
    pipe = diffusers.WanPipeline(None, None, vae=vae, scheduler=scheduler, transformer=transformer, **second)
    return pipe, tiny.text(prompt_embeds=(3, 16)) | {"height": 32, "width": 48, "num_frames": 5, "guidance_scale": 1.0}


def svd():
    unet = diffusers.UNetSpatioTemporalConditionModel(
        sample_size=8,
        down_block_types=("CrossAttnDownBlockSpatioTemporal",),
        up_block_types=("CrossAttnUpBlockSpatioTemporal",),
        block_out_channels=(32,),
        layers_per_block=1,
        num_attention_heads=2,
        cross_attention_dim=16,
        projection_class_embeddings_input_dim=6,
        addition_time_embed_dim=2,
    )
    sigmas = {"sigma_min": 0.002, "sigma_max": 700.0, "use_karras_sigmas": True, "timestep_type": "continuous"}
    scheduler = diffusers.EulerDiscreteScheduler(**tiny.SD_BETAS, **sigmas, prediction_type="v_prediction")
    vae = diffusers.AutoencoderKLTemporalDecoder(block_out_channels=(32,))
    pipe = diffusers.StableVideoDiffusionPipeline(vae, None, unet, scheduler, None)
    pipe._encode_image = lambda image, *_: torch.zeros(len(image), 1, 16)
    return pipe, {"image": torch.rand(2, 3, 8, 8), "height": 8, "width": 8, "num_frames": 2, "max_guidance_scale": 1.0}


@pytest.mark.skipif(not hasattr(diffusers, "Wan22Blocks"), reason="needs a newer diffusers")
@pytest.mark.parametrize("build", [wan, svd])
def test_videos_get_bands_and_refiners_through_every_denoiser(build):
    (pipe, arguments), used = build(), set()
    exact = DATA.model(ds.LogSNRScheduler.from_config(pipe.scheduler.config))

    def answer(model, args, kwargs, output):
        used.add(model)
        sample, timesteps = args or (kwargs["hidden_states"], kwargs["timestep"])
        return (exact(sample[:, :, :4] if args else sample, timesteps),)

    models = {part for name, part in pipe.components.items() if name.startswith(("unet", "transformer"))}
    for model in models:
        model.register_forward_hook(answer, with_kwargs=True)
    tuned = ds.tune(pipe, 3, **SMALL | {"budget": 110, "batch_size": 2}, **arguments)
    assert used == models and tuned.report[3]["after"] < 0.6 * tuned.report[3]["before"]
    assert tuned.config.tuned["side"] in (6, 8) and tuned.config.tuned["samplers"]["3"]["fits"][0]["refiners"]


def test_two_processes_share_the_runs_and_get_the_same_scheduler():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}".split()
    script = Path(__file__).with_name("two_processes.py")
    run = python("-m", "accelerate.commands.launch", *launch, script, ACCELERATE_USE_CPU="true")
    assert run.stdout.count("shared and alike") == 2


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


@pytest.mark.skipif(not hasattr(diffusers, "StableDiffusionXLModularPipeline"), reason="needs a newer diffusers")
def test_a_modular_pipeline_is_refused_by_name():
    with pytest.raises(ValueError, match="cannot drive a StableDiffusionXLModularPipeline"):
        ds.tune(diffusers.StableDiffusionXLModularPipeline())


@pytest.mark.parametrize("name", ["ddpm", "sd3"])
def test_one_and_two_steps(name):
    pipe, arguments, _ = prepared(name)
    with torch.inference_mode():
        report = ds.tune(pipe, [1, 2], **SMALL, **arguments).report
    assert all(report[count]["after"] < report[count]["before"] / 2 for count in (1, 2))
