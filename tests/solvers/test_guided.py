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
