"""What the solver "adams" and the grid "auto" stand for, which depends on the kind of model."""

import math

from diffusers_schedules.interop.spec import SchedulerSpec
from diffusers_schedules.solvers.grids import AutoGrid, Grid
from diffusers_schedules.solvers.guided import USUAL_SCALE, DampedAdams, GuidedGrid
from diffusers_schedules.solvers.multistep import Adams
from diffusers_schedules.solvers.plan import Solver


def _guided_scale(spec: SchedulerSpec, mu: float | None) -> float | None:
    """For an imported flow model or one on Stable Diffusion's curve, the σ/α around which its images take shape."""
    if spec.source and spec.process == "flow":
        return math.exp(-spec.flow.log_snr(mu) / 2)
    if spec.process == "vp" and spec.others.get("beta_schedule") == "scaled_linear":
        return USUAL_SCALE * math.exp(-spec.span().shift / 2)
    return None


def solver_of(spec: SchedulerSpec, mu: float | None = None) -> Solver:
    if spec.chosen_solver is not None and spec.chosen_solver != Adams():
        return spec.chosen_solver
    return DampedAdams(scale) if (scale := _guided_scale(spec, mu)) else Adams()


def is_adams(solver: Solver) -> bool:
    """Whether it is one of the two that "adams" stands for."""
    return isinstance(solver, Adams | DampedAdams)


def grid_of(spec: SchedulerSpec, mu: float | None = None) -> Grid:
    if spec.chosen_grid is not None and spec.chosen_grid != AutoGrid():
        return spec.chosen_grid
    return GuidedGrid(scale) if (scale := _guided_scale(spec, mu)) else AutoGrid()
