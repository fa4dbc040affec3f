"""The swap keeps what the user meant."""

import math

import diffusers
import pytest
import tiny
import torch
from oracles import GAUSSIAN, SOLVERS, Mixture, loop, rms
from torch.testing import assert_close

import diffusers_schedules as ds

SD = tiny.SD_BETAS
Euler, Ancestral = diffusers.EulerDiscreteScheduler, diffusers.EulerAncestralDiscreteScheduler
Flow = diffusers.FlowMatchEulerDiscreteScheduler


def swap(stock, **options):
    return ds.LogSNRScheduler.from_config(stock.config, **options)


def images(pipe, scheduler, arguments, steps, **extra):
    pipe.scheduler = scheduler
    pipe.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    output = pipe(**arguments | extra, num_inference_steps=steps, generator=generator, output_type="latent")
    return torch.as_tensor(output[0])


def first_timestep(pipe, scheduler, arguments, steps, **extra):
    calls = tiny.make_exact(pipe, GAUSSIAN, swap(scheduler))
    images(pipe, scheduler, arguments, steps, **extra)
    return calls[0][1].flatten()[0].item(), len(calls)


@pytest.mark.parametrize("options", [{}, {"solver": "euler", "grid": "karras"}], ids=str)
@pytest.mark.parametrize("strength", [0.3, 0.75])
@pytest.mark.parametrize("name", tiny.FROM_IMAGE)
def test_a_strength_starts_where_the_source_starts(name, strength, options):
    pipe, arguments = tiny.PIPELINES[name]()
    stock = pipe.scheduler
    theirs, ours = (first_timestep(pipe, s, arguments, 12, strength=strength) for s in (stock, swap(stock, **options)))
    assert ours[0] == pytest.approx(theirs[0], abs=0.01)


@pytest.mark.parametrize("solver", ["adams", "heun"])
@pytest.mark.parametrize(
    ("stock", "steps", "first", "expected"),
    [(Euler(**SD, timestep_spacing="leading"), 30, 21, 265), (Flow(shift=3.0), 20, 15, 448)],
    ids=["sdxl", "sd3"],
)
def test_a_strength_in_a_loop_of_ones_own(stock, steps, first, expected, solver):
    ours, noise = swap(stock, solver=solver), torch.randn(1, 8)
    ours.set_timesteps(steps)
    timesteps = ours.timesteps[first * ours.order :]
    ours.set_begin_index(first * ours.order)
    start = ours.add_noise(0 * noise, noise, timesteps[:1].repeat(1))
    a, b = ours.prediction.input_scales(ours.log_snr(timesteps[0]))
    assert timesteps[0].item() == pytest.approx(expected, abs=0.5)
    assert_close(start, b.float() * noise)
    ours.timesteps = timesteps
    assert rms(loop(ours, GAUSSIAN.model(ours), start) - start * 0.5 / torch.hypot(0.5 * a, b)) < 0.03


def test_a_copy_of_timesteps_that_have_moved_is_named():
    ours, noise = swap(Euler(**SD)), torch.randn(1, 8)
    ours.set_timesteps(30)
    copied = ours.timesteps[21:].clone()
    ours.set_begin_index(21)
    with pytest.raises(ValueError, match="slice"):
        ours.step(noise, copied[0], ours.add_noise(noise, noise, copied[:1]))


def test_a_strength_that_leaves_no_step_is_named():
    pipe, arguments = tiny.PIPELINES["sd-img2img"]()
    with pytest.raises(ValueError, match="strength"):
        images(pipe, swap(pipe.scheduler), arguments, 5, strength=0.1)


