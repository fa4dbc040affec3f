"""One pass of a solver down a grid: the state that `step()` keeps between calls."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from diffusers_schedules.schedules.predictions import Prediction, without_variance
from diffusers_schedules.solvers.clipping import Clip
from diffusers_schedules.solvers.plan import NOISE_COLUMN, Solver, advance, coefficient_table, levels_of
from diffusers_schedules.solvers.single_step import DDPM, Euler


@dataclass
class Run:
    """`solver` on `log_snr`, the level of each call and then the final one, from call `first` on."""

    solver: Solver
    prediction: Prediction
    log_snr: Tensor
    first: int
    clip: Clip | None
    variance_type: str
    device: torch.device

    def __post_init__(self) -> None:
        log_snr = self.log_snr[self.first :]
        levels = levels_of(log_snr, self.prediction)
        # With clipping the solver is handed x̂₀, as if the model predicted that.
        seen = replace(self.prediction, prediction_type="sample") if self.clip else self.prediction
        table = coefficient_table(self.solver.steps(levels, self.prediction), log_snr, seen)
        # The forward kernel's deviation: the upper end of DDPM's range of variances.
        large = [now.b * math.sqrt(-math.expm1(now.log_snr - then.log_snr)) for now, then in pairwise(levels)]
        widest = torch.tensor(large, dtype=table.dtype) * (table[:, NOISE_COLUMN] > 0)
        self.stochastic = bool(widest.any())
        self.learns_variance = isinstance(self.solver, DDPM) and self.variance_type.startswith("learned")
        if isinstance(self.solver, DDPM) and self.variance_type.startswith("fixed_large"):
            table[:, NOISE_COLUMN] = widest
        table = torch.cat([torch.stack([*self.prediction.scales(log_snr[:-1]).x0(), widest], dim=1), table], dim=1)
        self.rows: list[list[float]] = table.tolist()
        self.table = table.float().to(self.device, non_blocking=True)
        self.history: tuple[Tensor, ...] = ()

    @classmethod
    def first_order(cls, run: "Run") -> Any:
        """Plain Euler steps over the levels of `run`."""
        return cls(Euler(), run.prediction, run.log_snr, 0, run.clip, run.variance_type, run.device)

    def on_levels(self, log_snr: Tensor) -> "Run":
        return replace(self, log_snr=log_snr)

    def denoised(self, index: int, output: Tensor, sample: Tensor) -> Tensor:
        """x̂₀ as the solver sees it, in float32."""
        on_sample, on_output = self.rows[index - self.first][:2]
        x0 = on_sample * sample.float() + on_output * without_variance(output, sample).float()
        return self.clip(x0) if self.clip else x0

    def step(self, index: int, output: Tensor, sample: Tensor, generator: Any) -> Tensor:
        compiling = torch.compiler.is_compiling()
        row: Any = self.table[index - self.first].unbind() if compiling else self.rows[index - self.first]
        on_sample, on_output, widest, *row = row
        dtype, variance = sample.dtype, None
        if dtype not in (torch.float32, torch.float64):
            sample = sample.float()
        if output.dtype != sample.dtype:
            output = output.to(sample.dtype)
        if output.shape != sample.shape:
            output, variance = _split_variance(output, sample)
        if self.clip:
            output = self.clip(on_sample * sample + on_output * output)
        noise = None
        if self.stochastic and (compiling or row[NOISE_COLUMN]):
            noise = randn_tensor(sample.shape, generator=generator, device=sample.device, dtype=sample.dtype)
            if self.learns_variance and variance is not None:
                noise = noise * self._learned_widening(variance, row[NOISE_COLUMN], widest)
        history, result = advance(row, self.history, sample, output, noise)
        self.history = history if index - self.first + 1 < len(self.rows) else ()
        return result if result.dtype == dtype else result.to(dtype)

    def _learned_widening(self, variance: Tensor, narrowest: Any, widest: Any) -> Tensor:
        if self.variance_type == "learned":
            return variance.sqrt() / (narrowest + 1e-30)
        return ((widest + 1e-30) / (narrowest + 1e-30)) ** ((variance + 1) / 2)


def _split_variance(output: Tensor, sample: Tensor) -> tuple[Tensor, ...]:
    if sample.ndim < 2 or output.shape != (len(sample), 2 * sample.shape[1], *sample.shape[2:]):
        raise ValueError(f"`model_output` has shape {tuple(output.shape)}, but `sample` has {tuple(sample.shape)}.")
    return output.chunk(2, dim=1)
