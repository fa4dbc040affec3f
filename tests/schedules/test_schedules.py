import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from torch.testing import assert_close

import diffusers_schedules as ds
from diffusers_schedules.schedules.learned import LearnedCurve
from diffusers_schedules.schedules.predictions import PREDICTION_TYPES
from diffusers_schedules.schedules.specs import build_schedule, spec_of

SCHEDULES = [
    ds.LinearSchedule(),
    ds.ScaledLinearSchedule(),
    ds.CosineSchedule(),
    ds.ShiftedCosineSchedule(256),
    ds.InterpolatedCosineSchedule(),
    ds.GeometricSchedule(),
    ds.SigmoidSchedule(),
    ds.LaplaceSchedule(),
    ds.EDMSchedule(),
    ds.FlowSchedule(),
    ds.BetaTable(np.linspace(0.01, 0.3, 17)),
    ds.Shifted(ds.LinearSchedule(), -1.5),
    ds.Stretched(ds.ShiftedCosineSchedule(), -4.0),
    ds.Stretched(ds.CosineSchedule(), 2.0),
    ds.ZeroTerminalSNR(ds.ScaledLinearSchedule()),
]
T = torch.linspace(0.013, 0.985, 40, dtype=torch.float64)
every_schedule = pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: type(schedule).__name__)


@every_schedule
def test_inverse_derivative_and_snr_agree_with_the_curve(schedule):
    schedule.check_monotone()
    assert_close(schedule.time(schedule.log_snr(T)), T, atol=1e-9, rtol=0)
    slope = (schedule.log_snr(T + 1e-7) - schedule.log_snr(T - 1e-7)) / 2e-7
    assert_close(schedule.derivative(T), slope, rtol=1e-5, atol=0)
    assert_close(schedule.snr(T).log(), schedule.log_snr(T))
    assert_close(schedule.time([-math.inf, math.inf]), torch.tensor([1.0, 0.0]).double(), atol=1e-7, rtol=0)


@every_schedule
def test_survives_its_spec(schedule):
    assert build_schedule(spec_of(schedule)) == schedule


@pytest.mark.parametrize("schedule", [s for s in SCHEDULES if math.isfinite(sum(s.log_snr_range))], ids=repr)
def test_betas_round_trip(schedule):
    steps = torch.linspace(0, 1, 50)
    assert_close(ds.BetaTable(schedule.betas(50)).log_snr(steps), schedule.log_snr(steps), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("schedule", "stock"),
    [
        (ds.LinearSchedule(), {}),
        (ds.ScaledLinearSchedule(), {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}),
        (ds.CosineSchedule(), {"beta_schedule": "squaredcos_cap_v2"}),
    ],
)
def test_discrete_betas_are_diffusers(schedule, stock):
    assert_close(schedule.betas(1000).float(), DDPMScheduler(**stock).betas)
    rescaled = ds.LogSNRScheduler(schedule, rescale_betas_zero_snr=True)
    assert_close(rescaled.alphas_cumprod, DDPMScheduler(**stock, rescale_betas_zero_snr=True).alphas_cumprod)


def test_published_values():
    linear = (1 - ds.LinearSchedule().betas(1000)).cumprod(0)
    assert linear[[259, 499, 999]].tolist() == pytest.approx([0.4976, 0.0786, 4.04e-5], rel=2e-3)
    assert ds.CosineSchedule().alpha_bar([0.26, 0.5]).tolist() == pytest.approx([0.8356, 0.4938], abs=1e-4)
    assert ds.ShiftedCosineSchedule(256, 64).alpha_bar(0.5) == pytest.approx(1 / 17)
    assert ds.ShiftedCosineSchedule((128, 512)).log_snr_range == pytest.approx((-17.7726, 12.2274), abs=1e-4)


def test_a_stretch_moves_the_noisy_end_wholly_and_the_middle_by_half():
    stretched = ds.Stretched(ds.ShiftedCosineSchedule(), -4.0)
    assert stretched.log_snr([1, 0.5, 0]).tolist() == pytest.approx([-19, -2, 15], abs=0.004)
    assert ds.ShiftedCosineScheduler(log_snr_shift=-4.0).schedule == stretched
    assert ds.ShiftedCosineScheduler(log_snr_shift=2.0).schedule.log_snr_range == pytest.approx((-13, 17))


def test_closed_forms():
    mixed = T * ds.ShiftedCosineSchedule(512, 32).log_snr(T) + (1 - T) * ds.ShiftedCosineSchedule(512, 256).log_snr(T)
    assert_close(ds.InterpolatedCosineSchedule().log_snr(T), mixed)
    start, end = torch.tensor([-3.0, 3.0]).double().sigmoid()
    assert_close(ds.SigmoidSchedule().alpha_bar(T), (end - (6 * T - 3).sigmoid()) / (end - start))
    laplace = -0.5 * torch.sign(0.5 - T) * torch.log(1 - 2 * (T - 0.5).abs())
    assert_close(ds.LaplaceSchedule().log_snr(T), laplace)
    assert_close(-ds.EDMSchedule().log_snr(T) / 2, -1.2 + 1.2 * torch.special.ndtri(T), atol=1e-3, rtol=0)
    assert_close((-ds.GeometricSchedule().log_snr(T) / 2).exp(), 0.01 * 5000**T)


