"""Noise schedules, loss weights, fast samplers and a trainer for diffusers.

Import this package before loading a pipeline that uses it: diffusers imports nothing on a repository's say-so.
"""

from importlib import import_module
from typing import Any

from diffusers import SchedulerMixin

from diffusers_schedules.interop.pipeline import LogSNRPipeline
from diffusers_schedules.interop.registration import register
from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.interop.tune import tune
from diffusers_schedules.interop.tuned import TunedScheduler
from diffusers_schedules.interop.units import bits_per_dim, invert, sample
from diffusers_schedules.interop.variants import LearnedScheduler, ShiftedCosineScheduler, VEGeometricScheduler
from diffusers_schedules.losses.callbacks import (
    DebiasedCallback,
    EDMCallback,
    LossCallback,
    MinSNRCallback,
    P2Callback,
    SigmoidCallback,
    VariationalBoundCallback,
)
from diffusers_schedules.losses.noise_samplers import NoiseSampler
from diffusers_schedules.losses.objective import DiffusionLoss
from diffusers_schedules.plugins import PluginError, callback_class, scheduler_class
from diffusers_schedules.schedules.base import BetaTable, Schedule
from diffusers_schedules.schedules.baseline import Baseline
from diffusers_schedules.schedules.curves import (
    CosineSchedule,
    EDMSchedule,
    FlowSchedule,
    GeometricSchedule,
    InterpolatedCosineSchedule,
    LaplaceSchedule,
    LinearSchedule,
    ScaledLinearSchedule,
    ShiftedCosineSchedule,
    SigmoidSchedule,
)
from diffusers_schedules.schedules.modifiers import Shifted, Stretched, ZeroTerminalSNR
from diffusers_schedules.schedules.predictions import Prediction
from diffusers_schedules.schedules.processes import Flow, VarianceExploding, VariancePreserving
from diffusers_schedules.solvers.grids import Grid
from diffusers_schedules.solvers.plan import Solver, Step

__all__ = [
    "Baseline",
    "BetaTable",
    "CosineSchedule",
    "DebiasedCallback",
    "DiffusionLoss",
    "EDMCallback",
    "EDMSchedule",
    "Flow",
    "FlowSchedule",
    "GeometricSchedule",
    "Grid",
    "InterpolatedCosineSchedule",
    "LaplaceSchedule",
    "LearnedScheduler",
    "LinearSchedule",
    "LogSNRPipeline",
    "LogSNRScheduler",
    "LossCallback",
    "MinSNRCallback",
    "NoiseSampler",
    "P2Callback",
    "PluginError",
    "Prediction",
    "ScaledLinearSchedule",
    "Schedule",
    "SchedulerMixin",
    "Shifted",
    "ShiftedCosineSchedule",
    "ShiftedCosineScheduler",
    "SigmoidCallback",
    "SigmoidSchedule",
    "Solver",
    "Step",
    "Stretched",
    "TunedScheduler",
    "VEGeometricScheduler",
    "VarianceExploding",
    "VariancePreserving",
    "VariationalBoundCallback",
    "ZeroTerminalSNR",
    "bits_per_dim",
    "callback_class",
    "invert",
    "sample",
    "scheduler_class",
    "tune",
]

# These pull in accelerate, datasets, transformers or matplotlib, so they load on first use.
_LAZY = {
    "TrainingSettings": "training.settings",
    "train": "training.trainer",
    "load_ema": "training.averages",
    "validation_loss": "losses.validation",
    "compare": "evaluation.compare",
    "evaluate": "evaluation.evaluate",
    "plot": "evaluation.plots",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


register()
