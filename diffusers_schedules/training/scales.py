"""How much noise it takes to hide a data set, measured on a batch of its samples."""

import torch
from torch import Tensor

# The mean log-SNR at which data that suits plain cosine is settled: from photographs at 64 px to white noise of σ = ½.
UNSHIFTED = (-2.0, 1.4)
MAX_SHIFT = 12.0
# Less variance than this share of the samples' energy is only rounding.
MOST_ROUNDING = 1e-8
# Sampling starts from noise without the data's mean, which biases the result by their ratio.
NOISE_OVER_MEAN = 10


def data_scales(samples: Tensor) -> tuple[float, float]:
    """(σ_data, σ_max): the root mean square, and at least the largest distance between two (Song & Ermon 2020)."""
    rows = samples.reshape(len(samples), -1)
    largest = max(torch.cdist(rows, rows).max().item(), NOISE_OVER_MEAN * rows.mean(0).norm().item(), 1.0)
    return max(rows.square().mean().sqrt().item(), 0.01), largest


def spectral_shift(samples: Tensor) -> float:
    """The least shift in log-SNR that brings the levels at which the samples' variance is settled within `UNSHIFTED`.

    A frequency of variance v is settled at log-SNR −ln v. Enlarging pictures f times multiplies every v by f², so that
    adds the whole resolution shift, −2 ln f; pictures that gain detail as they grow get less.
    """
    centred = samples - samples.mean(0) if len(samples) > 1 else samples
    spectra = (torch.fft.fftn(part, dim=tuple(range(1, part.ndim)), norm="ortho") for part in centred.split(64))
    power = torch.stack([spectrum.abs().square().sum(0) for spectrum in spectra]).sum(0) / len(samples)
    if not power.sum() > MOST_ROUNDING * samples[0].square().sum():
        return 0.0
    less_noise = max(_settled(power) - UNSHIFTED[1], 0)
    if samples.ndim == 4:
        # A picture's mean colour would outweigh the rest, and a baseline takes care of it.
        power[:, 0, 0] = 0
    shift = less_noise or min(_settled(power) - UNSHIFTED[0], 0)
    return round(min(max(shift, -MAX_SHIFT), MAX_SHIFT), 1) + 0.0


def _settled(power: Tensor) -> float:
    return -(torch.xlogy(power, power).sum() / power.sum().clamp(min=1e-30)).item()


def colour_share(pictures: Tensor, classes: Tensor) -> float:
    """The share of the variance of pictures' mean colours that their classes explain, beyond what chance would."""
    colours, (_, places, counts) = pictures.mean((2, 3)), classes.unique(return_inverse=True, return_counts=True)
    if not 1 < len(counts) < len(pictures):
        return 0.0
    means = colours.new_zeros(len(counts), colours.shape[1]).index_add_(0, places, colours) / counts[:, None]
    within = (colours - means[places]).square().sum() / (len(pictures) - len(counts))
    return 1 - ((within + 1e-12) / (colours.var(0).sum() + 1e-12)).item()
