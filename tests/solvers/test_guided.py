"""The default solver and grid of latent and flow models."""

import math

import diffusers
import numpy as np
import pytest
import tiny
import torch
from oracles import Mixture, loop, rms
from scipy.integrate import quad
from torch.testing import assert_close

import diffusers_schedules as ds
from diffusers_schedules.solvers.guided import DampedAdams
from diffusers_schedules.solvers.limiter import Limited, limit_table, limited_weights, split_column

SD = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
SOURCES = {
    "sd": diffusers.PNDMScheduler(**SD),
    "zero-snr": diffusers.DDIMScheduler(**SD, prediction_type="v_prediction", rescale_betas_zero_snr=True),
    "flow": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    "video": diffusers.FlowMatchEulerDiscreteScheduler(shift=17.0),
}


def test_the_means_are_those_of_the_integral():
    solver = DampedAdams()
    v, means, _ = solver._moments(np.array([-math.inf, -2.0, 1.0, math.inf]))
    inner = quad(solver._variable, math.exp(-1), math.exp(0.5))[0] / (math.exp(0.5) - math.exp(-1))
    assert [v[0], means[1], means[2], v[3]] == pytest.approx([1, inner, 0, 0])


def test_order_of_convergence():
    scheduler, data = ds.LogSNRScheduler.from_config(SOURCES["sd"].config), Mixture()
    start, errors, counts = torch.randn(1, 64).double(), [], [40, 80, 160]
    truth = data.flow(start * math.hypot(14, 1), 14, 0.05) / math.hypot(0.05, 1)
    for count in counts:
        scheduler.set_timesteps(sigmas=np.geomspace(14, 0.05, count + 1))
        errors.append(rms(loop(scheduler, data.model(scheduler), start) - truth))
    assert -np.polyfit(np.log(counts), np.log(errors), 1)[0] > 2.6


@pytest.mark.parametrize("name", SOURCES)
def test_any_step_count_gives_the_one_image_and_many_converge(name):
    scheduler, noise = ds.LogSNRScheduler.from_config(SOURCES[name].config, grid="auto"), torch.randn(1, 64)
    for count in (1, 2, 3, 5, 20, 1500):
        result = loop(scheduler, Mixture((0.3,), 0).model(scheduler), noise, count)
        assert_close(result, torch.full_like(result, 0.3), atol=1e-4, rtol=0)
    assert rms(loop(scheduler, Mixture().model(scheduler), noise, 300) - Mixture().endpoint(scheduler, noise)) < 3e-3


def test_flux_gets_the_default_grid_although_it_passes_sigmas():
    pipe, arguments = tiny.flux()
    pipe.scheduler = scheduler = ds.LogSNRScheduler.from_config(diffusers.FlowMatchEulerDiscreteScheduler().config)
    tiny.final_state(pipe, arguments, 10)
    in_pipeline = scheduler.timesteps
    scheduler.set_timesteps(10)
    assert_close(in_pipeline, scheduler.timesteps)
    scheduler.set_timesteps(sigmas=np.linspace(1, 0.1, 10))
    assert_close(scheduler.timesteps, torch.linspace(1000, 100, 10))


@pytest.mark.parametrize(("next_slope", "limit"), [(1.0, 1.0), (0.1, 0.4), (-1.0, 0.0)])
def test_a_trend_is_followed_while_it_holds(next_slope, limit):
    calls = [([1, 0], Limited(slope, [2, 0], [0, 3])) for slope in ([0, 0], [0.5, -0.5], [1, -1], [2, -2])]
    change, trend, entry = torch.randn(1, 2, 5), None, torch.randn(1, 2, 5)
    for column, size in zip(limit_table(calls), (0, 2, 0.125, 0.125 * next_slope / 2)):
        entry = entry + size * change
        trend, weights = limited_weights(split_column(column), (entry, entry), trend)
    assert [weight.item() for weight in weights] == pytest.approx([1 + 2 * limit, 3 * 0.5], abs=1e-3)


def test_the_limit_is_each_samples_own_and_compiles():
    torch._dynamo.reset()
    scheduler, noise = ds.LogSNRScheduler.from_config(SOURCES["sd"].config), torch.randn(3, 4, 70, 70)

    def swinging(sample, timestep):
        return sample.tanh() * (1 + 0.5 * torch.sin(timestep / 80 + 3 * sample[:, :1, :1, :1]))

    together = loop(scheduler, swinging, noise, 8)
    assert_close(together[1:2], loop(scheduler, swinging, noise[1:2], 8), atol=1e-4, rtol=1e-4)
    step = torch.compile(
        lambda x, t: scheduler.step(swinging(x, t), t, x, return_dict=False)[0], fullgraph=True, backend="eager"
    )
    scheduler.set_timesteps(8)
    for timestep in scheduler.timesteps:
        noise = step(noise, timestep)
    assert_close(noise, together, atol=1e-3, rtol=1e-3)
