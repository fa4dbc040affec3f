import json

import diffusers
import pytest
import torch
from torch.testing import assert_close

import diffusers_schedules as ds
from diffusers_schedules.schedules.mixture import Mixture

PALETTE = torch.tensor([[-0.9, -0.9, -0.8], [0.8, 0.1, -0.7], [0.2, 0.6, 0.9]])
SCHEDULERS = {
    "v": ds.ShiftedCosineScheduler,
    "edm": lambda **options: ds.VEGeometricScheduler(sigma_max=500, **options),
    "flow": lambda **options: ds.LogSNRScheduler("flow", **options),
    "zero-snr": lambda **options: ds.ShiftedCosineScheduler(rescale_betas_zero_snr=True, **options),
}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def pictures(count=600, size=(8, 12)):
    """Three colours in unequal shares, under smooth blotches."""
    colours = PALETTE[torch.tensor([0, 0, 0, 1, 1, 2]).repeat(count // 6)] + 0.05 * noise(count, 3)
    blotches = torch.nn.functional.interpolate(noise(count, 3, 2, 2, seed=1), size, mode="bilinear")
    return colours[..., None, None] + 0.5 * (blotches - blotches.mean((2, 3), keepdim=True))


BASELINE = ds.Baseline.fit(pictures())


def silent(sample, timesteps):
    return 0 * sample


def test_a_mixture_keeps_the_moments_and_denoises_as_bayes_does():
    points = pictures().mean((2, 3)).double()[:, :1]
    weights, means, variances = mixture = Mixture.fit(points)
    assert_close(weights @ means, points.mean(0))
    assert_close(weights @ (variances + means**2), points.square().mean(0), rtol=0.03, atol=0)
    grid, seen = torch.linspace(-3, 3, 20001).double(), torch.tensor([[-1.0], [0.1], [0.7]]).double()
    prior = weights @ torch.distributions.Normal(means, variances.sqrt()).log_prob(grid).exp()
    posterior = prior * torch.exp(-((seen - 0.8 * grid) ** 2) / 0.3**2 / 2)
    x0, epsilon = mixture.denoised(seen, *torch.tensor([0.8, 0.3]).double().view(2, 1, 1, 1))
    assert_close(x0[:, 0], posterior @ grid / posterior.sum(1), atol=1e-6, rtol=0)
    assert_close(0.8 * x0 + 0.3 * epsilon, seen, atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.parametrize("size", [(8, 12), (16, 16)])
def test_an_untrained_network_already_samples_the_colours_in_their_shares(kind, size):
    made = ds.sample(silent, SCHEDULERS[kind](baseline=BASELINE), noise(900, 3, *size), 30).value
    distances, nearest = torch.cdist(made.mean((2, 3)), PALETTE).min(1)
    assert distances.median() < 0.25
    assert_close(nearest.bincount() / 900, torch.tensor([3, 2, 1]) / 6, atol=0.06, rtol=0)


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_targets_conversions_and_losses_mean_what_they_do_without_it(kind):
    ours, plain = SCHEDULERS[kind](baseline=BASELINE), SCHEDULERS[kind]()
    x0, epsilon, timesteps = pictures(6).double(), noise(6, 3, 8, 12).double(), torch.linspace(50, 999, 6)
    noisy, log_snr = ours.add_noise(x0, epsilon, timesteps), ours.log_snr(timesteps)
    target, plain_target = (each.training_target(x0, epsilon, timesteps) for each in (ours, plain))
    assert (target - plain_target).abs().max() > 0.1
    assert_close(ours.prediction.to_x0(target, noisy, log_snr), x0)
    assert_close(ours.prediction.to_noise(target, noisy, log_snr), epsilon)
    assert_close(ours.prediction.from_x0(x0, noisy, log_snr), target)
    output, callback = noise(6, 3, 8, 12, seed=2).double(), ds.MinSNRCallback()
    expected = callback(plain, ours.prediction.plain(output, noisy, log_snr), plain_target, timesteps)
    assert_close(callback(ours, output, target, timesteps), expected)
    if kind == "v":
        assert_close(ours.get_velocity(x0, epsilon, timesteps), target)


def test_the_detail_of_white_data_is_plain_v_prediction():
    prediction = ds.Prediction("v_prediction", baseline=ds.Baseline.fit(noise(4000, 2, 4, 4)))
    output, sample = noise(5, 2, 4, 4, seed=1), noise(5, 2, 4, 4, seed=2)
    difference = prediction.plain(output, sample, torch.linspace(-6, 6, 5)) - output
    assert (difference - difference.mean((2, 3), keepdim=True)).abs().max() < 0.06


def test_every_route_to_a_sample_agrees():
    scheduler, start = ds.ShiftedCosineScheduler(baseline=BASELINE), noise(4, 3, 8, 12)

    def network(sample, timesteps):
        return 0.1 * sample.roll(1, 2)

    stepped = ds.sample(network, scheduler, start, 200).value
    assert_close(ds.sample(network, scheduler, start, tolerance=1e-4).value, stepped, atol=0.02, rtol=0)
    assert_close(ds.invert(network, scheduler, stepped, tolerance=1e-5).value, start, atol=0.05, rtol=0)
    scheduler.set_timesteps(4)
    timestep = scheduler.timesteps[2]
    expected = scheduler.prediction.to_x0(network(start, timestep), start, scheduler.log_snr(timestep))
    assert_close(scheduler.step(network(start, timestep), timestep, start).pred_original_sample, expected)


def test_it_is_saved_and_swapped_with_the_scheduler_and_never_lost_in_a_stock_class(tmp_path):
    ds.LearnedScheduler(baseline=BASELINE).save_pretrained(tmp_path)
    loaded = ds.LogSNRScheduler.from_pretrained(tmp_path)
    assert ds.TunedScheduler.from_config(loaded.config).prediction.baseline == BASELINE
    with pytest.raises(ValueError, match="no-baseline"):
        loaded.to_diffusers(diffusers.DDIMScheduler)
    with pytest.raises(NotImplementedError):
        diffusers.DDIMScheduler.from_config(loaded.config)
    with pytest.raises(ValueError, match="ignore its `baseline`"):
        ds.LogSNRScheduler.from_config(diffusers.DDIMScheduler().config, baseline=BASELINE)


@pytest.mark.parametrize(
    "damage", [{"side": 10**9}, {"means": [[0.0]]}, {"variances": [[-1.0]] * 3}, {"colours": "x"}, {"weights": None}]
)
def test_a_damaged_one_is_refused(damage):
    config = json.loads(ds.ShiftedCosineScheduler(baseline=BASELINE).to_json_string())
    with pytest.raises(ValueError, match="damaged"):
        ds.LogSNRScheduler.from_config(config | {"baseline": config["baseline"] | damage})


@pytest.mark.parametrize(
    "data", [torch.zeros(5, 3, 4, 4), torch.ones(1, 1, 1, 7), noise(2, 1, 4, 4).expand(2, 3, 4, 4)]
)
def test_degenerate_data_gives_finite_samples_and_other_channels_an_error(data):
    scheduler = ds.ShiftedCosineScheduler(baseline=ds.Baseline.fit(data))
    assert ds.sample(silent, scheduler, noise(*data.shape)).value.isfinite().all()
    with pytest.raises(ValueError, match="takes batches of shape"):
        ds.sample(silent, scheduler, noise(2, 5, 4, 4))


def test_a_step_compiles_whole():
    scheduler, start = ds.ShiftedCosineScheduler(baseline=BASELINE), noise(2, 3, 8, 12)
    expected, state = ds.sample(silent, scheduler, start, 3).value, start
    scheduler.set_timesteps(3)
    step = torch.compile(scheduler.step, fullgraph=True, backend="eager")
    for timestep in scheduler.timesteps:
        state = step(0 * state, timestep, state, return_dict=False)[0]
    assert_close(state, expected, atol=1e-4, rtol=0)
