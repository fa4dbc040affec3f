import math

import diffusers
import pytest
import torch
from diffusers.training_utils import compute_snr
from oracles import GAUSSIAN, four_schedulers
from torch.testing import assert_close

import diffusers_schedules as ds
from diffusers_schedules.losses.bound import prior_term, reconstruction_term

SNR = torch.tensor([0.25, 1, 5, 100], dtype=torch.float64)
CALLBACKS = ["min-snr", "sigmoid", "p2", "debiased", "edm", "variational-bound"]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("epsilon", [1, 1, 1, 0.05]), ("v_prediction", [0.2, 0.5, 0.8333, 0.0495]), ("sample", [0.25, 1, 5, 5])],
)
def test_min_snr_table(kind, expected):
    for scheduler in four_schedulers(prediction_type=kind):
        weights = ds.MinSNRCallback().weights(scheduler, scheduler.clock.timesteps(SNR.log()))
        assert weights.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("prediction", "rule"),
    [
        (ds.Prediction("epsilon"), 1 / SNR),
        (ds.Prediction("v_prediction", "ve"), 1 / (1 + SNR)),
        (ds.Prediction("flow_prediction", "flow"), 1 / (1 + SNR.sqrt()) ** 2),
        (ds.Prediction("edm", "ve"), 1 / (SNR + 4)),
    ],
)
def test_every_weight_follows_the_one_rule(prediction, rule):
    on_x0 = [SNR.clamp(max=5), SNR / (1 + SNR / 5), SNR / (1 + SNR), SNR.sqrt(), SNR + 4, SNR / 2]
    for name, weight in zip(CALLBACKS, on_x0):
        assert_close(ds.callback_class(name)().factor(SNR.log(), prediction), weight * rule)


@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.parametrize(
    "stock",
    [
        diffusers.DDPMScheduler(),
        diffusers.EulerDiscreteScheduler(prediction_type="v_prediction"),
        diffusers.FlowMatchEulerDiscreteScheduler(),
    ],
    ids=["ddpm", "euler", "flow"],
)
def test_stock_schedulers_get_the_weights_of_their_import(stock, name):
    timesteps, callback = torch.tensor([100.0, 400.5, 900]), ds.callback_class(name)()
    ours = ds.LogSNRScheduler.from_config(stock.config)
    assert_close(callback.weights(stock, timesteps), callback.weights(ours, timesteps), rtol=0.02, atol=0)


def test_min_snr_matches_diffusers_formula():
    stock, timesteps = diffusers.DDPMScheduler(), torch.arange(1000)
    snr, weights = compute_snr(stock, timesteps), ds.MinSNRCallback().weights(stock, timesteps)
    assert_close(weights, snr.clamp(max=5) / snr)
    assert (weights < 0.9999).sum() == 130


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["v_prediction", "sample"])
@pytest.mark.parametrize("make", [diffusers.DDIMScheduler, diffusers.EulerDiscreteScheduler, ds.LogSNRScheduler])
def test_min_snr_at_zero_snr(make, kind, dtype):
    scheduler, timesteps = make(rescale_betas_zero_snr=True, prediction_type=kind), torch.tensor([0, 999])
    output = torch.full((2, 3), 300.0, dtype=dtype, requires_grad=True)
    loss = ds.MinSNRCallback()(scheduler, output, torch.zeros_like(output), timesteps)
    loss.backward()
    assert ds.MinSNRCallback().weights(scheduler, timesteps)[1] == 1
    assert loss.isfinite() and output.grad.isfinite().all() and output.grad[1].all()


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("name", CALLBACKS[:-1])
def test_diffusion_loss_is_the_four_lines(index, name):
    scheduler, callback = four_schedulers()[index], ds.callback_class(name)()
    images, noise = torch.randn(2, 8, 3, 4)

    def model(sample, timesteps, gain):
        return gain * sample * timesteps[:, None, None] / 1000

    timesteps = scheduler.sample_timesteps(8, torch.Generator().manual_seed(1))
    output = model(scheduler.add_noise(images, noise, timesteps), timesteps, 2)
    by_hand = callback(scheduler, output, scheduler.training_target(images, noise, timesteps), timesteps)
    objective = ds.DiffusionLoss(scheduler, [callback])
    assert_close(objective(model, images, noise=noise, generator=torch.Generator().manual_seed(1), gain=2), by_hand)


