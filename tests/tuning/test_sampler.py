"""The pieces of a tuned sampler, and its stored form."""

import json
import math
from pathlib import Path

import diffusers
import pytest
import torch
from fits import random_tuned
from oracles import GAUSSIAN, loop
from torch.testing import assert_close

import diffusers_schedules as ds
from diffusers_schedules.schedules.predictions import Prediction
from diffusers_schedules.tuning import stored
from diffusers_schedules.tuning.errors import rmse, visible_error
from diffusers_schedules.tuning.layout import Layout
from diffusers_schedules.tuning.reference import Reference, tiles
from diffusers_schedules.tuning.spectrum import BANDS, Spectrum
from diffusers_schedules.tuning.surrogate import Response, Surrogate

CPU = torch.device("cpu")


def network(sample, timestep):
    return sample.sin()


def test_every_layout_gives_the_same_pictures_and_its_samples_back():
    video = torch.randn(2, 3, 4, 6, 10)
    frames = video.flatten(0, 1)
    packed = diffusers.FluxPipeline._pack_latents(frames, *frames.shape)
    for samples in (frames, video, video.transpose(1, 2), packed, video.movedim(2, -1).flatten(1, 3)):
        layout = Layout.of(tuple(samples.shape[1:]), (4, 6, 10))
        assert torch.equal(layout.pictures(samples), frames) and torch.equal(layout.samples(frames), samples)
    assert Layout.of(tuple(packed.shape[1:]), None).kind == Layout.of((16, 7), (4, 6, 10)).kind == "flat"


def test_a_wavelength_is_in_one_band_at_every_size():
    small, large = (Spectrum(size, 16, CPU).band for size in ((4, 16, 16), (4, 32, 48)))
    assert torch.equal(large[:, ::2, ::3], small) and len(small.unique()) > 16


def test_tiles_keep_to_their_limit_and_their_places():
    layout, samples = Layout.of((4, 5, 40, 70), None), torch.randn(2, 4, 5, 40, 70)
    cut = tiles(layout, samples, 20_000, seed=3)
    assert cut.shape == (5, 4, 32, 32) and torch.equal(tiles(layout, 2 * samples, 20_000, seed=3), 2 * cut)


def gaussian_path(prediction, log_snr, noise):
    """For Gaussian data, the sample keeps its direction."""
    a, b = (scale.view(-1, 1, 1, 1, 1) for scale in prediction.input_scales(log_snr))
    samples = torch.hypot(GAUSSIAN.std * a, b) * noise
    return samples.float(), GAUSSIAN.denoise(samples, a, b).float()


def gaussian_reference(prediction, noise):
    log_snr = 2 * torch.linspace(0.005, 1.55, 24).double().tan().log()
    path = (torch.cat([part, GAUSSIAN.std * noise[None]]) for part in gaussian_path(prediction, log_snr, noise))
    return Reference(prediction, torch.cat([log_snr, torch.tensor([math.inf])]), *path, None)


@pytest.mark.parametrize("prediction", [Prediction(), Prediction("flow_prediction", "flow"), Prediction("edm", "ve")])
def test_a_reference_is_right_between_its_levels(prediction):
    noise, levels = torch.randn(3, 2, 4, 4), torch.tensor([-7.3, -1.1, 0.4, 5.0, 10.0]).double()
    between = gaussian_reference(prediction, noise).at(levels)
    assert_close(between, gaussian_path(prediction, levels, noise), atol=2e-3, rtol=0)


def test_levels_are_even_on_a_steady_path_and_noisier_where_early_errors_grow():
    angles, spectrum = torch.linspace(0, math.pi / 2, 41).double(), Spectrum((1, 1, 4), 0, CPU)
    log_snr, denoised = 2 * angles.tan().log(), angles.float().view(-1, 1, 1, 1, 1).expand(-1, 2, 1, 1, 4)
    log_snr[0], log_snr[-1] = stored.PURE_NOISE, math.inf

    def spread(deviation, guidance=1.0):
        reference = Reference(Prediction(), log_snr, torch.full_like(denoised, deviation), denoised, None, guidance)
        return [
            (levels / 2).exp().atan() for levels in map(reference.spreader(spectrum), [stored.PURE_NOISE, 0.0], [4, 3])
        ]

    # At unit variance an error keeps its size. The second run enters half way, with three calls left.
    (whole, joined), (grown, _), (guided, _) = spread(1.0), spread(10.0), spread(10.0, 7.5)
    assert_close(whole, torch.arange(4).double() / 3.5 * math.pi / 2, atol=1e-4, rtol=0)
    assert_close(joined, (1 + torch.arange(3).double() / 2.5) * math.pi / 4, atol=1e-4, rtol=0)
    assert (grown[1:] < whole[1:] - 0.01).all() and (guided[1:] < grown[1:] - 0.01).all()


