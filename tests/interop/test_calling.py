"""Each way in which a pipeline calls its scheduler gives the stock scheduler's result, or a refusal."""

import json
import math

import callings
import diffusers
import pytest
import tiny
import torch
from oracles import GAUSSIAN, rms
from torch.testing import assert_close

import diffusers_schedules as ds


def swap(stock, **options):
    return ds.LogSNRScheduler.from_config(stock.config, **options)


def result(pipe, scheduler, arguments, steps):
    pipe.scheduler = scheduler
    call = {"output_type": "latent", "generator": torch.Generator().manual_seed(0)} | arguments
    return torch.as_tensor(pipe(**call, num_inference_steps=steps)[0])


def distance(name, steps, **extra):
    pipe, arguments = getattr(callings, name)()
    theirs, ours = (result(pipe, s, arguments | extra, steps) for s in (pipe.scheduler, swap(pipe.scheduler)))
    return rms(ours - theirs) / theirs.std().item()


FLOW_EULER = ["ltx_per_token", "cogview4", "mochi", "stable_audio_3", "ace_step"]
OTHERS = ["skyreels", "cosmos", "cosmos_predict2", "cogvideox_video_to_video", "chronoedit", "stable_audio"]


@pytest.mark.parametrize(
    "name", [*FLOW_EULER, *OTHERS, "latent_upscaler", "panorama", "diffedit", "kandinsky_img2img", "ddim"]
)
def test_many_steps_converge_to_the_stock_result(name):
    """Most of what is left is the error of the stock scheduler's first-order steps."""
    assert distance(name, 100 if name == "skyreels" else 200) < 0.03


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("name", [*FLOW_EULER, "latent_upscaler", "lcm", "lcm_img2img"])
def test_a_few_steps_are_those_of_the_stock_scheduler(name, steps):
    if (name, steps) in (("mochi", 1), ("ltx_per_token", 1)):
        pytest.skip("the pipeline has no such run")
    assert distance(name, steps) < 1e-3


def test_per_token_timesteps_refuse_a_solver_that_calls_twice_in_a_step():
    pipe, arguments = callings.ltx_per_token()
    with pytest.raises(ValueError, match="per_token_timesteps"):
        result(pipe, swap(pipe.scheduler, solver="heun"), arguments, 6)


def test_one_step_of_pixart_is_the_denoised_estimate():
    assert distance("pixart", 1, timesteps=[400]) < 1e-3


def test_a_prior_samples_the_distribution_that_the_stock_scheduler_does():
    pipe, arguments = callings.kandinsky_prior()
    theirs, ours = (result(pipe, s, arguments, 200) for s in (pipe.scheduler, swap(pipe.scheduler)))
    levels = torch.linspace(0.1, 0.9, 5)
    assert_close(ours.quantile(levels), theirs.quantile(levels), atol=0.06, rtol=0)


def test_a_prior_starts_where_the_source_starts_it():
    ours = swap(stock := diffusers.UnCLIPScheduler())
    for scheduler in (stock, ours):
        scheduler.set_timesteps(10)
    ours.set_begin_index(6)
    ours.add_noise(torch.ones(1), torch.ones(1), ours.timesteps[6:7])
    assert ours.timesteps[6].item() == pytest.approx(stock.timesteps[6].item(), abs=0.01)


def test_a_video_starts_where_the_source_starts_it():
    pipe, arguments = callings.cogvideox_video_to_video()
    for scheduler in (pipe.scheduler, swap(pipe.scheduler)):
        pipe.transformer.told.clear()
        result(pipe, scheduler, arguments | {"strength": 0.3}, 20)
        assert pipe.transformer.told[0] == pytest.approx(299, abs=0.01)


def test_cogvideox_curves_are_imported():
    for kind in (diffusers.CogVideoXDDIMScheduler, diffusers.CogVideoXDPMScheduler):
        stock = kind(**callings.COG_BETAS, rescale_betas_zero_snr=True)
        assert_close(swap(stock).alphas_cumprod, stock.alphas_cumprod.float())


def test_a_controlnet_ends_at_the_level_at_which_it_did():
    pipe, arguments = tiny.controlnet()
    stock, told = diffusers.DDIMScheduler.from_config(pipe.scheduler.config), []
    for scheduler in (stock, swap(stock)):
        result(pipe, scheduler, arguments | {"control_guidance_end": 0.5}, 6)
        told.append(scheduler.timesteps.float())
    assert_close(*told)


