"""Data with exact denoisers."""

import torch
from scipy.integrate import solve_ivp

import diffusers_schedules as ds


class Mixture:
    """Every coordinate is drawn from the same mixture of Gaussians."""

    def __init__(self, means=(-0.6, 0.7), std=0.3):
        self.means, self.std = torch.tensor(means, dtype=torch.float64), std

    def denoise(self, sample, a, b):
        """E[x0 | a·x0 + b·noise = sample]."""
        sample, a, b = (torch.as_tensor(value).double()[..., None] for value in (sample, a, b))
        means = self.means.to(sample.device)
        variance, offset = (a * self.std) ** 2 + b**2, sample - a * means
        return ((-(offset**2) / variance / 2).softmax(-1) * (means + a * self.std**2 / variance * offset)).sum(-1)

    def model(self, scheduler):
        """The perfect network for a scheduler's clock and prediction type."""

        def network(sample, timesteps):
            log_snr = scheduler.log_snr(timesteps).to(sample.device).reshape(-1, *[1] * (sample.ndim - 1))
            a, b, p, q = scheduler.prediction.scales(log_snr)
            x0 = self.denoise(sample, a, b)
            return (p * x0 + q * (sample - a * x0) / b).to(sample.dtype)

        return network

    def flow(self, x, sigma, to_sigma):
        """SciPy's solution of the probability-flow ODE for x = x0 + sigma·noise."""

        def slope(log_sigma, state):
            return state - self.denoise(torch.tensor(state), 1.0, torch.tensor(log_sigma).exp()).numpy()

        span = torch.tensor([sigma, to_sigma], dtype=torch.float64).log().tolist()
        return torch.tensor(solve_ivp(slope, span, x.flatten(), "DOP853", rtol=1e-11, atol=1e-12).y[:, -1]).view(
            x.shape
        )

    def endpoint(self, scheduler, noise):
        """What a converged sampler makes of `noise`."""
        span = scheduler.span()
        ends = torch.tensor([max(span.noisy, -24), span.clean], dtype=torch.float64)
        first, last = (-ends / 2).exp().tolist()
        start = noise.double() * scheduler.init_noise_sigma / scheduler.prediction.scales(ends[0]).a
        return self.denoise(self.flow(start, first, last), 1.0, last)


GAUSSIAN = Mixture(means=(0.0,), std=0.5)
SOLVERS = ["adams", "dpm-solver++", "sde-dpm-solver++", "ddim", "ddpm", "euler", "heun"]


def loop(scheduler, model, sample, steps=None, **step_arguments):
    """The loop of a stock pipeline, for our schedulers and for diffusers' own."""
    if steps:
        scheduler.set_timesteps(steps)
    for timestep in scheduler.timesteps:
        fed = scheduler.scale_model_input(sample, timestep) if hasattr(scheduler, "scale_model_input") else sample
        sample = scheduler.step(model(fed, timestep), timestep, sample, **step_arguments).prev_sample
    return sample


def rms(values):
    return values.double().square().mean().sqrt().item()


def four_schedulers(**options):
    classes = ds.LogSNRScheduler, ds.ShiftedCosineScheduler, ds.VEGeometricScheduler, ds.LearnedScheduler
    return [scheduler_class(**options) for scheduler_class in classes]