def test_a_response_finds_each_bands_slope_and_repeats_what_it_saw():
    spectrum, error, slope = Spectrum((3, 32, 32), 32, CPU), torch.randn(64, 3, 32, 32), torch.randn(1, BANDS)
    answer = spectrum.combine(slope, spectrum.forward(error)[None]) + 0.1 * torch.randn_like(error)
    response = Response.measured(spectrum, error, answer)
    assert_close(response.slope, slope, atol=0.05, rtol=0)
    assert_close(response(spectrum, error, slice(None), torch.ones(64, 1, 1, 1)), answer, atol=1e-4, rtol=0)


def test_the_fit_simulates_the_sampler_that_the_scheduler_runs():
    scheduler, noise = random_tuned((2, 8, 8), 4), torch.randn(3, 2, 8, 8)
    model, fit = GAUSSIAN.model(scheduler), stored.read(scheduler.config.tuned).samplers[4].fits[0]
    reference = gaussian_reference(scheduler.prediction, noise)
    surrogate = Surrogate.blind(reference, Spectrum.of(noise, 8), fit.log_snr)

    def answer(index, sample):
        return GAUSSIAN.denoise(sample, *scheduler.prediction.input_scales(fit.log_snr[index])).float()

    *_, end = surrogate.calls(fit, slice(None), answer)
    assert_close(end.sample, loop(scheduler, model, surrogate.start, 4), atol=1e-4, rtol=1e-4)


def test_a_faint_error_in_a_clean_area_counts_for_more_than_in_a_busy_one():
    error, grain = torch.randn(4, 3, 16, 16) * (torch.arange(16) < 8), 0.2 * torch.randn(4, 3, 16, 8)
    in_busy, in_clean = (error + torch.nn.functional.pad(grain, sides) for sides in ((0, 8), (8, 0)))
    assert rmse(in_busy, 0) == pytest.approx(rmse(in_clean, 0), rel=0.02)
    plain, busy, clean = (visible_error(part, floor=1e-4) for part in (error, in_busy, in_clean))
    assert clean - plain > 10 * (busy - plain) > 0


def test_a_tuned_step_compiles_whole_within_the_recompile_limit():
    scheduler, noise = random_tuned((16, 16), 12, (4, 8, 8)), torch.randn(2, 16, 16)
    expected = loop(scheduler, network, noise, 12)
    torch.compiler.reset()
    step = torch.compile(
        lambda x, t: scheduler.step(network(x, t), t, x, return_dict=False)[0], fullgraph=True, backend="eager"
    )
    for _ in range(2):
        scheduler.set_timesteps(12)
        state = noise
        for timestep in scheduler.timesteps:
            state = step(state, timestep)
        assert_close(state, expected, atol=1e-3, rtol=1e-3)


def test_half_precision_and_autocast_do_not_reach_the_correction():
    scheduler, noise = random_tuned((2, 8, 8), 3), torch.randn(2, 2, 8, 8)
    with torch.autocast("cpu"):
        inside = loop(scheduler, network, noise, 3)
    assert torch.equal(inside, loop(scheduler, network, noise, 3))
    assert loop(scheduler, network, noise.bfloat16(), 3).dtype == torch.bfloat16


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("shape", [2**20] * 3),
        ("shape", [2**24, 1, 1]),
        ("shape", "big"),
        ("mean", "AAAA"),
        ("report", {"3": 1}),
        ("gains", "AAAAAA=="),
        ("gains", None),
        ("refiners", ["AAAA"] * 2),
        ("log_snr", [1, 0, 2]),
        ("log_snr", [0] * 10_000),
    ],
)
def test_a_damaged_entry_is_refused(version, key, value):
    config = json.loads((Path(__file__).parents[1] / f"stored/{version}/tuned.json").read_text())["config"]
    tuned = config["tuned"]
    entry = tuned["fits"]["3"] if version == 2 else tuned["samplers"]["3"]["fits"][0]
    (tuned if key in tuned else entry)[key] = value
    with pytest.raises(ValueError, match="damaged"):
        ds.TunedScheduler.from_config(config)


def test_a_format_2_fit_of_packed_latents_keeps_its_one_band():
    gains, noise = torch.tensor([0.0, 0.3, -0.2, 0.0, 0.1, 0.4, 0.5]), torch.randn(2, 16, 16)
    fit = {"log_snr": [-4.0, 1.0], "gains": stored.encode(gains), "refiners": [], "request": []}
    old = {"format_version": 2, "tuned": {"shape": [16, 16], "mean": None, "fits": {"2": fit}, "report": {}}}
    scheduler = ds.TunedScheduler.from_config({**ds.TunedScheduler(prediction_type="sample").config, **old})
    a, b = (scale.tolist() for scale in scheduler.prediction.input_scales(torch.tensor(fit["log_snr"])))
    first = noise.sin()
    second = (a[1] * first + b[1] / b[0] * (noise - a[0] * first) + 0.3 * noise - 0.2 * first).sin()
    assert_close(loop(scheduler, network, noise, 2), second + 0.1 * noise + 0.4 * first + 0.5 * second)
