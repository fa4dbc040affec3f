import copy
import math
import warnings
from itertools import pairwise, product
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from oracles import GAUSSIAN, SOLVERS, Mixture, four_schedulers, loop, rms
from torch.testing import assert_close

import diffusers_schedules as ds

MIXTURE = Mixture()
GRIDS = ["auto", "schedule", "log-snr", "karras"]
SD = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}


@pytest.mark.parametrize(
    ("solver", "order"),
    [
        ("euler", 1),
        ("ddim", 1),
        ("heun", 2),
        ("dpm-solver++", 2),
        ("adams", 2),
        ({"name": "adams", "corrector": False}, 2),
        ({"name": "adams", "order": 3}, 3),
    ],
    ids=str,
)
def test_order_of_convergence(solver, order):
    scheduler, start = ds.VEGeometricScheduler(0.01, 80, solver=solver), torch.randn(1, 64).double()
    scale = {sigma: math.hypot(sigma, 0.5) for sigma in (80, 0.05)}
    truth, errors, counts = MIXTURE.flow(start * scale[80], 80, 0.05) / scale[0.05], [], [80, 160, 320]
    for count in counts:
        scheduler.set_timesteps(sigmas=np.geomspace(80, 0.05, count + 1))
        errors.append(rms(loop(scheduler, MIXTURE.model(scheduler), start) - truth))
    assert -np.polyfit(np.log(counts), np.log(errors), 1)[0] == pytest.approx(order, abs=0.35)


@pytest.mark.parametrize("kind", ["epsilon", "sample", "v_prediction", "flow_prediction", "edm"])
@pytest.mark.parametrize("schedule", ["linear", "cosine", "shifted-cosine", "geometric", "sigmoid", "edm", "flow"])
def test_everything_composes(schedule, kind):
    if (schedule, kind) == ("flow", "epsilon"):
        with pytest.raises(ValueError, match="v-prediction"):
            ds.LogSNRScheduler(schedule, prediction_type=kind)
        return
    noise, image = torch.randn(2, 50), Mixture(means=(0.3,), std=0.0)
    for solver, grid in product(SOLVERS, GRIDS):
        scheduler = ds.LogSNRScheduler(schedule, prediction_type=kind, solver=solver, grid=grid)
        result = loop(scheduler, image.model(scheduler), noise, 12)
        # One image's exact denoiser must give that image, with no grain left.
        assert_close(result, torch.full_like(result, 0.3), atol=1e-5, rtol=0, msg=f"{solver} on {grid}")


@pytest.mark.parametrize("solver", ["adams", "dpm-solver++", "ddim", "heun"])
@pytest.mark.parametrize("schedule", ["linear", "cosine", "geometric", "flow"])
def test_error_falls_with_more_steps(schedule, solver):
    scheduler, noise = ds.LogSNRScheduler(schedule, solver=solver), torch.randn(1, 64)
    truth, model = MIXTURE.endpoint(scheduler, noise), MIXTURE.model(scheduler)
    errors = [rms(loop(scheduler, model, noise, count) - truth) for count in (1, 10, 30, 100, 1000)]
    assert all(later < max(earlier, 3e-4) for earlier, later in pairwise(errors))
    assert errors[-1] < 3e-3


@pytest.mark.parametrize(("solver", "grid"), list(product(SOLVERS, GRIDS)))
def test_any_step_count_stays_in_range(solver, grid):
    scheduler = ds.LogSNRScheduler("cosine", solver=solver, grid=grid)
    for count in (1, 2, 3, 20, 999, 1000, 1500):
        scheduler.set_timesteps(count)
        assert len(scheduler.timesteps.unique()) == count
        assert len(scheduler.timesteps) == count * scheduler.order - (scheduler.order - 1)
        assert scheduler.timesteps.min() >= 0 and scheduler.timesteps.max() <= 999
        assert scheduler._runs.run.plan.table.isfinite().all()


@pytest.mark.parametrize("solver", ["ddpm", "sde-dpm-solver++", {"name": "ddim", "eta": 0.5}], ids=str)
@pytest.mark.parametrize("schedule", ["linear", "geometric", "flow"])
def test_sde_moments(schedule, solver):
    scheduler = ds.LogSNRScheduler(schedule, solver=solver)
    result = loop(scheduler, MIXTURE.model(scheduler), torch.randn(1, 10_000), 300)
    assert result.mean().item() == pytest.approx(0.05, abs=0.025)
    assert result.var().item() == pytest.approx(0.65**2 + 0.3**2, rel=0.04)