def test_timesteps_cover_the_schedule_evenly():
    timesteps = ds.LogSNRScheduler(num_train_timesteps=10, discrete_time=True).sample_timesteps(30)
    assert timesteps.long().bincount().tolist() == [3] * 10
    assert not ds.LearnedScheduler().sample_timesteps(4).requires_grad


def drawn_levels(noise_sampler):
    scheduler, seen = ds.ShiftedCosineScheduler(), []
    ds.DiffusionLoss(scheduler, [], noise_sampler)(lambda x, t: seen.append(t) or x, torch.zeros(20_000, 1))
    return seen[0], scheduler.log_snr(seen[0])


def test_noise_samplers_draw_their_distributions():
    log_sigma = -drawn_levels("log-normal")[1] / 2
    logit = torch.logit(drawn_levels({"name": "logit-normal", "mean": 0.5})[0] / 999)
    moments = [
        log_sigma.mean(),
        log_sigma.std(),
        logit.mean(),
        logit.std(),
        drawn_levels("independent")[0].mean() / 999,
    ]
    assert [moment.item() for moment in moments] == pytest.approx([-1.2, 1.2, 0.5, 1, 0.5], abs=0.01)


def loss_statistics(objective, model):
    """Mean and variance of the one-sample loss, over an even spread of draws."""
    objective.eval()
    with torch.no_grad():
        quantiles = (torch.arange(320)[:, None] + 0.5) / 320
        losses = torch.stack([objective(model, 0.5 * torch.randn(1, 2000), quantiles=q) for q in quantiles])
    return losses.mean().item(), losses.var().item()


def test_adaptive_sampler_keeps_the_mean_and_lowers_the_variance():
    scheduler = ds.ShiftedCosineScheduler()
    objective, model = ds.DiffusionLoss(scheduler, ["min-snr"], "adaptive"), GAUSSIAN.model(scheduler)
    mean, variance = loss_statistics(objective, model)
    for _ in range(50):
        objective.train()(model, 0.5 * torch.randn(64, 200))
    new_mean, new_variance = loss_statistics(objective, model)
    assert new_mean == pytest.approx(mean, rel=0.02)
    assert new_variance < variance / 5


def gaussian_bound(noisy, clean):
    """The variational bound of N(0, 0.5²) data under its exact denoiser."""
    diffusion = (torch.log1p(0.25 * clean.exp()) - torch.log1p(0.25 * noisy.exp())) / 2
    return prior_term(torch.tensor(0.25), noisy) + diffusion + reconstruction_term(clean)


def test_the_bound_reaches_the_entropy_of_8_bit_gaussian_data():
    entropy = math.log(2 * math.pi * math.e * 0.25) / 2 + math.log(127.5)
    assert gaussian_bound(*torch.tensor([-15.0, 10.0]).double()).item() == pytest.approx(entropy, abs=0.01)


def test_learned_interior_lowers_the_variance_and_keeps_the_bound():
    scheduler = ds.LearnedScheduler({"name": "geometric", "sigma_min": 0.005}, process="vp")
    objective, model = ds.DiffusionLoss(scheduler), GAUSSIAN.model(scheduler)
    mean, variance = loss_statistics(objective, model)
    optimizer = torch.optim.Adam([scheduler.learned_curve.log_gains], 0.05)
    for _ in range(150):
        objective.train()(model, 0.5 * torch.randn(64, 200)).backward()
        optimizer.step()
        objective.zero_grad()
    new_mean, new_variance = loss_statistics(objective, model)
    exact = gaussian_bound(*scheduler.learned_curve.ends()).item()
    assert (mean, new_mean) == pytest.approx((exact, exact), rel=0.01)
    assert new_variance < variance / 5