FEW_STEPS = {
    "turbo": ("sdxl", lambda: Ancestral(**SD, timestep_spacing="trailing")),
    "turbo-img2img": ("sdxl-img2img", lambda: Ancestral(**SD, timestep_spacing="trailing")),
    "lightning": ("sdxl", lambda: Euler(**SD, timestep_spacing="trailing")),
    "lightning-x0": ("sdxl", lambda: Euler(**SD, timestep_spacing="trailing", prediction_type="sample")),
    "leading": ("sdxl", lambda: Euler(**SD, timestep_spacing="leading")),
    "karras": ("stable_diffusion", lambda: Euler(**SD, use_karras_sigmas=True)),
    "zero-snr": ("sdxl", lambda: Euler(**SD, prediction_type="v_prediction", rescale_betas_zero_snr=True)),
    "schnell": ("flux", Flow),
    "dynamic": ("flux", lambda: Flow(use_dynamic_shifting=True, shift_terminal=0.02)),
    "sd3-turbo": ("sd3", lambda: Flow(shift=3.0)),
    "lcm": ("stable_diffusion", lambda: diffusers.LCMScheduler(steps_offset=1)),
    "tcd": ("sdxl", diffusers.TCDScheduler),
}


@pytest.mark.parametrize("steps", [1, 2, 4])
@pytest.mark.parametrize("case", FEW_STEPS)
def test_a_few_steps_give_the_result_of_the_source(case, steps):
    name, stock = FEW_STEPS[case]
    if (case, steps) in (("turbo-img2img", 1), ("dynamic", 1)):
        pytest.skip("the stock scheduler has no such run")
    pipe, arguments = tiny.PIPELINES[name]()
    theirs, ours = (images(pipe, scheduler, arguments, steps) for scheduler in (stock(), swap(stock())))
    assert rms(ours - theirs) < 5e-4 * rms(theirs)


@pytest.mark.parametrize(
    ("name", "stock", "extra"),
    [
        ("sdxl", Euler(**SD, timestep_spacing="trailing"), {}),
        ("sdxl", diffusers.DDIMScheduler(**SD, timestep_spacing="trailing", clip_sample=False), {}),
        ("sdxl", Euler(**SD, timestep_spacing="leading"), {"guidance_scale": 0.0}),
        ("sdxl", diffusers.TCDScheduler(), {"eta": 0.3}),
        ("sdxl", diffusers.LCMScheduler(), {}),
        ("flux", Flow(shift=3.0), {"guidance_scale": 0.0}),
        ("flux", Flow(), {"sigmas": [1.0, 0.99, 0.98, 0.97, 0.9, 0.7, 0.4, 0.2]}),
    ],
    ids=["lightning", "hyper-sd", "unguided", "tcd", "lcm", "z-image", "own-sigmas"],
)
def test_eight_steps_of_a_model_that_shows_it_is_distilled(name, stock, extra):
    pipe, arguments = tiny.PIPELINES[name]()
    theirs, ours = (images(pipe, scheduler, arguments, 8, **extra) for scheduler in (stock, swap(stock)))
    assert rms(ours - theirs) < 5e-4 * rms(theirs)


@pytest.mark.parametrize("options", [{"solver": "adams"}, {"grid": "auto"}], ids=str)
def test_a_chosen_solver_or_grid_holds_at_few_steps(options, tmp_path):
    stock = Euler(**SD, timestep_spacing="trailing")
    swap(stock, **options).save_pretrained(tmp_path)
    for scheduler in (stock, ours := ds.LogSNRScheduler.from_pretrained(tmp_path)):
        scheduler.set_timesteps(4)
    assert (ours.timesteps - stock.timesteps).abs().max() > 10


def test_stochastic_sampling_draws_as_the_source_does():
    if "stochastic_sampling" not in Flow().config:
        pytest.skip("this diffusers has no such key")
    stock, noise = Flow(shift=3.0, stochastic_sampling=True), torch.randn(2, 30)
    results = [
        loop(s, Mixture().model(swap(stock)), noise, 12, generator=torch.manual_seed(1)) for s in (stock, swap(stock))
    ]
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_stock_refiner_takes_over_from_a_swapped_base():
    base, arguments = tiny.sdxl()
    refiner, stock = (
        diffusers.StableDiffusionXLImg2ImgPipeline(**base.components, add_watermarker=False),
        base.scheduler,
    )
    tiny.make_exact(base, GAUSSIAN, swap(stock))
    theirs, ours = (images(base, scheduler, arguments, 40, denoising_end=0.7) for scheduler in (stock, swap(stock)))
    assert rms(ours - theirs) < 0.05 * rms(theirs)
    finished = [images(refiner, s, arguments, 40, image=ours, denoising_start=0.7) for s in (stock, swap(stock))]
    assert rms(torch.sub(*finished)) < 0.1 * rms(finished[0])


