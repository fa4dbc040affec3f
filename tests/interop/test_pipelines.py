"""With an exact denoiser in place of the network, every pipeline has a known right answer."""

import functools

import diffusers
import pytest
import tiny
import torch
from diffusers.utils.torch_utils import randn_tensor
from oracles import GAUSSIAN, Mixture, four_schedulers, rms
from torch.testing import assert_close

import diffusers_schedules as ds


def swapped(name, dtype=torch.float32, **options):
    pipe, arguments = tiny.PIPELINES[name]()
    pipe.scheduler = ds.LogSNRScheduler.from_config(pipe.scheduler.config, **options)
    pipe.to(dtype).set_progress_bar_config(disable=True)
    return pipe, {key: value.to(dtype) if "embeds" in key else value for key, value in arguments.items()}


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 0.01), (torch.float16, 0.02), (torch.bfloat16, 0.08)], ids=str
)
@pytest.mark.parametrize("name", [name for name in tiny.PIPELINES if name != "sd-inpaint"])
def test_pipeline_solves_the_ode(name, dtype, tolerance, monkeypatch):
    pipe, arguments = swapped(name, dtype)
    if name in ("ddpm", "ldm"):
        # These two draw float32 noise in some releases, and hand their result straight to NumPy, which has no bf16.
        drawn = functools.partial(randn_tensor, dtype=dtype)
        monkeypatch.setattr(f"{type(pipe).__module__}.randn_tensor", drawn)
        monkeypatch.setattr(
            torch.Tensor,
            "numpy",
            lambda self, real=torch.Tensor.numpy, **options: real(
                self.float() if self.dtype == torch.bfloat16 else self, **options
            ),
        )
    calls = tiny.make_exact(pipe, GAUSSIAN, pipe.scheduler)
    result = tiny.final_state(pipe, arguments, 25)
    start, timesteps = calls[0]
    a, b = pipe.scheduler.prediction.input_scales(pipe.scheduler.log_snr(timesteps.flatten()[0]))
    assert len(calls) == (15 if "strength" in arguments else 25)
    assert result.dtype == start.dtype == dtype
    assert rms(result[:2] - start[:2] * 0.5 / torch.hypot(0.5 * a, b)) < tolerance


@pytest.mark.parametrize(
    "name", ["stable_diffusion", "controlnet", "sd-img2img", "sd-inpaint", "dit", "flux", "flux-img2img"]
)
def test_first_order_gives_the_images_of_the_stock_scheduler(name):
    pipe, arguments = tiny.PIPELINES[name]()
    stock = pipe.scheduler
    if "flux" not in name:
        stock = diffusers.DDIMScheduler.from_config(
            stock.config, timestep_spacing="trailing", clip_sample=False, set_alpha_to_one=True
        )
    pipe.scheduler = ds.LogSNRScheduler.from_config(stock.config, solver="euler")
    if "flux" not in name:
        plan_steps = pipe.scheduler.set_timesteps
        pipe.scheduler.set_timesteps = lambda *_, **__: plan_steps(timesteps=range(999, 0, -100))
    ours, images = pipe.scheduler, []
    for pipe.scheduler in (ours, stock):
        generator = torch.Generator().manual_seed(0)
        images.append(pipe(**arguments, num_inference_steps=10, generator=generator, output_type="np").images)
    assert images[0] == pytest.approx(images[1], abs=2e-3)


@pytest.mark.parametrize("solver", ["adams", "heun", "ddpm"])
def test_img2img_starts_at_the_level_that_the_image_was_noised_to(solver):
    pipe, arguments = swapped("sd-img2img", solver=solver)
    calls = tiny.make_exact(pipe, GAUSSIAN, pipe.scheduler)
    tiny.final_state(pipe, arguments | {"image": torch.zeros(2, 4, 32, 32), "strength": 0.1}, 100)
    start, timestep = calls[0]
    assert len(calls) == 10 * pipe.scheduler.order - (pipe.scheduler.order - 1)
    assert start.std().item() == pytest.approx(pipe.scheduler.log_snr(timestep).neg().sigmoid().sqrt().item(), rel=0.03)


def test_inpainting_solves_the_ode_inside_the_mask():
    pipe, arguments = swapped("sd-inpaint")
    calls = tiny.make_exact(pipe, GAUSSIAN, pipe.scheduler)
    result = tiny.final_state(pipe, arguments | {"strength": 1.0}, 25)
    assert rms((result - 0.5 * calls[0][0][:2])[..., :4]) < 0.01