def test_learned_ends_follow_the_bound_under_another_weight_only_if_asked():
    scheduler = ds.LearnedScheduler()
    scheduler.learned_curve.move_ends(-3.0, 6.0)
    insets = scheduler.learned_curve.insets
    # An imperfect network, so that the bound depends on both ends.
    model = GAUSSIAN.model(scheduler)
    noisy, clean = scheduler.learned_curve.ends()
    extra = 0.3**2 * (torch.nn.functional.softplus(clean) - torch.nn.functional.softplus(noisy)) / 2
    (expected,) = torch.autograd.grad(gaussian_bound(noisy, clean) + extra, insets)
    images = 0.5 * torch.randn(512, 4000)
    ds.DiffusionLoss(scheduler, ["min-snr"])(lambda x, t: model(x, t) + 0.3, images[:8]).backward()
    assert not insets.grad.any()
    ds.DiffusionLoss(scheduler, ["min-snr"], learn_ends=True)(lambda x, t: model(x, t) + 0.3, images).backward()
    assert_close(insets.grad, expected, rtol=0.1, atol=0.001)


def test_a_learned_schedule_does_not_change_the_objective_of_a_hand_written_loop():
    scheduler, means = ds.LearnedScheduler(), []
    for _ in range(2):
        timesteps = scheduler.sample_timesteps(20_000)
        means.append(ds.MinSNRCallback().weights(scheduler, timesteps).mean().item())
        scheduler.learned_curve.log_gains.data.normal_()
    assert means[0] == pytest.approx(means[1], rel=0.01)


def test_validation_loss_is_the_same_for_every_schedule_and_prediction():
    images = 0.5 * torch.randn(16, 1000)
    for scheduler in [
        *four_schedulers(),
        ds.LogSNRScheduler("linear", prediction_type="epsilon"),
        ds.LogSNRScheduler("flow"),
    ]:
        losses = ds.validation_loss(GAUSSIAN.model(scheduler), scheduler, images, seed=5, batch_size=5)
        exact = {level: (1 + math.exp(level)) / (4 + math.exp(level)) for level in range(-6, 7, 2)}
        assert losses == pytest.approx(exact, rel=0.04)


def test_weights_follow_a_scheduler_that_a_script_changes():
    stock, callback, timesteps = diffusers.DDPMScheduler(), ds.MinSNRCallback(), torch.tensor([3, 700])
    for change in (
        lambda: None,
        lambda: stock.register_to_config(prediction_type="sample"),
        lambda: setattr(stock, "alphas_cumprod", stock.alphas_cumprod / 2),
        lambda: stock.alphas_cumprod.mul_(0.5),
    ):
        change()
        assert_close(callback.weights(stock, timesteps), callback.weights(stock, timesteps.float()))


def test_a_script_that_converts_its_output_says_so():
    stock, timesteps = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), torch.tensor([100.0, 750.0])
    snr = (1000 / timesteps - 1) ** 2
    loss = ds.MinSNRCallback()(stock, torch.ones(2, 3), torch.zeros(2, 3), timesteps, prediction_type="sample")
    assert_close(loss, snr.clamp(max=5).mean())