@pytest.mark.parametrize("solver", [None, *SOLVERS])
@pytest.mark.parametrize("stated", [{"clip_sample": True}, {}], ids=str)
def test_a_policy_that_was_shipped_with_clipping_stays_in_range(stated, solver):
    ours = swap(diffusers.DDPMScheduler(100, beta_schedule="squaredcos_cap_v2", **stated), solver=solver)
    exact = Mixture((0.8,), 0).model(ours)
    actions = loop(ours, lambda x, t: 0.4 * exact(x, t), torch.randn(64, 2), 10)
    assert actions.abs().max() <= 1 and actions.mean() > 0


@pytest.mark.parametrize("solver", [None, *SOLVERS])
@pytest.mark.parametrize(
    ("options", "bound"),
    [({"clip_sample": True}, 1), ({"clip_sample": True, "clip_sample_range": 0.5}, 0.5), ({"thresholding": True}, 1)],
    ids=str,
)
def test_clipping_by_hand_bounds_the_result(options, bound, solver):
    ours = swap(Euler(**SD), solver=solver, **options)
    result = loop(ours, Mixture((-1.5, 1.5), 0.5).model(ours), torch.randn(4, 100), 6)
    assert result.abs().max() == pytest.approx(bound, abs=0.05) and result.abs().max() <= bound


def test_latents_are_not_clipped_even_if_the_config_says_so():
    ours = swap(diffusers.DDIMScheduler(**SD, clip_sample=True))
    assert loop(ours, Mixture((3.0,), 0).model(ours), torch.randn(1, 1), 5) == pytest.approx(3, abs=1e-4)
    pipe, arguments = tiny.dit()
    pipe.scheduler = swap(diffusers.DDIMScheduler(clip_sample=True))
    tiny.make_exact(pipe, Mixture((3.0,), 0), pipe.scheduler)
    assert rms(tiny.final_state(pipe, arguments, 5) - 3) < 1e-3


def test_eta_takes_effect_or_is_refused():
    pipe, arguments = tiny.stable_diffusion()
    stock = pipe.scheduler
    by_argument = images(pipe, swap(stock), arguments, 6, eta=1.0)
    assert_close(by_argument, images(pipe, swap(stock, solver={"name": "ddim", "eta": 1}), arguments, 6))
    with pytest.raises(ValueError, match="eta"):
        images(pipe, swap(stock, solver="heun"), arguments, 6, eta=1.0)


def test_a_grid_takes_effect_on_flux_or_is_refused():
    pipe, arguments = tiny.flux()
    karras = swap(pipe.scheduler, grid="karras")
    images(pipe, karras, arguments, 6)
    roots = (-karras.log_snr(karras.timesteps[1:]) / 14).exp()
    assert roots.diff(n=2).abs().max() < 1e-3
    with pytest.raises(ValueError, match="grid"):
        images(pipe, karras, arguments, 3, sigmas=[1.0, 0.9, 0.2])


WAN = diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, flow_shift=3.0, prediction_type="flow_prediction")


@pytest.mark.parametrize(("stock", "key"), [(WAN, "flow_shift"), (Flow(shift=3.0), "shift")], ids=["wan", "sd3"])
@pytest.mark.parametrize(
    "change",
    [
        lambda scheduler, key: scheduler.set_shift(5.0),
        lambda scheduler, key: setattr(scheduler.config, key, 5.0),
        lambda scheduler, key: scheduler.config.__setitem__(key, 5.0),
        lambda scheduler, key: scheduler.register_to_config(**{key: 5.0}),
    ],
    ids=["set_shift", "attribute", "item", "register"],
)
def test_a_changed_shift_is_obeyed_and_saved(change, stock, key, tmp_path):
    ours = swap(stock, grid="schedule")
    ours.set_timesteps(2)
    change(ours, key)
    ours.save_pretrained(tmp_path)
    for scheduler in (ours, ds.LogSNRScheduler.from_pretrained(tmp_path)):
        scheduler.set_timesteps(2)
        assert scheduler.timesteps.tolist() == pytest.approx([1000, 5000 / 6], abs=1) and scheduler.shift == 5


