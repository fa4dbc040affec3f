import json
import math
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from oracles import GAUSSIAN, four_schedulers, loop
from torch.testing import assert_close

import diffusers_schedules as ds

CLASSES = [ds.LogSNRScheduler, ds.ShiftedCosineScheduler, ds.VEGeometricScheduler, ds.LearnedScheduler]
SD = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
BETA_SOURCES = [
    diffusers.DDPMScheduler(beta_schedule="sigmoid"),
    diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2", num_train_timesteps=200),
    diffusers.DDIMScheduler(**SD, rescale_betas_zero_snr=True, prediction_type="v_prediction"),
    diffusers.DDIMScheduler(1000, 0.001, 0.03),
    diffusers.PNDMScheduler(**SD),
    diffusers.HeunDiscreteScheduler(),
    diffusers.EulerDiscreteScheduler(**SD, use_karras_sigmas=True),
    diffusers.DPMSolverMultistepScheduler(trained_betas=np.linspace(0.001, 0.01, 1000), prediction_type="sample"),
    diffusers.UniPCMultistepScheduler(),
    diffusers.DEISMultistepScheduler(),
]


def reloaded(scheduler, folder):
    scheduler.save_pretrained(folder)
    return type(scheduler).from_pretrained(folder)


@pytest.mark.parametrize("scheduler_class", CLASSES)
@pytest.mark.parametrize("source", BETA_SOURCES, ids=lambda source: type(source).__name__)
def test_import_keeps_the_clock_and_swapping_back_works(source, scheduler_class, tmp_path):
    ours = reloaded(scheduler_class.from_config(source.config), tmp_path)
    timesteps = torch.arange(source.config.num_train_timesteps)
    assert_close(ours.log_snr(timesteps).sigmoid().float(), source.alphas_cumprod, atol=1e-6, rtol=1e-3)
    assert ours.config.prediction_type == source.config.prediction_type
    assert torch.equal(type(source).from_config(ours.config).alphas_cumprod, source.alphas_cumprod)
    ours.set_timesteps(10)
    assert ours.log_snr(ours.timesteps[0]) < max(-10.1, ours.log_snr(timesteps[-1]) + 1e-3)
    drawn = ours.sample_timesteps(100)
    assert drawn.min() >= 0 and drawn.max() <= timesteps[-1]


@pytest.mark.parametrize("scheduler_class", CLASSES)
@pytest.mark.parametrize(
    "source",
    [
        diffusers.EulerDiscreteScheduler(**SD, use_karras_sigmas=True),
        diffusers.EulerDiscreteScheduler(
            use_karras_sigmas=True,
            timestep_type="continuous",
            prediction_type="v_prediction",
            sigma_min=0.002,
            sigma_max=700,
        ),
        diffusers.EDMEulerScheduler(sigma_max=120.0, sigma_data=0.7),
        diffusers.EDMDPMSolverMultistepScheduler(),
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        diffusers.FlowMatchHeunDiscreteScheduler(shift=2.0),
    ],
    ids=["karras", "continuous", "edm", "edm-dpm", "flow", "flow-heun"],
)
def test_import_keeps_the_level_of_each_timestep(source, scheduler_class, tmp_path):
    ours = reloaded(scheduler_class.from_config(source.config), tmp_path)
    source.set_timesteps(12)
    ours.set_timesteps(timesteps=source.timesteps.unique().flip(0))
    assert_close(ours.sigmas, source.sigmas.unique().flip(0), rtol=1e-3, atol=1e-6)
    result = loop(ours, GAUSSIAN.model(ours), noise := torch.randn(1, 20), 60)
    assert_close(result, 0.5 * noise, atol=0.02, rtol=0)


