"""Lets the losses read diffusers' own schedulers."""

from weakref import WeakKeyDictionary

import torch
from diffusers import SchedulerMixin

from diffusers_schedules.interop.stock_noise import FlowShift, formula_clock, stock_prediction, table_clock
from diffusers_schedules.losses.training_noise import TrainingNoise, training_noise
from diffusers_schedules.schedules.base import as_float64
from diffusers_schedules.schedules.modifiers import Shifted
from diffusers_schedules.schedules.noise_model import NoiseModel

# What diffusers' σ-based classes store in place of a zero terminal ᾱ.
STOCK_ZERO = 2.0**-24

_known: WeakKeyDictionary[SchedulerMixin, tuple[object, object, object, TrainingNoise]] = WeakKeyDictionary()


@training_noise.register(SchedulerMixin)
def _cached(scheduler: SchedulerMixin) -> TrainingNoise:
    """Scripts replace or edit the table and the config, and noising moves the table to the device."""
    table, config = getattr(scheduler, "alphas_cumprod", None), scheduler.config
    edits = config.get("prediction_type"), 0 if table is None or table.is_inference() else table._version
    known = _known.get(scheduler)
    if not known or known[0] is not table or known[1] is not config or known[2] != edits:
        _known[scheduler] = known = table, config, edits, _read(scheduler)
    return known[3]


@torch.inference_mode(False)
def _read(scheduler: SchedulerMixin) -> TrainingNoise:
    config = scheduler.config
    prediction = stock_prediction(config)
    if clock := formula_clock(config, prediction, type(scheduler).__name__):
        drawn = Shifted(clock.schedule, FlowShift.of(config).log_snr()) if prediction.process == "flow" else None
    elif hasattr(scheduler, "alphas_cumprod"):
        table = as_float64(scheduler.alphas_cumprod).cpu().clone()
        if config.get("rescale_betas_zero_snr") and table[-1] <= STOCK_ZERO:
            table[-1] = 0
        # In float32, neighbouring entries may be equal.
        clock = table_clock((1 - table / torch.nn.functional.pad(table[:-1], (1, 0), value=1)).clamp(min=1e-12))
        drawn = clock.schedule  # type: ignore[assignment]
    else:
        return training_noise.dispatch(object)(scheduler)
    model = NoiseModel(clock, prediction, clock.schedule.log_snr_range)
    return TrainingNoise(model, drawn, discrete=clock.counts_from_zero, stock=True)
