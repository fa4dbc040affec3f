import pytest
import torch
from torch.testing import assert_close

import diffusers_schedules as ds
from diffusers_schedules.losses.stable_targets import Others
from diffusers_schedules.training import recent


def others_of(examples, alike=None):
    return Others(examples.flatten(1), examples.flatten(1).square().sum(1), alike)


def noised(clean, noise, log_snr):
    return (log_snr / 2).exp().float().view(-1, 1, 1) * clean + noise


def test_the_target_is_the_posterior_mean_and_gives_the_same_noisy_sample():
    clean, noise, examples = torch.randn(4, 2, 3), torch.randn(4, 2, 3), torch.randn(9, 2, 3)
    log_snr = torch.tensor([-torch.inf, -4, -1, -0.1]).double()
    x0, eps = others_of(examples).pooled(clean, noise, log_snr)
    assert_close(noised(x0, eps, log_snr), noised(clean, noise, log_snr))
    for row, seen in enumerate(noised(clean, noise, log_snr)):
        candidates = torch.cat([clean[row, None], examples])
        chances = (-(seen - noised(candidates, 0, log_snr[row])).square().sum((1, 2)) / 2).softmax(0)
        assert_close(x0[row], torch.tensordot(chances, candidates, 1))


def test_clean_levels_and_other_classes_are_not_pooled():
    clean, noise, log_snr = torch.randn(3, 2, 3), torch.randn(3, 2, 3), torch.tensor([torch.inf, 12, -5])
    alike = torch.tensor([True, True, False])[:, None].expand(3, 3)
    for others in (others_of(clean + 1e-3, alike), others_of(clean[:0])):
        assert_close(others.pooled(clean, noise, log_snr), (clean, noise), atol=0, rtol=0)


@pytest.mark.parametrize("scheduler", [ds.ShiftedCosineScheduler, ds.VEGeometricScheduler])
def test_the_gradient_keeps_its_mean_and_loses_noise(scheduler):
    loss, offset = ds.DiffusionLoss(scheduler()), torch.zeros(32, 1, 2, requires_grad=True)

    def draw(count):
        return (torch.rand(count, 1, 1) < 0.3) * torch.tensor([2.0, -1.0])

    def gradients(clean, noise, others):
        value = loss(lambda x, _: 0.3 * x + offset, clean, noise=noise, quantiles=torch.full((32,), 0.9), others=others)
        # One gradient for the bias, and one for a weight on the noisy sample.
        gradient = 32 * torch.autograd.grad(value, offset)[0]
        noisy = loss.scheduler.add_noise(clean, noise, loss.scheduler.clock.timesteps_at(torch.tensor([0.9])))
        return torch.cat([gradient, gradient * noisy], dim=2)

    batches = [(draw(32), torch.randn(32, 1, 2)) for _ in range(200)]
    plain = torch.cat([gradients(*batch, None) for batch in batches])
    pooled = torch.cat([gradients(*batch, others_of(draw(200))) for batch in batches])
    assert ((pooled - plain).mean(0).abs() < 4 * (pooled - plain).std(0) / len(plain) ** 0.5).all()
    assert pooled.var(0).sum() < 0.7 * plain.var(0).sum()


@pytest.mark.parametrize("batch", [2, 6])
def test_the_ring_holds_the_latest_steps_however_they_are_divided(monkeypatch, batch):
    monkeypatch.setattr(recent, "MOST_EXAMPLES", 5)
    whole, parted = (recent.RecentExamples((1,), batch, torch.device("cpu")) for _ in range(2))
    for step, numbers in enumerate(torch.arange(4 * batch).view(4, batch)):
        whole.add(numbers[:, None], numbers, 0)
        assert len(whole.others(numbers).rows) == min(step * batch, 4 if batch == 2 else 5)
        for place in reversed(range(batch)):
            parted.add(numbers[place, None, None], numbers[place, None], place)
        for ring in (whole, parted):
            ring.end_step(step, lambda values: values)
    assert_close(whole.others(numbers), parted.others(numbers))
    assert sorted(whole.labels.tolist()) == ([4, 5, 6, 7] if batch == 2 else [18, 19, 20, 21, 22])
    assert_close(whole.squares, whole.labels.float().square())


def test_the_boost_lifts_only_the_noisy_end():
    snr = torch.tensor([1e-7, 0.04, 1e4]).double()
    ratio = ds.SigmoidCallback(3, boost=5).x0_weight(snr) / ds.SigmoidCallback(3).x0_weight(snr)
    assert_close(ratio, torch.tensor([5, 3, 1]).double(), atol=1e-4, rtol=0)