def test_sdxl_hands_over_at_denoising_end():
    base, arguments = swapped("sdxl")
    refiner = diffusers.StableDiffusionXLImg2ImgPipeline(**base.components, add_watermarker=False)
    calls = tiny.make_exact(base, GAUSSIAN, base.scheduler)
    shared = arguments | {"num_inference_steps": 30, "output_type": "latent"}
    halfway = base(**shared, denoising_end=0.6).images
    first_part = len(calls)
    result = refiner(**shared, image=halfway, denoising_start=0.6).images
    assert 0 < first_part < len(calls) == 30
    assert rms(result - 0.5 * calls[0][0][:2]) < 0.02


@pytest.mark.parametrize("index", range(4))
def test_our_own_clocks_in_the_ddpm_pipeline(index, tmp_path):
    pipe, arguments = tiny.ddpm()
    pipe.scheduler = four_schedulers()[index]
    pipe.save_pretrained(tmp_path)
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path).to(torch.float32)
    calls = tiny.make_exact(pipe, GAUSSIAN, pipe.scheduler)
    assert type(pipe.scheduler) is type(four_schedulers()[index])
    assert rms(tiny.final_state(pipe, arguments, 30) - 0.5 * calls[0][0]) < 0.01
    with pytest.raises(NotImplementedError, match="to_diffusers"):
        diffusers.DDIMPipeline(pipe.unet, pipe.scheduler)


@pytest.mark.parametrize("arguments", [{"num_inference_steps": 60}, {"tolerance": 1e-4}], ids=str)
def test_ncsn_in_our_pipeline(arguments):
    unet = diffusers.UNet2DModel(**tiny.UNET, time_embedding_type="fourier")
    pipe, seen = ds.LogSNRPipeline(unet, diffusers.ScoreSdeVeScheduler(sigma_max=90.0)), []

    def score(module, args, output):
        """As diffusers' score-SDE pipeline calls it: unscaled x and σ go in, and the score comes out."""
        seen.append(args)
        return type(output)(-args[0] / (0.2**2 + args[1].view(-1, 1, 1, 1) ** 2))

    unet.register_forward_hook(score)
    output = pipe(2, output_type="pt", **arguments)
    assert seen[0][1].tolist() == pytest.approx([90, 90], rel=1e-4)
    assert_close(output.images * 2 - 1, seen[0][0] / 90 * 0.2, atol=5e-3, rtol=0)
    assert output.report.calls == len(seen)


def test_learned_variance_is_dropped_by_deterministic_solvers():
    unet = diffusers.UNet2DModel(**tiny.UNET, out_channels=6)
    pipe = diffusers.DDPMPipeline(
        unet, ds.LogSNRScheduler.from_config(diffusers.DDPMScheduler(variance_type="learned_range").config)
    )
    tiny.make_exact(pipe, Mixture((0.3,), 0), pipe.scheduler)
    assert rms(tiny.final_state(pipe, {}, 4) - 0.3) < 1e-5


@pytest.mark.hub
def test_all_four_give_the_same_proper_images_from_a_real_checkpoint():
    pipe = diffusers.DiffusionPipeline.from_pretrained("google/ddpm-cifar10-32")
    config = pipe.scheduler.config

    def images(scheduler, steps):
        pipe.scheduler = scheduler
        return torch.tensor(
            pipe(generator=torch.Generator().manual_seed(3), num_inference_steps=steps, output_type="np").images
        )

    truth = images(
        diffusers.DPMSolverMultistepScheduler.from_config(config, solver_order=3, use_karras_sigmas=True), 30
    )
    for scheduler in four_schedulers():
        assert rms(images(type(scheduler).from_config(config), 12) - truth) < 0.03


def test_a_pipeline_with_class_names_loads_again(tmp_path):
    unet = diffusers.UNet2DModel.from_config(tiny.ddpm()[0].unet.config, num_class_embeds=3)
    pipe = ds.LogSNRPipeline(unet, ds.ShiftedCosineScheduler(), {"cat": 0, "dog": 1})
    pipe.save_pretrained(tmp_path)
    made, again = (
        p(class_labels=["dog"], generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="pt")
        for p in (pipe, diffusers.DiffusionPipeline.from_pretrained(tmp_path))
    )
    assert torch.equal(made.images, again.images)