def test_a_swapped_predict2_can_be_handed_to_the_constructor():
    pipe, arguments = callings.cosmos_predict2()
    rebuilt = type(pipe)(**pipe.components | {"scheduler": swap(callings.Flow(use_karras_sigmas=True))})
    assert_close(result(rebuilt, rebuilt.scheduler, arguments, 12), result(pipe, swap(pipe.scheduler), arguments, 12))


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("AnyFlowPipeline", "__call__"),
        ("CycleDiffusionPipeline", "__call__"),
        ("LEditsPPPipelineStableDiffusion", "invert"),
    ],
)
def test_a_pipeline_that_cannot_work_is_refused_when_it_sets_the_timesteps(name, method):
    kind = getattr(diffusers, name, None) or pytest.skip(f"this diffusers has no {name}")

    class Derived(kind):
        def __init__(self):
            self.scheduler = ds.LogSNRScheduler()

        def __call__(self):
            self.scheduler.set_timesteps(5)

        def invert(self):
            self.scheduler.set_timesteps(5)

    with pytest.raises(ValueError, match="cannot run with this scheduler"):
        getattr(Derived(), method)()


def test_a_dynamic_shift_with_no_mu_is_refused():
    stock = callings.Flow(use_dynamic_shifting=True)
    with pytest.raises(ValueError, match="use_dynamic_shifting=False"):
        swap(stock).set_timesteps(10)
    stock.set_timesteps(sigmas=[1.0, 0.5], mu=1.0)
    (fixed := swap(stock, use_dynamic_shifting=False, shift=math.e)).set_timesteps(sigmas=[1.0, 0.5])
    assert_close(fixed.timesteps, stock.timesteps)


def test_a_config_saved_by_flax(tmp_path):
    stock = diffusers.DDIMScheduler(**tiny.SD_BETAS)
    flax = {"_class_name": "FlaxDDIMScheduler", "dtype": "float32", "set_alpha_to_one": False, **tiny.SD_BETAS}
    (tmp_path / "scheduler_config.json").write_text(json.dumps(flax))
    assert_close(ds.LogSNRScheduler.from_pretrained(tmp_path).alphas_cumprod, stock.alphas_cumprod)


@pytest.fixture
def modular():
    return pytest.importorskip("diffusers.modular_pipelines")


def test_the_loader_of_a_modular_pipeline(modular, tmp_path):
    ds.ShiftedCosineScheduler(256).save_pretrained(tmp_path / "scheduler")
    spec = modular.ComponentSpec(
        "scheduler", ds.ShiftedCosineScheduler, pretrained_model_name_or_path=str(tmp_path), subfolder="scheduler"
    )
    assert spec.load(variant="fp16", torch_dtype=torch.float16).config.resolution == 256


@pytest.mark.parametrize("extra", [{"strength": 0.3}, {"strength": 0.7, "denoising_end": 0.8}], ids=str)
def test_a_modular_pipeline_keeps_its_strength_and_hands_over(modular, extra):
    plain, arguments = tiny.PIPELINES["sdxl-img2img"]()
    stock = diffusers.EulerDiscreteScheduler(**tiny.SD_BETAS, timestep_spacing="leading")
    calls = tiny.make_exact(plain, GAUSSIAN, swap(stock))
    pipe = diffusers.StableDiffusionXLAutoBlocks().sub_blocks["denoise"].init_pipeline()
    call = {name: value for name, value in arguments.items() if "embeds" in name} | extra
    call |= {"image_latents": 0.5 * callings.pattern(2, 4, 8, 8), "num_inference_steps": 60, "output": "latents"}
    results, starts = [], []
    for scheduler in (stock, swap(stock)):
        pipe.update_components(unet=plain.unet, vae=plain.vae, scheduler=scheduler)
        pipe.set_progress_bar_config(disable=True)
        calls.clear()
        results.append(pipe(**call, generator=torch.Generator().manual_seed(0)))
        starts.append(calls[0][1].item())
    assert starts[1] == pytest.approx(starts[0], abs=0.01)
    assert rms(torch.sub(*results)) < 0.05 * rms(results[0])