@pytest.mark.parametrize("scheduler", [diffusers.DDPMScheduler(), ds.LogSNRScheduler("linear")], ids=["stock", "ours"])
def test_timesteps_that_do_not_fit_the_batch_or_the_chain(scheduler):
    callback, one = ds.MinSNRCallback(), torch.ones(1, 3)
    with pytest.raises(ValueError, match="4 `timesteps` for a batch of 1"):
        callback(scheduler, one, one, torch.arange(4))
    with pytest.raises(ValueError, match="4 `timesteps` for a batch of 1"):
        ds.LogSNRScheduler().add_noise(one, one, torch.arange(4))
    last = torch.tensor([999])
    assert_close(callback.weights(scheduler, last.bfloat16()), callback.weights(scheduler, last))
    for beyond in (last + 1, last + 1.0):
        with pytest.raises(ValueError, match="999"):
            callback.weights(scheduler, beyond)


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_mask_gives_each_sample_its_mean_over_what_is_kept(name):
    scheduler, callback, timesteps = ds.LogSNRScheduler(), ds.callback_class(name)(), torch.tensor([100.0, 500, 900])
    (output, target), lengths = torch.randn(2, 3, 2, 6), torch.tensor([6, 2, 0])
    mask = torch.arange(6) < lengths[:, None, None]
    padded = target.masked_fill(~mask, torch.nan)
    losses = callback(scheduler, output.requires_grad_(), padded, timesteps, mask=mask, reduction="none")
    alone = [
        callback(scheduler, output[i : i + 1, :, :n], target[i : i + 1, :, :n], timesteps[i])
        for i, n in [(0, 6), (1, 2)]
    ]
    assert_close(losses, torch.stack([*alone, torch.zeros(())]))
    total = callback(scheduler, output, padded, timesteps, mask=mask, reduction="sum")
    assert_close(total, losses.sum())
    assert torch.autograd.grad(total, output)[0].isfinite().all()
    with pytest.raises(ValueError, match="mask"):
        callback(scheduler, output, target, timesteps, mask=mask[:, 0])


@pytest.mark.parametrize("index", range(4))
def test_diffusion_loss_takes_a_mask_and_a_reduction(index):
    objective, (images, noise) = ds.DiffusionLoss(four_schedulers()[index], ["min-snr"]), torch.randn(2, 5, 6)
    quantiles, mask = torch.linspace(0.1, 0.9, 5), torch.arange(6)[None] < 4
    losses = objective(lambda x, t: x, images, noise=noise, quantiles=quantiles, mask=mask, reduction="none")
    assert losses.shape == (5,)
    assert_close(losses.mean(), objective(lambda x, t: x, images[:, :4], noise=noise[:, :4], quantiles=quantiles))


@pytest.mark.parametrize("kind", ["epsilon", "sample", "v_prediction"])
@pytest.mark.parametrize("shift", [{"resolution": 256}, {"log_snr_shift": -2 * math.log(4)}])
def test_min_snr_moves_with_our_shift_and_not_with_a_stock_schedulers(kind, shift):
    scheduler, timesteps = ds.ShiftedCosineScheduler(prediction_type=kind, **shift), torch.arange(100, 1000, 100)
    snr = scheduler.log_snr(timesteps).exp().float()
    on_output = {"epsilon": 1 / snr, "sample": 1, "v_prediction": 1 / (1 + snr)}[kind]
    assert_close(ds.MinSNRCallback().weights(scheduler, timesteps), (16 * snr).clamp(max=5) * on_output)
    stock = scheduler.to_diffusers(diffusers.DDPMScheduler)
    paper = snr.clamp(max=5) * on_output
    assert_close(ds.MinSNRCallback().weights(stock, timesteps), paper, rtol=0.01, atol=0)


def test_the_bound_and_a_stock_flow_keep_their_weights_under_a_shift():
    stock, timesteps = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), torch.tensor([200.0, 700.0])
    unshifted = ds.MinSNRCallback().weights(diffusers.FlowMatchEulerDiscreteScheduler(), timesteps)
    assert_close(ds.MinSNRCallback().weights(stock, timesteps), unshifted)
    scheduler = ds.ShiftedCosineScheduler(resolution=256, prediction_type="epsilon")
    density = scheduler.schedule.density(scheduler.log_snr(timesteps)).float()
    assert_close(ds.VariationalBoundCallback().weights(scheduler, timesteps), 0.5 / density)


def test_a_shift_leaves_the_bounds_of_a_geometric_schedule_alone():
    made = ds.VEGeometricScheduler(0.02, 80, log_snr_shift=-2)
    for scheduler in (made, ds.VEGeometricScheduler.from_config(made.config)):
        assert scheduler.schedule.log_snr_range == pytest.approx((-2 * math.log(80), -2 * math.log(0.02)))
        assert scheduler.schedule.log_snr_shift == -2
