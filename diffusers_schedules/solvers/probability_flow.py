"""Sampling to a tolerance, inversion and likelihood."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diffusers_schedules.schedules.base import as_float64
from diffusers_schedules.schedules.predictions import Prediction
from diffusers_schedules.schedules.processes import mix, per_sample, unit_alpha_sigma
from diffusers_schedules.solvers.denoiser import Denoiser, Estimate
from diffusers_schedules.solvers.error_control import Report, integrate, root_mean_square


def _flat(values: Tensor) -> Tensor:
    return as_float64(values).reshape(len(values), -1)


@dataclass(frozen=True)
class ProbabilityFlow:
    """The ODE in log-SNR of the unit-variance state z = α·x₀ + σ·ε, whatever the model's own process is.

    States are flat and in float64. `shape` is that of a batch, and `noisy` and `clean` are the two ends.
    """

    denoiser: Denoiser
    prediction: Prediction
    shape: torch.Size
    noisy: Tensor
    clean: Tensor
    tolerance: float
    max_calls: int

    def _estimate(self, state: Tensor, log_snr: Tensor) -> Estimate:
        fed = per_sample(self.prediction.input_gain(log_snr), state) * state
        return self.denoiser(fed.view(self.shape), log_snr)

    def _slope(self, state: Tensor, log_snr: Tensor) -> Tensor:
        alpha, sigma = unit_alpha_sigma(log_snr)
        estimate = self._estimate(state, log_snr)
        return _flat(mix(alpha * sigma**2 / 2, estimate.x0, -(alpha**2) * sigma / 2, estimate.noise))

    def _solve(self, state: Tensor, start: Tensor, end: Tensor) -> tuple[Tensor, Report]:
        """One call is left for the caller, and counted."""
        state, report = integrate(self._slope, state, float(start), float(end), self.tolerance, self.max_calls, 1)
        return state, replace(report, calls=report.calls + 1)

    def sample(self, start: Tensor) -> tuple[Tensor, Report]:
        """From the network's input at the noisy end to x₀."""
        end, report = self._solve(_flat(start) / self.prediction.input_gain(self.noisy), self.noisy, self.clean)
        return self._estimate(end, self.clean).x0, report

    def invert(self, x0: Tensor) -> tuple[Tensor, Report]:
        alpha, sigma = unit_alpha_sigma(self.clean)
        # Undo sampling's last act, which removes the noise that the model sees at the cleanest level.
        start = alpha * _flat(x0) + sigma * _flat(self._estimate(alpha * _flat(x0), self.clean).noise)
        end, report = self._solve(start, self.clean, self.noisy)
        return (end * self.prediction.input_gain(self.noisy)).view(self.shape), report

    def bits_per_dim(
        self, x0: Tensor, levels: int | None, exact_trace: bool, generator: torch.Generator | None
    ) -> tuple[Tensor, Report]:
        data = _flat(x0)
        size, width = data.shape[1], 2 / (levels - 1) if levels else 1.0
        source = generator.device if generator else None
        uniform = torch.rand(2, *data.shape, generator=generator, device=source).to(data)
        if levels:
            data = data + width * (uniform[0] - 0.5)
        probes = torch.eye(size).to(data)[:, None] if exact_trace else (2.0 * (uniform[1:] < 0.5) - 1).to(data)

        def slope(state: Tensor, log_snr: Tensor) -> Tensor:
            with torch.enable_grad():
                position = state[:, :-1].clone().requires_grad_()
                velocity = self._slope(position, log_snr)
                products = [
                    probe * torch.autograd.grad((velocity * probe).sum(), position, retain_graph=exact_trace)[0]
                    for probe in probes
                ]
            return torch.cat([velocity.detach(), torch.stack(products).sum(0).mean(1, keepdim=True)], dim=1)

        def norm(error: Tensor) -> Tensor:
            return root_mean_square(error[:, :-1]).maximum(error[:, -1].abs())

        alpha, _ = unit_alpha_sigma(self.clean)
        start, ends = torch.nn.functional.pad(alpha * data, (0, 1)), (float(self.clean), float(self.noisy))
        end, report = integrate(slope, start, *ends, self.tolerance, self.max_calls, norm=norm)
        log_density = -(end[:, :-1].square().mean(1) + math.log(2 * math.pi)) / 2 + end[:, -1] + alpha.log()
        return (-(log_density + math.log(width)) / math.log(2)).float(), report