def test_ve_in_the_ddpm_pipeline_loop():
    scheduler, sample = ds.VEGeometricScheduler(), torch.randn(1, 20_000)
    scheduler.set_timesteps(1000)
    for timestep in scheduler.timesteps:
        sample = scheduler.step(GAUSSIAN.model(scheduler)(sample, timestep), timestep, sample).prev_sample
    assert sample.std().item() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction"])
@pytest.mark.parametrize(
    ("stock_class", "options", "solver", "arguments"),
    [
        (diffusers.DDIMScheduler, {"clip_sample": False}, "ddim", {}),
        (diffusers.DDIMScheduler, {"clip_sample": False}, "ddim", {"eta": 0.6}),
        (diffusers.DDPMScheduler, {"clip_sample": True}, "ddpm", {}),
        (diffusers.DDPMScheduler, {"thresholding": True, "sample_max_value": 1.5}, "ddpm", {}),
        (diffusers.DDPMScheduler, {"clip_sample": False, "variance_type": "fixed_large"}, "ddpm", {}),
        (diffusers.DDPMScheduler, {"clip_sample": False, "variance_type": "learned_range"}, "ddpm", {}),
        (diffusers.EulerDiscreteScheduler, {}, "euler", {}),
        (diffusers.HeunDiscreteScheduler, {}, "heun", {}),
        (diffusers.DPMSolverMultistepScheduler, {}, "dpm-solver++", {}),
        (diffusers.DPMSolverMultistepScheduler, {"algorithm_type": "sde-dpmsolver++"}, "sde-dpm-solver++", {}),
    ],
)
def test_matches_diffusers_step_for_step(stock_class, options, solver, arguments, kind):
    # Stock DDPM leaves noise in the image unless its last timestep is 0.
    spacing = "leading" if solver == "ddpm" else "trailing"
    stock = stock_class(**SD, timestep_spacing=spacing, prediction_type=kind, **options)
    ours = ds.LogSNRScheduler.from_config(stock.config, solver=solver)
    stock.set_timesteps(10)
    ours.set_timesteps(timesteps=stock.timesteps.unique().flip(0))
    noise, fed = torch.randn(2, 3, 8), []

    def model(sample, timestep):
        fed.append(sample)
        output = Mixture(std=0.6).model(ours)(sample, timestep)
        return torch.cat([output, sample.tanh()], 1) if "learned" in options.get("variance_type", "") else output

    results = []
    for scheduler in (stock, ours):
        seeded = {} if solver in ("heun", "euler") else {"generator": torch.Generator().manual_seed(1)}
        unit = scheduler.scale_model_input(torch.ones(1), scheduler.timesteps[0])
        results.append(loop(scheduler, model, noise / unit, **arguments, **seeded))
    assert_close(fed[: len(fed) // 2], fed[len(fed) // 2 :], atol=1e-4, rtol=1e-4)
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("stock", "arguments"),
    [
        (diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), {}),
        (diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True), {"mu": 0.8}),
        (diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.1), {"mu": 0.8}),
    ],
)
def test_matches_flow_euler(stock, arguments):
    ours, noise = ds.LogSNRScheduler.from_config(stock.config, solver="euler"), torch.randn(2, 9)
    for scheduler in (stock, ours):
        scheduler.set_timesteps(sigmas=np.linspace(1, 0.125, 8), **arguments)
    assert_close(ours.timesteps, stock.timesteps)
    assert_close(ours.sigmas, stock.sigmas)
    assert_close(loop(ours, MIXTURE.model(ours), noise), loop(stock, MIXTURE.model(ours), noise))


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction"])
def test_matches_edm_euler_with_an_arbitrary_network(kind):
    stock, noise = diffusers.EDMEulerScheduler(prediction_type=kind), torch.randn(2, 9)
    ours = ds.LogSNRScheduler.from_config(stock.config, solver="euler", grid="karras")
    results = [
        loop(s, lambda x, t: (x + t).sin(), noise * scale, 8) for s, scale in ((stock, math.hypot(80, 0.5)), (ours, 1))
    ]
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("solver", "grid"), list(product(SOLVERS, GRIDS)))
def test_epsilon_error_at_the_cosine_end_stays_bounded(solver, grid):
    scheduler = ds.LogSNRScheduler(beta_schedule="squaredcos_cap_v2", solver=solver, grid=grid)
    result = loop(scheduler, lambda x, t: GAUSSIAN.model(scheduler)(x, t) + 0.01, torch.randn(1, 500), 10)
    assert result.abs().max() < 6