def test_discrete_linear_approaches_the_continuous_curve():
    def gap(steps):
        chain = (1 - ds.LinearSchedule().betas(steps)).cumprod(0)
        return (chain - ds.LinearSchedule().alpha_bar(torch.arange(1, steps + 1) / steps)).abs().max().item()

    assert gap(1000) == pytest.approx(8.1e-4, rel=0.02)
    assert gap(10_000) == pytest.approx(gap(1000) / 10, rel=0.02)


@pytest.mark.parametrize(
    ("process", "schedule"),
    [
        (ds.VariancePreserving(), ds.LinearSchedule()),
        (ds.VariancePreserving(), ds.ShiftedCosineSchedule(128)),
        (ds.VarianceExploding(), ds.GeometricSchedule(0.1, 5)),
        (ds.Flow(), ds.FlowSchedule()),
    ],
)
def test_chain_and_sde_reach_the_closed_form_marginal(process, schedule):
    times = torch.linspace(0.05, 0.45, 401, dtype=torch.float64)
    log_snr, x0 = schedule.log_snr(times), torch.full((20_000,), 1.5)
    mean, deviation = process.marginal(x0, log_snr[0])
    chain = sde = mean + deviation * torch.randn_like(x0)
    kernel, coefficients = process.transition(log_snr[:-1], log_snr[1:]), process.drift_diffusion(schedule, times[:-1])
    for scale, spread, drift, diffusion in zip(*kernel, *coefficients):
        chain = scale * chain + spread * torch.randn_like(x0)
        sde = sde + drift * sde * 1e-3 + diffusion * 1e-3**0.5 * torch.randn_like(x0)
    mean, deviation = process.marginal(x0, log_snr[-1])
    for x in (chain, sde):
        assert x.mean().item() == pytest.approx(mean[0].item(), abs=0.025)
        assert x.std().item() == pytest.approx(deviation.item(), rel=0.02)


def test_vp_drift_is_minus_half_beta():
    drift, diffusion = ds.VariancePreserving().drift_diffusion(ds.LinearSchedule(), T)
    assert_close(drift, -(0.1 + 19.9 * T) / 2)
    assert_close(diffusion**2, 0.1 + 19.9 * T)


@pytest.mark.parametrize(
    "process", [("vp", ds.VariancePreserving()), ("ve", ds.VarianceExploding()), ("flow", ds.Flow())]
)
@pytest.mark.parametrize("kind", PREDICTION_TYPES)
def test_predictions_convert_to_and_from_x0_and_the_score(kind, process):
    prediction, log_snr = ds.Prediction(kind, process[0]), torch.linspace(-8, 8, 9).double()
    x0, noise = torch.randn(2, 9, 5).double()
    a, b = prediction.input_scales(log_snr[:, None])
    sample, output = a * x0 + b * noise, prediction.target(x0, noise, log_snr)
    score = -noise / process[1].alpha_sigma(log_snr[:, None])[1]
    assert_close(prediction.to_x0(output, sample, log_snr), x0)
    assert_close(prediction.from_x0(x0, sample, log_snr), output)
    assert_close(prediction.to_score(output, sample, log_snr), score)
    assert_close(prediction.from_score(score, sample, log_snr), output)


@pytest.mark.parametrize("scale", [0.1, 3, 1e4])
def test_learned_curve_is_monotone_for_any_parameters(scale):
    curve = LearnedCurve(ds.ShiftedCosineSchedule())
    for _ in range(10):
        for parameter in curve.parameters():
            parameter.data.normal_(std=scale)
        schedule = curve.schedule()
        schedule.check_monotone()
        assert schedule.log_snr_range == pytest.approx([end.item() for end in curve.ends()], abs=1e-4)
        assert_close(schedule.time(schedule.log_snr(T)), T, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: ds.VEGeometricScheduler(sigma_min=5, sigma_max=5), "sigma_min"),
        (lambda: ds.VEGeometricScheduler(sigma_max=math.nan), "sigma_max"),
        (lambda: ds.MinSNRCallback(gamma=0), "gamma"),
        (lambda: ds.BetaTable([0.1, 1.0]), "betas"),
        (lambda: ds.LogSNRScheduler(trained_betas=[0.0, 0.1]), "betas"),
        (lambda: ds.LogSNRScheduler(trained_betas=[0.1, math.nan]), "betas"),
        (lambda: ds.ShiftedCosineScheduler(resolution=-1), "resolution"),
        (lambda: ds.ShiftedCosineScheduler(resolutoin=64), "Did you mean 'resolution'"),
        (lambda: ds.LogSNRScheduler(prediction_type="v"), "prediction_type"),
        (lambda: ds.LogSNRScheduler({"name": "cosine", "ofset": 1}), "It takes offset"),
        (lambda: ds.LogSNRScheduler(rescale_betas_zero_snr=True, prediction_type="epsilon"), "v-prediction"),
        (lambda: ds.VEGeometricScheduler(rescale_betas_zero_snr=True), "variance-preserving"),
        (lambda: ds.LogSNRScheduler().log_snr([1000.5]), "timesteps"),
    ],
)
def test_bad_input_is_named(build, named):
    with pytest.raises(ValueError, match=named):
        build()


def test_non_monotone_curve_is_refused():
    @dataclass(frozen=True)
    class Wavy(ds.Schedule):
        def curve(self, t):
            return torch.cos(9 * t)

    with pytest.raises(ValueError, match="not monotone"):
        Wavy().check_monotone()