def test_flow_keys_of_dpm_solver_are_imported():
    source = diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, flow_shift=3.0, prediction_type="flow_prediction")
    ours = ds.LogSNRScheduler.from_config(source.config, grid="schedule")
    ours.set_timesteps(2)
    assert ours.timesteps.tolist() == pytest.approx([1000, 750], abs=1)
    assert ours.log_snr(500) == pytest.approx(0)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (diffusers.VQDiffusionScheduler(10), "VQDiffusion"),
        (diffusers.AmusedScheduler(3), "Amused"),
        (diffusers.CMStochasticIterativeScheduler(), "CMStochastic"),
        (diffusers.SCMScheduler(), "SCM"),
        (diffusers.DDIMInverseScheduler(), "DDIMInverse"),
        (diffusers.IPNDMScheduler(), "IPNDM"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(source, name):
    for config in (dict(source.config), json.loads(source.to_json_string())):
        with pytest.raises(ValueError, match=name):
            ds.LogSNRScheduler.from_config(config)


@pytest.mark.parametrize("scheduler_class", CLASSES)
def test_swapping_between_our_classes_keeps_what_the_network_is_told(scheduler_class):
    images, noise, timesteps = torch.randn(3, 4), torch.randn(3, 4), torch.tensor([0.0, 412.3, 999.0])
    for source in [*four_schedulers(), ds.ShiftedCosineScheduler(256, prediction_type="sample")]:
        for options in ({}, {"resolution": 128}):
            swapped = scheduler_class.from_config(source.config, **options)
            for method in ("add_noise", "training_target"):
                assert_close(*(getattr(s, method)(images, noise, timesteps) for s in (swapped, source)))


def test_positional_arguments_and_defaults_survive(tmp_path):
    for scheduler in (
        ds.ShiftedCosineScheduler(256, 32),
        ds.VEGeometricScheduler(0.02, 30),
        ds.LogSNRScheduler("laplace"),
    ):
        for twin in (type(scheduler).from_config(scheduler.config), reloaded(scheduler, tmp_path)):
            assert twin.schedule == scheduler.schedule
            assert twin.to_json_string() == scheduler.to_json_string()


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_trained_betas_in_any_form(form, tmp_path):
    scheduler = reloaded(ds.LogSNRScheduler(trained_betas=form([0.1, 0.3])), tmp_path)
    assert scheduler.alphas_cumprod.tolist() == pytest.approx([0.9, 0.63])


def test_learned_values_are_always_in_the_config(tmp_path):
    scheduler = ds.LearnedScheduler()
    for parameter in ds.DiffusionLoss(scheduler).parameters():
        parameter.data.normal_()
    t = torch.linspace(0, 1, 9)
    for twin in (reloaded(scheduler, tmp_path), ds.LearnedScheduler.from_config(scheduler.config)):
        assert torch.equal(twin.schedule.log_snr(t), scheduler.schedule.log_snr(t))
    assert [path.name for path in tmp_path.iterdir()] == ["scheduler_config.json"]
    plain = ds.LogSNRScheduler.from_config(scheduler.config)
    assert ds.LearnedScheduler.from_config(plain.config).span()[:2] == pytest.approx(scheduler.span()[:2], abs=1e-4)


@pytest.mark.parametrize(
    "stock_class", [diffusers.DDIMScheduler, diffusers.EulerDiscreteScheduler, diffusers.PNDMScheduler]
)
def test_stock_classes_never_fall_back_to_other_betas(stock_class):
    flow = ds.LogSNRScheduler.from_config(diffusers.FlowMatchEulerDiscreteScheduler().config)
    for scheduler in (*four_schedulers(), flow):
        with pytest.raises(NotImplementedError, match="to_diffusers"):
            stock_class.from_config(scheduler.config)


@pytest.mark.parametrize(
    "stock_class", [diffusers.DDIMScheduler, diffusers.DDPMScheduler, diffusers.UniPCMultistepScheduler]
)
@pytest.mark.parametrize("zero", [False, True])
def test_export_keeps_the_curve(stock_class, zero):
    ours = ds.ShiftedCosineScheduler(256, rescale_betas_zero_snr=zero)
    stock = ours.to_diffusers(stock_class)
    assert_close(
        torch.logit(stock.alphas_cumprod.double())[20:-20], ours.log_snr(torch.arange(20, 980)), atol=2e-3, rtol=0
    )
    assert stock.config.prediction_type == "v_prediction" and not stock.config.get("clip_sample")


def test_export_of_other_processes():
    for source in (diffusers.EDMEulerScheduler(sigma_max=30.0), diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)):
        ours = ds.LogSNRScheduler.from_config(source.config)
        assert_close(ours.to_diffusers(type(source)).sigmas, source.sigmas)
        with pytest.raises(ValueError, match="Cannot export to DDIMScheduler"):
            ours.to_diffusers(diffusers.DDIMScheduler)
    with pytest.raises(ValueError, match="no stock class"):
        ds.VEGeometricScheduler().to_diffusers(diffusers.EDMEulerScheduler)


def test_keywords_are_checked_and_win():
    config = diffusers.DPMSolverMultistepScheduler().config
    with pytest.raises(ValueError, match="Did you mean 'solver'"):
        ds.LogSNRScheduler.from_config(config, slover="ddim")
    with pytest.raises(ValueError, match="no effect"):
        ds.LogSNRScheduler.from_config(config, use_karras_sigmas=True)
    with pytest.raises(ValueError, match="upgrade"):
        ds.LogSNRScheduler.from_config({**ds.LogSNRScheduler().config, "format_version": 99})
    scheduler = ds.LogSNRScheduler.from_config(config, prediction_type="v_prediction", rescale_betas_zero_snr=True)
    assert scheduler.log_snr(999) == -math.inf
    scheduler.register_to_config(prediction_type="sample")
    assert scheduler.prediction.prediction_type == "sample"


def test_a_config_cannot_name_code():
    with pytest.raises(ds.PluginError, match="Unknown solver"):
        ds.LogSNRScheduler.from_config({**ds.LogSNRScheduler().config, "solver": "os:getcwd"})


def test_noising_matches_diffusers_and_keeps_small_noise_in_bf16():
    stock = diffusers.DDPMScheduler(**SD)
    ours, (images, noise), timesteps = (
        ds.LogSNRScheduler.from_config(stock.config),
        torch.randn(2, 3, 5),
        torch.tensor([0, 500, 999]),
    )
    assert_close(ours.add_noise(images, noise, timesteps), stock.add_noise(images, noise, timesteps))
    assert_close(ours.get_velocity(images, noise, timesteps), stock.get_velocity(images, noise, timesteps))
    zero = torch.zeros(1, 1, dtype=torch.bfloat16)
    assert ours.add_noise(zero, zero + 1, torch.tensor([0])).item() == pytest.approx(0.02915, rel=0.005)


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parents[1].glob("stored/*/*.json")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_configs_of_released_formats_give_the_same_samples(path):
    stored = json.loads(path.read_text())
    scheduler = getattr(ds, stored["config"]["_class_name"]).from_config(stored["config"])
    noise = torch.linspace(-2, 2, 16).view(1, 1, 4, 4)
    assert scheduler.schedule.log_snr([0.2, 0.7]).tolist() == pytest.approx(stored["log_snr"])
    result = loop(scheduler, lambda x, t: x * torch.cos(t / 1000), noise, 3)
    assert result.flatten().tolist() == pytest.approx(stored["result"], rel=1e-3, abs=1e-3)
