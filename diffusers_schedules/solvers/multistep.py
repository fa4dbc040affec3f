"""Solvers that reuse earlier model calls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from diffusers_schedules.checks import check_choice, check_count, check_number
from diffusers_schedules.schedules.predictions import Prediction
from diffusers_schedules.solvers.plan import NOISE, Level, Solver, Step
from diffusers_schedules.solvers.single_step import first_order_step

QUADRATURE = np.polynomial.legendre.leggauss(12)
# Step lengths in log-SNR: the longest with which a grid counts as steady, and the longest that is ever corrected.
LONGEST_STEADY, LONGEST_CORRECTED = 1.25, 2.0
FEWEST_CORRECTED = 16


@dataclass(frozen=True)
class Adams(Solver):
    """An Adams predictor-corrector on ε̂, integrated over σ/α.

    ε̂ is extrapolated as a polynomial in 1/(1 + (σ/`pivot`)^`power`), which flattens at high noise as ε̂ itself does;
    extrapolating x̂₀ would multiply the network's error by σ. The corrector revises each step with the next call, at no
    cost. It is unstable on long steps, so by default it is used only if the noisy half of the grid has none.
    """

    order: int = 2
    corrector: bool | None = None
    pivot: float = 0.13
    power: float = 0.74

    def __post_init__(self) -> None:
        check_count("order", self.order, 1, 4)
        check_choice("`corrector`", self.corrector, (True, False, None))
        check_number("pivot", self.pivot, above=0)
        check_number("power", self.power, above=0)

    def _integrals(self, sigmas: np.ndarray, newest: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Row i: the weights of `counts[i]` calls, from `newest[i]` backwards, in ∫ ε̂ dσ over step i."""
        # The integrand is smooth in σ^¼, all the way to σ = 0.
        low, high = sigmas[: len(newest), None] ** 0.25, sigmas[1 : len(newest) + 1, None] ** 0.25
        roots = low + (high - low) * (QUADRATURE[0] + 1) / 2
        measure = 2 * roots**3 * (high - low) * QUADRATURE[1]
        past = sigmas[(newest[:, None] - np.arange(self.order)).clip(min=0)]
        points, nodes = (1 / (1 + (sigma / self.pivot) ** self.power) for sigma in (roots**4, past))
        weights = np.zeros((len(newest), self.order + 1))
        for age in range(self.order):
            basis = measure.copy()
            for other in set(range(self.order)) - {age}:
                rows = counts > max(age, other)
                own, foreign = nodes[rows, age, None], nodes[rows, other, None]
                basis[rows] *= (points[rows] - foreign) / (own - foreign)
            weights[:, age] = basis.sum(1) * (counts > age)
        return weights

    def steps(self, levels: Sequence[Level], prediction: Prediction) -> list[Step]:
        log_snr = np.array([level.log_snr for level in levels]).clip(min=-60)
        sigmas, calls = np.exp(-log_snr / 2), np.arange(len(levels) - 1)
        counts, lengths = np.minimum(calls + 1, self.order), np.diff(log_snr[:-1])
        weights = self._integrals(sigmas, calls, np.where(calls == calls[-1], counts.clip(max=2), counts))
        steady = len(calls) >= FEWEST_CORRECTED and (lengths[1:][log_snr[2:-1] < 0] <= LONGEST_STEADY).all()
        if steady if self.corrector is None else self.corrector:
            revision = self._integrals(sigmas, calls[1:], counts[1:])
            revision[:, 1:] -= weights[:-1, :-1]
            weights[1:] += revision * (lengths[:, None] <= LONGEST_CORRECTED)
        # At zero SNR ε̂ is the sample itself and says nothing of x₀, so the first step is taken from x̂₀ directly.
        first = first_order_step(levels[0], levels[1])
        depth = max(1, np.count_nonzero(weights.any(axis=0)))
        signal = np.array([level.a for level in levels])[1:]
        later = zip((signal[1:] / signal[:-1]).tolist(), (signal[1:, None] * weights[1:, :depth]).tolist())
        return [
            Step(NOISE, first.sample, [0.0], denoised=first.history[0]),
            *(Step(NOISE, kept, history) for kept, history in later),
        ]


@dataclass(frozen=True)
class ToEstimate(Solver):
    """`solver`, ending at the last x̂₀. For calls that end at much noise however many they are, as Stable Audio's do."""

    solver: Solver

    def steps(self, levels: Sequence[Level], prediction: Prediction) -> list[Step]:
        *steps, last = self.solver.steps(levels, prediction)
        return [*steps, Step(last.remember, 0.0, [0.0], denoised=1.0)]


@dataclass(frozen=True)
class DPMSolver(Solver):
    """DPM-Solver++ 2M (Lu 2022): x̂₀ is extrapolated linearly in log-SNR to the middle of the step."""

    def _held(self, now: Level, then: Level) -> Step:
        return first_order_step(now, then)

    def steps(self, levels: Sequence[Level], prediction: Prediction) -> list[Step]:
        steps, before = [], -math.inf
        for now, then in pairwise(levels):
            step = self._held(now, then)
            if math.isfinite(before) and math.isfinite(then.log_snr):
                reach = (then.log_snr - now.log_snr) / (now.log_snr - before) / 2
                step = step._replace(history=[step.history[0] * (1 + reach), -step.history[0] * reach])
            steps.append(step)
            before = now.log_snr
        return steps


@dataclass(frozen=True)
class SDEDPMSolver(DPMSolver):
    """DPM-Solver++ 2M for the reverse SDE."""

    def _held(self, now: Level, then: Level) -> Step:
        return first_order_step(now, then, eta=1.0)
