"""A run's state belongs to that run."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import diffusers
import pytest
import tiny
import torch
from oracles import GAUSSIAN, SOLVERS, Mixture, loop, rms
from scipy import stats
from torch.testing import assert_close

import diffusers_schedules as ds
from diffusers_schedules.solvers.noise import keyed_noise, keys_of

MIXTURE = Mixture()


@pytest.mark.parametrize("name", ["stable_diffusion", "sd-img2img", "flux"])
def test_two_threads_share_a_pipeline(name):
    pipe, arguments = tiny.PIPELINES[name]()
    pipe.scheduler, meeting = ds.LogSNRScheduler.from_config(pipe.scheduler.config), Barrier(2, timeout=60)
    pipe.set_progress_bar_config(disable=True)

    def take_turns(pipe, index, timestep, tensors):
        if index < 5:
            meeting.wait()
        return tensors

    def run(steps, callback=take_turns):
        call = {"generator": torch.Generator().manual_seed(steps), "callback_on_step_end": callback}
        return pipe(**arguments, **call, num_inference_steps=steps, output_type="latent").images

    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(run, (10, 25))), [run(steps, None) for steps in (10, 25)])


def test_another_thread_may_step_through_the_timesteps_that_were_set_last():
    scheduler, noise = ds.LogSNRScheduler(), torch.randn(2, 5)
    with ThreadPoolExecutor(1) as pool:
        for steps in (7, 3):
            scheduler.set_timesteps(steps)
            result = pool.submit(loop, scheduler, MIXTURE.model(scheduler), noise).result()
            assert_close(result, loop(scheduler, MIXTURE.model(scheduler), noise, steps))


def test_eta_does_not_outlast_the_loop_that_passed_it():
    scheduler, noise = ds.LogSNRScheduler(), torch.randn(2, 5)
    scheduler.set_timesteps(6)
    before, noisy, after = (loop(scheduler, MIXTURE.model(scheduler), noise, eta=eta) for eta in (0.0, 1.0, 0.0))
    assert torch.equal(before, after) and rms(noisy - before) > 0.1


def test_a_config_that_is_edited_after_set_timesteps_is_obeyed():
    scheduler, noise = ds.LogSNRScheduler(), torch.randn(2, 5)
    expected = loop(scheduler, MIXTURE.model(scheduler), noise, 6)
    scheduler.config.prediction_type = "sample"
    assert_close(loop(scheduler, MIXTURE.model(scheduler), noise), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_copy_carries_on_alone(clone):
    scheduler, sample = ds.LogSNRScheduler(), torch.randn(2, 5)
    model = MIXTURE.model(scheduler)
    expected = loop(scheduler, model, sample, 6)
    for timestep in scheduler.timesteps:
        twin, output = clone(scheduler), model(sample, timestep)
        results = [s.step(output, timestep, sample).prev_sample for s in (twin, scheduler)]
        assert_close(*results)
        sample = results[0]
    assert_close(sample, expected)


@pytest.mark.parametrize("name", ["sd3", "flux"])
def test_a_stochastic_solver_repeats_in_a_pipeline_that_passes_no_generator(name):
    pipe, arguments = tiny.PIPELINES[name]()
    pipe.scheduler = ds.LogSNRScheduler.from_config(pipe.scheduler.config, solver="sde-dpm-solver++")
    random_state = torch.get_rng_state()
    assert torch.equal(*(tiny.final_state(pipe, arguments, 5) for _ in range(2)))
    assert torch.equal(random_state, torch.get_rng_state())


def test_each_sample_has_noise_of_its_own():
    scheduler, noise = ds.LogSNRScheduler(solver="ddpm"), torch.randn(3, 7)
    together, alone = (loop(scheduler, MIXTURE.model(scheduler), x, 8) for x in (noise, noise[1:2]))
    assert_close(together[1:2], alone)


@pytest.mark.parametrize("shape", [(20_000, 1), (2, 10_000)])
def test_keyed_noise_is_normal_and_independent(shape):
    start = torch.randn(shape)
    first, second = (keyed_noise(keys_of(start), index, start).flatten() for index in (0, 1))
    assert stats.kstest(first, "norm").pvalue > 0.001
    others = torch.stack([first, second, first.roll(1), first.roll(10_000), start.flatten()])
    assert torch.corrcoef(others)[0, 1:].abs().max() < 0.03


def test_float64_as_the_default_dtype():
    scheduler, noise = ds.LogSNRScheduler(), torch.randn(2, 5)
    expected = loop(scheduler, MIXTURE.model(scheduler), noise, 9)
    torch.set_default_dtype(torch.float64)
    try:
        result = loop(ds.LogSNRScheduler(), MIXTURE.model(scheduler), noise, 9)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(result, expected)


def test_timesteps_that_the_user_sliced():
    scheduler, noise = ds.LogSNRScheduler(), torch.randn(2, 5)
    scheduler.set_timesteps(9)
    scheduler.timesteps = tail = scheduler.timesteps[3:]
    result = loop(scheduler, MIXTURE.model(scheduler), noise)
    scheduler.set_timesteps(timesteps=tail)
    assert len(tail) == 6
    assert_close(result, loop(scheduler, MIXTURE.model(scheduler), noise))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("schedule", ["linear", "geometric", "flow"])
def test_the_denoised_estimate(schedule, solver):
    scheduler, sample = ds.LogSNRScheduler(schedule, solver=solver), torch.randn(2, 5)
    scheduler.set_timesteps(6)
    timestep = scheduler.timesteps[3]
    expected = MIXTURE.denoise(sample, *scheduler.prediction.input_scales(scheduler.log_snr(timestep))).float()
    named, plain = (
        scheduler.step(MIXTURE.model(scheduler)(sample, timestep), timestep, sample, return_dict=as_dict)
        for as_dict in (True, False)
    )
    stepped, estimate = plain
    assert_close([named.pred_original_sample, named[1], plain[1], estimate], [expected] * 4, atol=1e-4, rtol=1e-4)
    assert_close([named.prev_sample, named[0], named["prev_sample"], plain[0]], [stepped] * 4)


def test_the_denoised_estimate_costs_nothing_unless_it_is_read(monkeypatch):
    monkeypatch.setattr("diffusers_schedules.solvers.stepping.denoised", None)
    scheduler, sample = ds.LogSNRScheduler(), torch.randn(2, 5)
    scheduler.set_timesteps(6)
    output = scheduler.step(sample, scheduler.timesteps[0], sample, return_dict=False)
    assert output[0].shape == sample.shape
    with pytest.raises(TypeError):
        output[1]


@pytest.mark.parametrize("steps", [2, 3, 4, 5])
@pytest.mark.parametrize("schedule", ["linear", "scaled-linear", "cosine", "geometric", "flow"])
def test_heun_in_few_steps_is_no_worse_than_euler(schedule, steps):
    noise, errors = torch.randn(1, 200), []
    for solver in ("heun", "euler"):
        scheduler = ds.LogSNRScheduler(schedule, solver=solver)
        errors.append(rms(loop(scheduler, MIXTURE.model(scheduler), noise, steps) - MIXTURE.endpoint(scheduler, noise)))
    assert errors[0] <= errors[1] + 1e-4


def test_a_network_that_looks_its_timesteps_up():
    unet = diffusers.UNet2DModel(**tiny.UNET, time_embedding_type="learned", num_train_timesteps=1000)
    scheduler = ds.LogSNRScheduler.from_config(diffusers.DDPMScheduler().config)
    for pipe in (diffusers.DDPMPipeline(unet, scheduler), ds.LogSNRPipeline(unet, scheduler)):
        calls = tiny.make_exact(pipe, Mixture((0.3,), 0), scheduler)
        assert pipe(num_inference_steps=7, output_type="np").images == pytest.approx(0.65, abs=1e-4)
        assert calls
    whole = ds.LogSNRScheduler(discrete_time=True)
    assert ds.DiffusionLoss(whole)(unet, torch.zeros(2, 3, 8, 8)) > 0
    whole.set_timesteps(1000)
    assert whole.timesteps.tolist() == list(range(999, -1, -1))
    assert rms(loop(whole, GAUSSIAN.model(whole), noise := torch.randn(1, 9), 50) - 0.5 * noise) < 0.01