def test_nothing_clips_latents():
    for stock, solver in product([diffusers.DDIMScheduler(**SD), diffusers.PNDMScheduler(**SD)], SOLVERS):
        scheduler = ds.LogSNRScheduler.from_config(stock.config, solver=solver)
        assert loop(scheduler, Mixture((3.0,), 0).model(scheduler), torch.randn(1, 1), 5) == pytest.approx(3, abs=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_runs_leave_no_state_and_each_image_has_its_own_generator(solver):
    def run(scheduler, seeds, shape, steps=6):
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        noise = torch.stack([torch.randn(shape, generator=generator) for generator in generators])
        return loop(scheduler, MIXTURE.model(scheduler), noise, steps, generator=generators)

    used = ds.LogSNRScheduler(solver=solver)
    run(used, [7], (2, 3, 4, 5))
    assert_close(run(used, [1, 2, 3], (5,), steps=None)[1:2], run(ds.LogSNRScheduler(solver=solver), [2], (5,)))


def test_step_honours_its_timestep_in_any_form_and_survives_a_copy():
    scheduler, sample = ds.LogSNRScheduler(), torch.randn(2, 5)
    model = MIXTURE.model(scheduler)
    scheduler.set_timesteps(8)
    scheduler.step(sample, scheduler.timesteps[0], sample)
    tail, results = scheduler.timesteps[3:], []
    for timesteps in (tail, tail.clone(), tail.tolist(), tail[:, None].repeat(1, 2)):
        state, twin = sample, copy.deepcopy(scheduler)
        for timestep in timesteps:
            state = twin.step(model(state, timestep), timestep, state).prev_sample
            twin = copy.deepcopy(twin)
        results.append(state)
    scheduler.set_timesteps(timesteps=tail)
    assert_close(results, [loop(scheduler, model, sample)] * 4)
    with pytest.raises(ValueError, match="not one of"):
        scheduler.step(sample, 123.0, sample)


def test_memory_does_not_grow_with_the_step_count():
    scheduler, sample, held = ds.LogSNRScheduler(), torch.randn(1, 4), []
    scheduler.set_timesteps(300)
    for timestep in scheduler.timesteps:
        scheduler.step(sample, timestep, sample)
        held.append(len(scheduler._runs.run.state.history))
    assert max(held) <= 3 and held[-1] == 0


@pytest.mark.parametrize("solver", ["adams", "heun"])
def test_a_denoising_step_compiles_without_a_graph_break(solver):
    torch._dynamo.reset()
    scheduler, noise = ds.LogSNRScheduler(solver=solver), torch.randn(2, 4)
    expected = loop(scheduler, lambda x, t: x.sin(), noise, 20)

    @torch.compile(fullgraph=True, backend="eager")
    def step(sample, timestep):
        return scheduler.step(sample.sin(), timestep, sample, return_dict=False)[0]

    scheduler.set_timesteps(20)
    for timestep in scheduler.timesteps:
        noise = step(noise, timestep)
    assert_close(noise, expected, atol=1e-4, rtol=1e-4)


def test_sampling_is_differentiable():
    scheduler, noise = ds.LogSNRScheduler(), torch.randn(1, 4, requires_grad=True)
    loop(scheduler, GAUSSIAN.model(scheduler), noise, 50).sum().backward()
    assert_close(noise.grad, torch.full((1, 4), 0.5), atol=2e-3, rtol=0)


@pytest.mark.parametrize("index", range(4))
def test_adaptive_error_follows_the_tolerance(index):
    scheduler, noise = four_schedulers()[index], torch.randn(3, 40).double()
    truth, calls = MIXTURE.endpoint(scheduler, noise), []
    for tolerance in (1e-2, 1e-4, 1e-6):
        result, report = ds.sample(MIXTURE.model(scheduler), scheduler, noise, tolerance=tolerance)
        assert report.converged and rms(result - truth) < 10 * tolerance
        calls.append(report.calls)
    assert calls == sorted(calls)


def test_adaptive_solver_keeps_to_its_budget_and_says_so():
    scheduler, noise, calls = ds.LogSNRScheduler("linear"), torch.randn(2, 30), []

    def model(sample, timesteps):
        calls.append(1)
        return MIXTURE.model(scheduler)(sample, timesteps)

    with pytest.warns(UserWarning, match="did not converge"):
        result, report = ds.sample(model, scheduler, noise, tolerance=1e-12, max_calls=50)
    assert len(calls) == report.calls <= 50 and not report.converged
    assert rms(result - MIXTURE.endpoint(scheduler, noise)) < 0.02


def test_adaptive_result_does_not_depend_on_the_batch():
    scheduler, noise = ds.LogSNRScheduler(), torch.randn(4, 6).double()
    together, alone = (
        ds.sample(MIXTURE.model(scheduler), scheduler, x, tolerance=1e-3).value for x in (noise, noise[2:3])
    )
    assert_close(together[2:3], alone)


@pytest.mark.parametrize("schedule", ["linear", "geometric", "flow"])
def test_inversion_and_likelihood(schedule):
    scheduler, images = ds.LogSNRScheduler(schedule), 0.5 * torch.randn(3, 2, 4).double()
    model = GAUSSIAN.model(scheduler)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        noise = ds.invert(model, scheduler, images, tolerance=1e-6).value
    assert_close(noise, images / 0.5, atol=5e-3, rtol=0)
    assert_close(ds.sample(model, scheduler, noise, tolerance=1e-6).value, images, atol=1e-4, rtol=0)
    exact = -torch.distributions.Normal(0, 0.5).log_prob(images).mean((1, 2)).float() / math.log(2)
    for exact_trace in (True, False):
        bits = ds.bits_per_dim(model, scheduler, images, levels=None, exact_trace=exact_trace).value
        assert_close(bits, exact, atol=3e-3, rtol=0)
    assert_close(ds.bits_per_dim(model, scheduler, images).value, exact + math.log2(127.5), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_inference_steps": 0},
        {"timesteps": [1, 5]},
        {"timesteps": [2000]},
        {"sigmas": [1e6, 0]},
        {"sigmas": [math.nan]},
    ],
    ids=str,
)
def test_bad_grids_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        ds.LogSNRScheduler().set_timesteps(**arguments)


