"""A stand-in for the model near its reference trajectories, through which a fit can take gradient steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.tuning.errors import mean_square
from diffusers_schedules.tuning.reference import Reference
from diffusers_schedules.tuning.sampler import Fit, Memory
from diffusers_schedules.tuning.spectrum import BANDS, Spectrum

TINY = 1e-12
Rows = Tensor | slice
# x̂₀ for the sample at a call.
Answer = Callable[[int, Tensor], Tensor]


class Response(NamedTuple):
    """How x̂₀ leaves the reference's when the sample does, at one call.

    Each band has a `slope`. For each tile, a real run showed one `error` of the sample, and what the slopes left
    `unexplained`. An error in any other direction is taken to do as much harm, `doubt` times its size, at random.
    """

    slope: Tensor
    doubt: Tensor
    error: Tensor | None = None
    unexplained: Tensor | None = None

    @staticmethod
    def measured(spectrum: Spectrum, error: Tensor, answer: Tensor) -> "Response":
        energy = mean_square(error) + TINY
        # The few trajectories that go astray must not set the slopes.
        pair = spectrum.forward(torch.stack([error, answer]))
        products = spectrum.products(pair * (energy + 0.3 * energy.mean()).rsqrt())
        slope = (products[:, 0, 1] / (products[:, 0, 0] + TINY)).float()[None]
        unexplained = answer - spectrum.combine(slope, pair[:1])
        return Response(slope, (mean_square(unexplained) / energy).sqrt(), error, unexplained)

    def __call__(self, spectrum: Spectrum, error: Tensor, rows: Rows, signs: Tensor | None) -> Tensor:
        answer = spectrum.combine(self.slope, spectrum.forward(error)[None])
        if self.error is not None and self.unexplained is not None:
            seen = self.error[rows]
            share = (error * seen).mean((1, 2, 3), keepdim=True) / (mean_square(seen) + TINY)
            answer, error = answer + share * self.unexplained[rows], error - share * seen
        if signs is None:
            return answer
        # Another tile's error has the right spectrum, and nothing to do with this one.
        return answer + signs * (self.doubt[rows] * error).roll(1, 0)


class Call(NamedTuple):
    """`noise` is the sample less its signal, and `stepped` where a first-order step leads."""

    sample: Tensor
    memory: Memory
    noise: Tensor
    stepped: Tensor


@dataclass
class Surrogate:
    """For calls at `log_snr`, where the reference has the samples `path`, and their x̂₀ `denoised`.

    Runs begin with `start`, whose x̂₀ is `opening`. `responses` has one for each later call.
    """

    reference: Reference
    spectrum: Spectrum
    log_snr: Tensor
    path: Tensor
    denoised: Tensor
    start: Tensor
    opening: Tensor
    responses: list[Response]

    @staticmethod
    def blind(reference: Reference, spectrum: Spectrum, log_snr: Tensor) -> "Surrogate":
        """Before any real run: the model is taken to answer as it did on the reference."""
        deaf = [Response(reference.results.new_zeros(1, BANDS), 0 * mean_square(reference.results))] * len(log_snr)
        path, denoised = reference.at(log_snr)
        return Surrogate(reference, spectrum, log_snr, path, denoised, reference.samples[0], denoised[0], deaf[1:])

    def replayed(self, fit: Fit, denoised: Tensor) -> list[Tensor]:
        """The sample at each call and the result, in a run of `fit` in which the model gave `denoised`."""
        return [call.sample for call in self.calls(fit, slice(None), lambda index, _: denoised[index])]

    def after_run(self, fit: Fit, denoised: Tensor) -> "Surrogate":
        """The one that agrees with a real run of `fit`, in which the model gave `denoised`."""
        samples = self.replayed(fit, denoised)
        responses = [
            Response.measured(self.spectrum, samples[index] - self.path[index], denoised[index] - self.denoised[index])
            for index in range(1, len(denoised))
        ]
        return replace(self, opening=denoised[0].clone(), responses=responses)

    def part_way(self, reference: Reference, log_snr: Tensor) -> "Surrogate":
        """For other runs, which start at `log_snr[0]`. Each call responds like the nearest of these."""
        nearest = (log_snr[1:, None] - self.log_snr[1:]).abs().argmin(1).tolist()
        rows = torch.arange(len(reference.results)) % len(self.start)
        responses = [Response(self.responses[place].slope, self.responses[place].doubt[rows]) for place in nearest]
        return replace(Surrogate.blind(reference, self.spectrum, log_snr), responses=responses)

    def answers(self, rows: Rows, signs: Tensor | None = None) -> Answer:
        """With random `signs[call, row]`, they include the doubt."""

        def answer(index: int, sample: Tensor) -> Tensor:
            if not index:
                return self.opening[rows]
            error, sign = sample - self.path[index, rows], None if signs is None else signs[index]
            return self.denoised[index, rows] + self.responses[index - 1](self.spectrum, error, rows, sign)

        return answer

    def calls(self, fit: Fit, rows: Rows, answer: Answer) -> Iterator[Call]:
        """A run of `fit`. Each call is given before its step is taken, and a last one has the result as its sample."""
        signal, spread = (scale.float().unbind() for scale in self.reference.prediction.input_scales(fit.log_snr))
        sample, mean = self.start[rows], self.reference.mean
        memory = Memory.at_start(self.spectrum, sample, None if mean is None else mean[rows])
        for index in range(len(signal)):
            stepped = denoised = answer(index, sample)
            memory, noise = memory.after(self.spectrum, denoised), sample - signal[index] * denoised
            if index + 1 < len(signal):
                stepped = signal[index + 1] * denoised + spread[index + 1] / spread[index] * noise
            yield Call(sample, memory, noise, stepped)
            memory, change = fit.correction(index, self.spectrum, memory, noise)
            sample = stepped + change
        yield Call(sample, memory, noise, stepped)
