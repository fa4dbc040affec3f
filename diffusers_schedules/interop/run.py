"""The run that one thread has under way, and its place in it."""

import copy
import math
import threading
from dataclasses import dataclass, field

import torch
from torch import Tensor

from diffusers_schedules.interop.request import Request
from diffusers_schedules.interop.spec import SchedulerSpec
from diffusers_schedules.solvers.plan import Plan
from diffusers_schedules.solvers.stepping import State


@dataclass
class Run:
    """`timesteps` is the plan's, on the device. `shown` is what `scheduler.timesteps` gives, which users may replace.

    `moved` is an img2img run's first timestep before and after it was moved. `on_time` marks the tokens that have been
    at the run's level in every call. `before` is the plan and state before the last call, if a pipeline may go back.
    """

    spec: SchedulerSpec
    request: Request
    plan: Plan
    init_noise_sigma: float
    timesteps: Tensor
    shown: Tensor
    state: State = field(default_factory=lambda: State(0))
    begin_index: int | None = None
    started: bool = False
    moved: tuple[float, float] | None = None
    on_time: Tensor | None = None
    before: tuple[Plan, State] | None = None

    def place_of(self, timestep: Tensor | float) -> int:
        """Pipelines pass views of `timesteps`, whose address gives their place without reading a GPU's memory."""
        if torch.compiler.is_compiling():
            return self.state.place
        if isinstance(timestep, Tensor):
            place = (timestep.data_ptr() - self.timesteps.data_ptr()) // self.timesteps.element_size()
            if 0 <= place < self.plan.calls:
                return place
        given, told = torch.as_tensor(timestep).flatten(), self.plan.timesteps
        value, expected = given[0].item(), self.state.place
        if given.is_floating_point():
            matches = (told - value).abs() <= max(1e-6, torch.finfo(given.dtype).eps) * abs(value) + 1e-9
        else:
            matches = (told.floor() == value) | (told.round() == value)
        if expected < len(told) and matches[expected]:
            return expected
        if not matches.any() or math.isnan(value):
            cure = "`add_noise` moved them, so loop over a slice, not a copy" if self.moved else "pass those unchanged"
            raise ValueError(f"`timestep` {value} is not one of `scheduler.timesteps`; {cure}.")
        return int(torch.where(matches, (told - value).abs(), math.inf).argmin())


class Runs(threading.local):
    """Each thread's own `run`. One that never set its timesteps takes those that were set last, kept in `latest`."""

    def __init__(self, latest: list[Run]) -> None:
        self.latest, self._leads = latest, False
        self._followed: Run | None = None
        self._run: Run | None = None

    @property
    def run(self) -> Run | None:
        if not self._leads and self.latest and self._followed is not (latest := self.latest[0]):
            self._followed, self._run = latest, copy.copy(latest)
        return self._run

    def start(self, run: Run) -> None:
        self._leads, self._run, self.latest[:] = True, run, [copy.copy(run)]

    def __reduce__(self) -> tuple[type, tuple[list[Run]]]:
        """A copy carries on from where this thread is."""
        return Runs, ([copy.copy(self.run)] if self.run else [],)
