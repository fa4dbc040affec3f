"""`TunedScheduler`: a sampler fitted to one model by `tune`."""

import base64
import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from diffusers_schedules.checks import check_count
from diffusers_schedules.interop.custom_grids import to_clean_end
from diffusers_schedules.interop.fitted import FittedRun, refined_steps, term_counts
from diffusers_schedules.interop.run import Run
from diffusers_schedules.interop.scheduler import LogSNRScheduler, Numbers
from diffusers_schedules.schedules.base import as_float64
from diffusers_schedules.schedules.predictions import without_variance
from diffusers_schedules.solvers.refiner import VIEWS, Refiner, part_sizes
from diffusers_schedules.solvers.spectrum import band_count

MAX_SAMPLE_SIZE = 2**28


def encode(values: Tensor, dtype: str = "<f4") -> str:
    """Little-endian floats in base64: exact, and a quarter of the size of a JSON list."""
    return base64.b64encode(values.detach().cpu().numpy().astype(dtype).tobytes()).decode()


def decode(text: str, dtype: str = "<f4") -> Tensor:
    values = torch.from_numpy(np.frombuffer(base64.b64decode(text, validate=True), dtype).astype(np.float32))
    if not values.isfinite().all():
        raise ValueError("it holds a non-finite number")
    return values


def encode_refiner(refiner: Refiner) -> str:
    return encode(torch.cat([refiner.weights, refiner.scales]), "<f2")


def decode_refiner(text: str, shape: tuple[int, ...]) -> Refiner:
    channels, _, _ = shape
    return Refiner(*decode(text, "<f2").split([sum(part_sizes(channels)), VIEWS * channels + 1]))


def request_of(sigmas: Numbers | None, mu: float | None) -> list[float]:
    """What a flow pipeline asked for besides the step count. It changes with the image size."""
    return [round(float(value), 5) for value in [*([] if sigmas is None else sigmas), *([] if mu is None else [mu])]]


class TunedScheduler(LogSNRScheduler):
    """What `tune` returns. It saves, loads and pushes like any scheduler.

    With a step count, sample shape or img2img strength that it was not fitted for, it is the untuned `LogSNRScheduler`.
    """

    own_defaults: ClassVar[dict[str, Any]] = {"tuned": None}

    def _prepare(self, config: dict[str, Any]) -> None:
        super()._prepare(config)
        self._fits: dict[int, tuple[dict[str, Any], list[Tensor], dict[int, Refiner]]] = {}
        if (tuned := config["tuned"]) is None:
            return
        try:
            self._shape = tuple(tuned["shape"])
            check_count("the size of `shape`", math.prod(self._shape), most=MAX_SAMPLE_SIZE)
            bands = band_count(self._shape)
            self._mean = decode(tuned["mean"]) if tuned["mean"] else None
            for calls, fit in tuned["fits"].items():
                refiners = [decode_refiner(text, self._shape) for text in fit.get("refiners", [])]
                counts = term_counts(int(calls), bool(refiners))
                if len(fit["log_snr"]) != int(calls):
                    raise ValueError("a fit has the wrong number of levels")
                gains = list(decode(fit["gains"]).view(sum(counts), bands).split(counts))
                self._fits[int(calls)] = (
                    fit,
                    gains,
                    dict(zip(refined_steps(int(calls)), refiners, strict=bool(refiners))),
                )
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"The config's `tuned` entry is damaged ({error!r}); restore it or tune again.") from None

    @property
    def report(self) -> dict[int, dict[str, float]]:
        """For each step count, the RMSE "before" and "after" tuning, on noise that the fit never saw."""
        return {int(calls): dict(errors) for calls, errors in (self.config["tuned"] or {}).get("report", {}).items()}

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: torch.device | str | None = None,
        timesteps: Numbers | None = None,
        sigmas: Numbers | None = None,
        mu: float | None = None,
    ) -> None:
        super().set_timesteps(num_inference_steps, device, timesteps, sigmas, mu)
        fit, gains, refiners = self._fits.get(len(self._told), (None, [], {}))
        if fit is None or timesteps is not None or fit["request"] != request_of(sigmas, mu):
            return
        self._untuned = self._started(), self._told
        grid = to_clean_end(as_float64(fit["log_snr"]))
        self._run = FittedRun.first_order(self.plan_levels(grid, device))
        self._run.fit_with(self._shape, self._mean, gains, refiners)

    def _fall_back(self, retime: bool) -> None:
        """Hand over to the untuned solver; with `retime` on its own grid, written into the pipeline's `timesteps`."""
        if retime:
            self._run, self._told = self._untuned
            with torch.inference_mode(self.timesteps.is_inference()):
                self.timesteps.copy_(torch.tensor(self._told), non_blocking=True)
        else:
            self._run = self._untuned[0].on_levels(self._started().log_snr)
        super()._restart(self.begin_index or 0)

    def _restart(self, index: int) -> Run:
        if index and isinstance(self._run, FittedRun):
            self._fall_back(retime=False)
        return super()._restart(index)

    def set_begin_index(self, begin_index: int = 0) -> None:
        """A later start is only noted: whether the grid may still change depends on what the pipeline does next."""
        if begin_index and isinstance(self._run, FittedRun):
            self.begin_index, self.step_index = begin_index, None
        else:
            super().set_begin_index(begin_index)

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        if isinstance(self._run, FittedRun) and self.begin_index and self.step_index is None:
            # img2img is about to start part-way, and has told the model nothing yet.
            self._fall_back(retime=True)
            timesteps = self.timesteps[self.begin_index]
        return super().add_noise(original_samples, noise, timesteps)

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor | float,
        sample: Tensor,
        eta: float = 0.0,
        generator: torch.Generator | list[torch.Generator] | None = None,
        return_dict: bool = True,
    ) -> Any:
        if isinstance(self._run, FittedRun) and (sample.shape[1:] != self._shape or self.begin_index):
            told, top = self._run.log_snr[0], self._untuned[0].log_snr[0]
            retime = not torch.compiler.is_compiling() and self._view_index(timestep) == 0
            self._fall_back(retime)
            if retime and told > top + 1e-3:
                # The first call was told of less noise than there is, and so saw too much of an image in it.
                x0 = self.prediction.to_x0(without_variance(model_output, sample), sample, told)
                model_output = self.prediction.from_x0(x0 * ((top - told) / 2).exp(), sample, top)
        return super().step(model_output, timestep, sample, eta, generator, return_dict)

    def __repr__(self) -> str:
        lines = [f"TunedScheduler for {self.prediction.prediction_type} on '{self.prediction.process}'"]
        for calls, errors in sorted(self.report.items()):
            line = f"  {calls} steps: held-out RMSE {errors['before']:.4f} untuned"
            if calls in self._fits:
                timesteps = self.clock.timesteps(self._fits[calls][0]["log_snr"]).tolist()
                told = ", ".join(f"{timestep:.4g}" for timestep in timesteps)
                line += f", {errors['after']:.4f} tuned; shape {self._shape}; timesteps {told}"
            lines.append(line if calls in self._fits else line + ", which tuning did not beat")
        return "\n".join(lines)