def test_without_set_timesteps_every_training_timestep_is_a_step():
    scheduler, noise = ds.LogSNRScheduler(num_train_timesteps=200), torch.randn(1, 8)
    assert_close(loop(scheduler, GAUSSIAN.model(scheduler), noise), 0.5 * noise, atol=2e-3, rtol=0)


@pytest.mark.parametrize("steps", [5, 10, 20])
@pytest.mark.parametrize(
    "stock",
    [
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        diffusers.UniPCMultistepScheduler(**SD),
        diffusers.DPMSolverMultistepScheduler(**SD, use_karras_sigmas=True),
    ],
    ids=["flow", "unipc", "dpm-karras"],
)
def test_the_default_beats_stock_schedulers_on_clocks_that_it_was_not_chosen_on(stock, steps):
    ours, noise = ds.LogSNRScheduler.from_config(stock.config), torch.randn(1, 300)
    truth = MIXTURE.endpoint(ours, noise)
    errors = [rms(loop(scheduler, MIXTURE.model(ours), noise, steps) - truth) for scheduler in (ours, stock)]
    # Five steps are placed and damped for guidance, which this model has none of.
    assert errors[0] < (0.9 if steps == 5 else 0.7) * errors[1]


def test_a_network_may_return_any_object_with_a_sample():
    scheduler, noise = ds.LogSNRScheduler(), torch.randn(2, 3)
    wrapped = ds.sample(lambda x, t: SimpleNamespace(sample=x.sin()), scheduler, noise, 4).value
    assert_close(wrapped, ds.sample(lambda x, t: x.sin(), scheduler, noise, 4).value)


@pytest.mark.parametrize("prediction_type", ["edm", "score"])
def test_a_clip_that_never_binds_changes_nothing(prediction_type):
    noise = torch.randn(2, 3, 4, 4, dtype=torch.float64)
    free, clipped = (
        ds.sample(
            lambda x, _: -x.tanh() / 50, ds.VEGeometricScheduler(prediction_type=prediction_type, **clip), noise, 6
        )
        for clip in ({}, {"clip_sample": True, "clip_sample_range": 1e6})
    )
    torch.testing.assert_close(clipped.value, free.value)