def test_a_shift_that_cannot_apply_is_refused():
    for scheduler in (ds.LogSNRScheduler(), swap(Flow(use_dynamic_shifting=True))):
        with pytest.raises(ValueError, match="set_shift"):
            scheduler.set_shift(2.0)


@pytest.mark.parametrize("stock", [Flow(shift=3.0), Flow(shift=3.0, use_dynamic_shifting=True)], ids=["sd3", "flux"])
def test_a_training_loop_reads_the_timesteps_and_sigmas_of_the_source(stock):
    ours = swap(stock)
    assert_close(ours.timesteps, stock.timesteps)
    assert_close(ours.sigmas[:1000], stock.sigmas)


def test_a_key_that_was_edited_before_the_swap_is_kept():
    stock = Euler(**SD)
    stock.register_to_config(timestep_spacing="trailing")
    (ours := swap(stock)).set_timesteps(2)
    assert ours.timesteps.tolist() == [999, 499]


def test_zero_terminal_snr_in_a_class_that_ignores_it():
    config = {**diffusers.PNDMScheduler(**SD, prediction_type="v_prediction").config, "rescale_betas_zero_snr": True}
    assert ds.LogSNRScheduler.from_config(config | {"_class_name": "PNDMScheduler"}).log_snr(999) == -math.inf


@pytest.mark.parametrize(
    ("stock", "options"),
    [
        (Euler(), {"clip_sample_range": 2.0}),
        (Euler(), {"sample_max_value": 2.0}),
        (Euler(), {"clip_sample": True, "thresholding": True}),
        (Euler(), {"variance_type": "fixed_large"}),
        (Euler(), {"base_resolution": 32}),
        (Euler(), {"sigma_data": 1.0}),
        (Euler(), {"sigma_max": 10.0}),
        (Euler(), {"process": "flow"}),
        (Euler(), {"timestep_spacing": "trailing"}),
        (Euler(beta_schedule="squaredcos_cap_v2"), {"beta_end": 0.1}),
        (diffusers.UniPCMultistepScheduler(), {"flow_shift": 3.0}),
        (Flow(use_dynamic_shifting=True), {"shift": 2.0}),
        (Flow(), {"max_shift": 2.0}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_keyword_that_would_do_nothing_is_refused(stock, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        swap(stock, **options)


def test_an_argument_that_would_do_nothing_is_refused():
    scheduler, pipe = ds.LogSNRScheduler(), ds.LogSNRPipeline(tiny.ddpm()[0].unet, ds.LogSNRScheduler())
    for name, call in {
        "num_inference_steps": lambda: scheduler.set_timesteps(7, timesteps=[900, 500]),
        "strength": lambda: scheduler.set_timesteps(7, strength=0.5),
        "max_calls": lambda: ds.sample(torch.mul, scheduler, torch.ones(1), max_calls=5),
        "guidance_scale": lambda: pipe(guidance_scale=3.0),
    }.items():
        with pytest.raises(ValueError, match=name):
            call()


@pytest.mark.parametrize(
    "build",
    [
        lambda: ds.VEGeometricScheduler(sigma_max=1e30),
        lambda: ds.VEGeometricScheduler(sigma_min=1e-30),
        lambda: ds.ShiftedCosineScheduler(resolution=1e12),
        lambda: swap(Flow(shift=1e9)),
        lambda: ds.LogSNRScheduler(solver={"name": "adams", "corrector": "False"}),
        lambda: ds.MinSNRCallback(1e-300),
        lambda: ds.P2Callback(gamma=500),
    ],
)
def test_extreme_values_are_refused_at_construction(build):
    with pytest.raises(ValueError, match=r"`\w+`"):
        build()
