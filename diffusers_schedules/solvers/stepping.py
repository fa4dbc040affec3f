"""The one pure function that carries a `Plan` out."""

from typing import NamedTuple

import torch
from torch import Tensor

from diffusers_schedules.schedules.predictions import without_variance
from diffusers_schedules.solvers.limiter import Trend, limited_weights
from diffusers_schedules.solvers.noise import keyed_noise, keys_of
from diffusers_schedules.solvers.plan import Factor, Plan, Row


class State(NamedTuple):
    """What a run carries between calls. `memory` is a correction's, and `keys` are the noise's."""

    place: int
    history: tuple[Tensor, ...] = ()
    memory: tuple[Tensor, ...] = ()
    keys: Tensor | None = None
    trend: Trend | None = None


def denoised(plan: Plan, index: int, output: Tensor, sample: Tensor) -> Tensor:
    """x̂₀ as the solver sees it, in at least float32."""
    return _denoised(plan, index, _plain(plan, index, without_variance(output, sample), sample), sample)


def _plain(plan: Plan, index: int, output: Tensor, sample: Tensor) -> Tensor:
    if plan.prediction.baseline is None:
        return output
    return plan.prediction.plain(output, sample, plan.log_snr[index])


def _denoised(plan: Plan, index: int, output: Tensor, sample: Tensor) -> Tensor:
    row, dtype = plan.row(index), torch.promote_types(sample.dtype, torch.float32)
    x0 = sample.to(dtype) * row.x0_sample
    _add_scaled(x0, output, row.x0_output)
    return plan.clip(x0) if plan.clip else x0


def step(plan: Plan, state: State, output: Tensor, sample: Tensor, noise: Tensor | None = None) -> tuple[State, Tensor]:
    """The next state and sample. No argument is modified.

    A stochastic plan that is given no `noise` derives it from the run's first sample.
    """
    index, history, memory, keys, trend = state
    row, dtype, last = plan.row(index), sample.dtype, index + 1 == plan.calls
    if dtype not in (torch.float32, torch.float64):
        sample = sample.float()
    if output.dtype != sample.dtype:
        output = output.to(sample.dtype)
    variance = None
    if output.shape != sample.shape:
        output, variance = _split_variance(output, sample)
    output = _plain(plan, index, output, sample)
    x0 = _denoised(plan, index, output, sample) if plan.clip or plan.correction else output
    seen = x0 if plan.clip else output
    entries, weights = _entries(row, history, sample, seen), row.history
    if column := plan.limit_column(index):
        trend, weights = limited_weights(column, entries, trend)
    result = sample * row.sample
    for term, weight in zip((seen, *entries), (row.output, *weights)):
        _add_scaled(result, term, weight)
    if plan.stochastic and draws_noise(row):
        if noise is None:
            keys = keys_of(sample) if keys is None else keys
            noise = keyed_noise(keys, index, sample)
        _add_scaled(result, noise * _widening(plan, row, variance) if variance is not None else noise, row.noise)
    if plan.correction:
        memory, result = plan.correction(plan, index, memory, x0, sample, result)
    elif last and plan.clip and plan.ends_clean:
        result = plan.clip.bounded(result)
    state = State(index + 1) if last else State(index + 1, entries[:-1], memory, keys, trend)
    return state, result if result.dtype == dtype else result.to(dtype)


def draws_noise(row: Row) -> bool:
    return isinstance(row.noise, Tensor) or row.noise != 0


def _add_scaled(total: Tensor, term: Tensor, factor: Factor) -> None:
    if isinstance(factor, Tensor):
        total.addcmul_(term, factor)
    elif factor:
        total.add_(term, alpha=factor)


def _entries(row: Row, history: tuple[Tensor, ...], sample: Tensor, output: Tensor) -> tuple[Tensor, ...]:
    if isinstance(row.entry_output, Tensor) or row.entry_output != 1:
        entry = row.entry_output * output + row.entry_sample * sample
    else:
        entry = torch.add(output, sample, alpha=float(row.entry_sample))
    # Padding keeps the state's structure the same at every step; the padded entries have weight 0.
    return (entry, *history) if history else (entry,) * len(row.history)


def _split_variance(output: Tensor, sample: Tensor) -> tuple[Tensor, ...]:
    if sample.ndim < 2 or output.shape != (len(sample), 2 * sample.shape[1], *sample.shape[2:]):
        raise ValueError(f"`model_output` has shape {tuple(output.shape)}, but `sample` has {tuple(sample.shape)}.")
    return output.chunk(2, dim=1)


def _widening(plan: Plan, row: Row, variance: Tensor) -> Factor:
    """A learned deviation over the row's own."""
    tiny = 1e-30
    if plan.variance_type == "learned":
        return variance.sqrt() / (row.noise + tiny)
    if plan.variance_type == "learned_range":
        return ((row.widest_noise + tiny) / (row.noise + tiny)) ** ((variance + 1) / 2)
    return 1.0
