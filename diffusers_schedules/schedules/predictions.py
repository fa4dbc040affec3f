"""What the network is fed and what it outputs. Both are linear in x₀ and ε, so every conversion is a 2×2 solve."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.checks import check_choice, check_number
from diffusers_schedules.schedules.base import as_float64, to_device
from diffusers_schedules.schedules.baseline import Baseline
from diffusers_schedules.schedules.processes import PROCESSES, mix, per_sample, unit_alpha_sigma

PREDICTION_TYPES = (
    "epsilon",
    "sample",
    "v_prediction",
    "flow_prediction",
    "negated_flow",
    "edm",
    "negated_edm",
    "score",
)


def without_variance(output: Tensor, sample: Tensor) -> Tensor:
    """A model with learned variance returns it in a second set of channels."""
    doubled = sample.ndim > 1 and output.shape[1] == 2 * sample.shape[1]
    return output[:, : sample.shape[1]] if doubled else output


class Scales(NamedTuple):
    """input = a·x₀ + b·ε and target = p·x₀ + q·ε."""

    a: Tensor
    b: Tensor
    p: Tensor
    q: Tensor

    def x0(self) -> tuple[Tensor, Tensor]:
        """The factors on the input and on the output that give x₀."""
        determinant = self.a * self.q - self.b * self.p
        return self.q / determinant, -self.b / determinant

    def noise(self) -> tuple[Tensor, Tensor]:
        """The factors on the input and on the output that give ε."""
        determinant = self.a * self.q - self.b * self.p
        return -self.p / determinant, self.a / determinant


@dataclass(frozen=True)
class Prediction:
    """A prediction type on a process.

    `sample` always means the network's input. For variance-exploding models that is x/√(σ² + σ_data²), except that
    NCSN++ ("score") networks take x itself. With `unscaled`, for pipelines that scale it themselves, it is x₀ + σ·ε.

    With a `baseline`, the network gives only what the baseline's exact denoiser misses, scaled in each frequency.
    `plain` turns that into the prediction type's own output, which is what `scales` describes.
    """

    prediction_type: str = "epsilon"
    process: str = "vp"
    sigma_data: float = 0.5
    unscaled: bool = False
    baseline: Baseline | None = None

    def __post_init__(self) -> None:
        check_choice("`prediction_type`", self.prediction_type, PREDICTION_TYPES)
        check_choice("`process`", self.process, PROCESSES)
        check_number("sigma_data", self.sigma_data, 1e-9, 1e9)

    @property
    def predicts_noise_only(self) -> bool:
        """Such an output says nothing about x₀ at zero SNR."""
        return self.prediction_type in ("epsilon", "score")

    def _input(self, alpha: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        if self.unscaled:
            return PROCESSES["ve"].rescale(alpha, sigma)
        if self.process == "ve" and self.prediction_type != "score":
            deviation = torch.hypot(sigma, self.sigma_data * alpha)
            return alpha / deviation, sigma / deviation
        return PROCESSES[self.process].rescale(alpha, sigma)

    def _target(self, alpha: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        one = torch.ones_like(alpha)
        match self.prediction_type:
            case "epsilon":
                return 0 * one, one
            case "sample":
                return one, 0 * one
            case "v_prediction":
                return -sigma, alpha
            case "flow_prediction":
                return -one, one
            case "negated_flow":
                return one, -one
            case "score":
                return 0 * one, -1 / PROCESSES[self.process].rescale(alpha, sigma)[1]
        deviation = torch.hypot(sigma, self.sigma_data * alpha) * (1 if self.prediction_type == "edm" else -1)
        return sigma / self.sigma_data / deviation, -self.sigma_data * alpha / deviation

    def input_scales(self, log_snr: Tensor) -> tuple[Tensor, Tensor]:
        return self._input(*unit_alpha_sigma(log_snr))

    def input_gain(self, log_snr: Tensor) -> Tensor:
        """The network's input over the unit-variance state α·x₀ + σ·ε."""
        return self.input_scales(log_snr)[1] / unit_alpha_sigma(log_snr)[1]

    def scales(self, log_snr: object) -> Scales:
        unit = unit_alpha_sigma(as_float64(log_snr))
        return Scales(*self._input(*unit), *self._target(*unit))

    def error_ratio(self, log_snr: Tensor) -> Tensor:
        """Squared error in x₀ for each unit of squared error in the output: the one rule behind every loss weight."""
        alpha, sigma = unit_alpha_sigma(log_snr)
        p, q = self._target(alpha, sigma)
        return (sigma / (alpha * q - sigma * p)).square()

    def _batch_scales(self, log_snr: object, like: Tensor) -> Scales:
        scales = torch.stack(self.scales(log_snr)).to(torch.promote_types(like.dtype, torch.float32))
        return Scales(*to_device(scales, like.device).view(4, -1, 1, 1, 1))

    def plain(self, output: Tensor, sample: Tensor, log_snr: object) -> Tensor:
        """What a network without a `baseline` would output."""
        if self.baseline is None:
            return output
        spectra, scales = self.baseline.spectra(sample), self._batch_scales(log_snr, sample)
        missed = spectra.deviation(*scales) * spectra.basis.forward(output)
        return spectra.basis.inverse(spectra.expected(sample, *scales) + missed)

    def from_plain(self, plain: Tensor, sample: Tensor, log_snr: object) -> Tensor:
        """The inverse of `plain`."""
        if self.baseline is None:
            return plain
        spectra, scales = self.baseline.spectra(sample), self._batch_scales(log_snr, sample)
        missed = spectra.basis.forward(plain) - spectra.expected(sample, *scales)
        return spectra.basis.inverse(missed / spectra.deviation(*scales))

    def plain_error(self, error: Tensor, log_snr: object, in_pixels: bool = True) -> Tensor:
        """The error in the plain output, for this error in the network's. Unless `in_pixels`, its spectrum."""
        assert self.baseline
        spectra, scales = self.baseline.spectra(error), self._batch_scales(log_snr, error)
        spectrum = spectra.deviation(*scales) * spectra.basis.forward(error)
        return spectra.basis.inverse(spectrum) if in_pixels else spectrum

    def target(self, x0: Tensor, noise: Tensor, log_snr: object) -> Tensor:
        """What the network should output."""
        unit = unit_alpha_sigma(as_float64(log_snr))
        p, q = self._target(*unit)
        if self.baseline is None:
            return mix(p, x0, q, noise)
        a, b = self._input(*unit)
        return self.from_plain(mix(p, x0, q, noise), mix(a, x0, b, noise), log_snr)

    def to_x0(self, output: Tensor, sample: Tensor, log_snr: object) -> Tensor:
        """The denoised estimate."""
        on_sample, on_output = self.scales(log_snr).x0()
        return mix(on_sample, sample, on_output, self.plain(output, sample, log_snr))

    def to_noise(self, output: Tensor, sample: Tensor, log_snr: object) -> Tensor:
        """The estimate of ε."""
        on_sample, on_output = self.scales(log_snr).noise()
        return mix(on_sample, sample, on_output, self.plain(output, sample, log_snr))

    def from_x0(self, x0: Tensor, sample: Tensor, log_snr: object) -> Tensor:
        """The output that stands for a denoised estimate."""
        a, b, p, q = self.scales(log_snr)
        return self.from_plain(mix(q / b, sample, p - q * a / b, x0), sample, log_snr)

    def to_score(self, output: Tensor, sample: Tensor, log_snr: object) -> Tensor:
        """∇ₓ ln p(x) = −ε/σ, for the process's own x."""
        _, sigma = PROCESSES[self.process].alpha_sigma(log_snr)
        return -self.to_noise(output, sample, log_snr) / per_sample(sigma, sample)

    def from_score(self, score: Tensor, sample: Tensor, log_snr: object) -> Tensor:
        """The output that stands for a score."""
        a, b, p, q = self.scales(log_snr)
        _, sigma = PROCESSES[self.process].alpha_sigma(log_snr)
        return self.from_plain(mix(p / a, sample, (p * b / a - q) * sigma, score), sample, log_snr)
