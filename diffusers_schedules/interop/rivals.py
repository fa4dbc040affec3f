"""The stock schedulers that suit a model, made to run in whichever pipeline holds it."""

import inspect
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import diffusers
import torch
from diffusers import SchedulerMixin
from torch import Tensor

from diffusers_schedules.interop.export import to_diffusers
from diffusers_schedules.interop.spec import SchedulerSpec
from diffusers_schedules.interop.stock import Config
from diffusers_schedules.schedules.noise_model import NoiseModel

DDIM, EULER = "DDIMScheduler", "EulerDiscreteScheduler"
DPM, UNIPC, DEIS = "DPMSolverMultistepScheduler", "UniPCMultistepScheduler", "DEISMultistepScheduler"
LEADING, LINSPACE, TRAILING = ({"timestep_spacing": spacing} for spacing in ("leading", "linspace", "trailing"))
KARRAS, THIRD = {"use_karras_sigmas": True}, {"solver_order": 3}
# By process: each class with the options that people give it.
USUAL: dict[str, dict[str, list[Config]]] = {
    "vp": {
        DDIM: [LEADING, TRAILING],
        EULER: [LINSPACE, KARRAS],
        DPM: [LINSPACE, LEADING, KARRAS, {**THIRD, **KARRAS}],
        UNIPC: [LINSPACE, KARRAS, {**THIRD, **TRAILING}],
        DEIS: [LINSPACE, KARRAS],
    },
    "flow": {"FlowMatchEulerDiscreteScheduler": [{}], DPM: [{}], UNIPC: [{}, THIRD], DEIS: [{}]},
    "ve": {"EDMEulerScheduler": [{}], "EDMDPMSolverMultistepScheduler": [{}]},
}


def _tolerant(stock: type[SchedulerMixin]) -> type:
    """`stock`, passing over what pipelines hand to every scheduler: a generator, and a flow's `sigmas` and `mu`."""
    takes_generator = "generator" in inspect.signature(stock.step).parameters

    def set_timesteps(
        self: SchedulerMixin,
        num_inference_steps: int | None = None,
        device: torch.device | None = None,
        sigmas: list[float] | None = None,
        mu: float | None = None,
    ) -> None:
        stock.set_timesteps(self, num_inference_steps or len(() if sigmas is None else sigmas), device)

    def step(self: SchedulerMixin, *args: Tensor, generator: object = None, **kwargs: object) -> object:
        return stock.step(self, *args, **kwargs, **({"generator": generator} if takes_generator else {}))

    return type(stock.__name__, (stock,), {"set_timesteps": set_timesteps, "step": step})


def _completing(stock: type[SchedulerMixin], noise: NoiseModel) -> type:
    """`stock`, given the plain output of a network that only corrects a baseline."""

    def step(self: SchedulerMixin, output: Tensor, timestep: Tensor, sample: Tensor, **kwargs: object) -> object:
        plain = noise.prediction.plain(output, sample, noise.log_snr(timestep)).to(output.dtype)
        return stock.step(self, plain, timestep, sample, **kwargs)

    return type(stock.__name__, (stock,), {"step": step})


def stock_rivals(spec: SchedulerSpec, mu: float | None, scales_input: bool) -> Iterator[tuple[str, SchedulerMixin]]:
    """Each with its class name and options. A flow's are given the shift that `mu` stands for.

    Euler and EDM need a pipeline that `scales_input`.
    """
    noise = spec.noise
    if spec.baseline is not None:
        spec, scales_input = replace(spec, baseline=None), False
    if spec.flow.dynamic:
        fixed = {"use_dynamic_shifting": False, spec.flow.key: math.exp(-spec.flow.log_snr(mu) / 2)}
        spec = SchedulerSpec.parse({**spec.as_config(), **fixed}, spec.class_curve)
    for name, variants in USUAL[str(spec.process)].items():
        for options in variants if scales_input or not name.startswith(("Euler", "EDM")) else ():
            # A class that cannot hold this model's noise levels does not suit it.
            with suppress(ValueError):
                stock = _tolerant(getattr(diffusers, name))
                rival = to_diffusers(spec, _completing(stock, noise) if noise.prediction.baseline else stock, options)
                # Pipelines read keys of the model's own config, such as `base_shift`.
                rival.register_to_config(**{k: v for k, v in spec.others.items() if k not in rival.config})
                shown = {"use_flow_sigmas": True} if rival.config.get("use_flow_sigmas") else {}
                given = ", ".join(f"{key}={value!r}" for key, value in {**shown, **options}.items())
                yield f"{name}({given})", rival
