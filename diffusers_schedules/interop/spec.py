"""`SchedulerSpec`: a config, parsed once into the pieces that it names."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from diffusers_schedules import plugins
from diffusers_schedules.checks import check_choice, check_count, check_number
from diffusers_schedules.interop.stock import IMPORTABLE, Config
from diffusers_schedules.interop.stock_noise import FlowShift, formula_clock, stock_betas, stock_prediction, table_clock
from diffusers_schedules.schedules.base import MAX_TRAIN_TIMESTEPS, Schedule
from diffusers_schedules.schedules.baseline import Baseline
from diffusers_schedules.schedules.clock import Clock
from diffusers_schedules.schedules.curves import FlowSchedule, GeometricSchedule
from diffusers_schedules.schedules.learned import LearnedCurve
from diffusers_schedules.schedules.modifiers import Shifted, Stretched, Truncated, ZeroTerminalSNR, finite_range
from diffusers_schedules.schedules.noise_model import NoiseModel
from diffusers_schedules.schedules.predictions import Prediction
from diffusers_schedules.schedules.specs import build_schedule, spec_of
from diffusers_schedules.solvers.grids import NOISY_ENOUGH, Grid, Span
from diffusers_schedules.solvers.plan import Solver

DEFAULT_PREDICTIONS = {"vp": "v_prediction", "ve": "edm", "flow": "flow_prediction"}
DEFAULT_CURVES = {"vp": "shifted-cosine", "ve": "geometric", "flow": "flow"}
VARIANCE_TYPES = ("fixed_small", "fixed_small_log", "fixed_large", "fixed_large_log", "learned", "learned_range")
# In log-SNR. Past the first, signal or noise is lost in float32 rounding; a larger shift leaves only one of them.
MAX_LEVEL, MAX_SHIFT = 46.0, 20.0


@dataclass(frozen=True, eq=False)
class SchedulerSpec:
    """Each field but the last two is the config key of its name; `LogSNRScheduler` documents them.

    `source` is the stock class that the clock came from. Without one, `clock` names its curve.
    `others` holds that class's keys, and those of a subclass. `class_curve` is the curve that the class stands for.
    """

    # What a trained network depends on, or what was chosen for its data. These survive a change of class.
    num_train_timesteps: int = 1000
    prediction_type: str | None = None
    process: str | None = None
    sigma_data: float = 0.5
    baseline: Config | None = None
    clock: plugins.Spec | None = None
    source: str | None = None
    log_snr_range: tuple[float, float] | None = None
    rescale_betas_zero_snr: bool = False
    variance_type: str | None = "fixed_small"
    clip_sample: bool = False
    clip_sample_range: float = 1.0
    # False if `clip_sample` came with an imported config, and not from the user.
    clip_all_solvers: bool = True
    thresholding: bool = False
    dynamic_thresholding_ratio: float = 0.995
    sample_max_value: float = 1.0
    # What each class supplies for itself.
    schedule: plugins.Spec | None = None
    resolution: float | tuple[int, int] | None = None
    base_resolution: float = 64
    log_snr_shift: float = 0.0
    discrete_time: bool = False
    solver: plugins.Spec | None = None
    grid: plugins.Spec | None = None

    others: Config = field(default_factory=dict)
    class_curve: str | None = None

    @classmethod
    def parse(cls, config: Config, class_curve: str | None = None) -> "SchedulerSpec":
        """A checked spec, with its clock, process and prediction type filled in so that no keyword can move them."""
        own = {key: value for key, value in config.items() if key in DEFAULTS}
        if config.get("trained_betas") is not None:
            own["num_train_timesteps"] = len(config["trained_betas"])
        spec = cls(**own, others={k: v for k, v in config.items() if k not in DEFAULTS}, class_curve=class_curve)
        spec._check_values()
        if spec.source:
            prediction = stock_prediction(spec.as_config())
            kind = spec.prediction_type or prediction.prediction_type
            spec = replace(spec, process=prediction.process, prediction_type=kind)
        else:
            spec = spec if spec.clock else spec._with_own_clock()
            kind = spec.prediction_type or DEFAULT_PREDICTIONS.get(str(spec.process), "epsilon")
            spec = replace(spec, prediction_type=kind)
        spec._check_pieces()
        return spec

    def as_config(self) -> Config:
        return {**self.others, **{key: getattr(self, key) for key in DEFAULTS}}

    def _check_values(self) -> None:
        check_choice("`source`", self.source, (None, *IMPORTABLE))
        least = 1 if self.source and "beta_schedule" not in self.others else 2
        check_count("num_train_timesteps", self.num_train_timesteps, least, MAX_TRAIN_TIMESTEPS)
        check_choice("`variance_type`", self.variance_type or "fixed_small", VARIANCE_TYPES)
        check_number("log_snr_shift", self.log_snr_shift, -MAX_SHIFT, MAX_SHIFT)
        check_number("clip_sample_range", self.clip_sample_range, above=0)
        check_number("sample_max_value", self.sample_max_value, above=0)
        check_number("dynamic_thresholding_ratio", self.dynamic_thresholding_ratio, 0, 1 + 1e-12)
        for name in ("rescale_betas_zero_snr", "clip_sample", "thresholding", "discrete_time"):
            check_choice(f"`{name}`", getattr(self, name), (True, False, None))

    def _check_pieces(self) -> None:
        if self.source and self.baseline is not None:
            raise ValueError(f"{self.source} would take this config and ignore its `baseline`; leave one of them out.")
        if self.noise.ends_in_pure_noise and self.noise.prediction.predicts_noise_only:
            raise ValueError(
                "At zero terminal SNR the input is the noise, so `prediction_type` 'epsilon' says nothing about the "
                "image; train with v-prediction, `prediction_type='v_prediction'`."
            )
        if self.discrete_time and not self.noise.clock.counts_steps:
            raise ValueError(f"`discrete_time` needs whole timesteps, and a model of {self.source} has none.")
        for curve in (self.noise.clock.schedule, self.training_curve):
            noisy, clean = curve.log_snr_range
            # A table's own end may be as noisy as it likes: sampling does not start there.
            too_noisy = self.noise.prediction.process == "ve" and noisy < -MAX_LEVEL
            if too_noisy or abs(clean) > MAX_LEVEL or abs(curve.log_snr_shift) > MAX_SHIFT:
                raise ValueError(
                    f"These noise levels, from log-SNR {noisy:.3g} to {clean:.3g}, are too extreme for float32; keep "
                    "`sigma_min` and `sigma_max` between 1e-9 and 1e9, and a `shift` or `resolution` within a factor "
                    "of 10,000 of its base."
                )
        _ = self.chosen_solver, self.chosen_grid

    def _with_own_clock(self) -> "SchedulerSpec":
        curve = self._chosen_curve(None) or build_schedule(DEFAULT_CURVES.get(str(self.process), "shifted-cosine"))
        natural = {GeometricSchedule: "ve", FlowSchedule: "flow"}.get(type(curve), "vp")
        schedule = self.schedule or (None if self.resolution is None and not self._moves_curve else spec_of(curve))
        return replace(self, clock=spec_of(self._shifted(curve)), process=self.process or natural, schedule=schedule)

    def _chosen_curve(self, clock: Clock | None) -> Schedule | None:
        """The curve that the user or the class chose, before any resolution shift."""
        if self.schedule is None and self.class_curve == "geometric":
            most, least = (math.exp(-end / 2) for end in finite_range(clock.schedule if clock else GeometricSchedule()))
            given = self.others.get("sigma_min"), self.others.get("sigma_max")
            return GeometricSchedule(least if given[0] is None else given[0], most if given[1] is None else given[1])
        name = self.class_curve if self.schedule is None else self.schedule
        return None if name is None else build_schedule(name)

    def _shifted(self, curve: Schedule) -> Schedule:
        if self._moves_curve:
            # With its clean end moved to more noise too, a network would seldom practise removing the last grain.
            curve = (Stretched if self.log_snr_shift < 0 else Shifted)(curve, self.log_snr_shift)
        elif self.log_snr_shift:
            # The bounds on σ stay as given. The loss weight, the noise sampler and the grid still follow the shift.
            assert isinstance(curve, GeometricSchedule)
            factor = math.exp(self.log_snr_shift / 2)
            curve = Shifted(GeometricSchedule(curve.sigma_min * factor, curve.sigma_max * factor), self.log_snr_shift)
        return curve if self.resolution is None else Shifted.to_resolution(curve, self.resolution, self.base_resolution)

    @property
    def _moves_curve(self) -> bool:
        return bool(self.log_snr_shift) and not (self.schedule is None and self.class_curve == "geometric")

    def _with_terminal(self, curve: Schedule) -> Schedule:
        if not self.rescale_betas_zero_snr or curve.log_snr_range[0] == -math.inf:
            return curve
        if self.process != "vp":
            raise ValueError("`rescale_betas_zero_snr` needs a variance-preserving process; leave it off.")
        return ZeroTerminalSNR(curve)

    @cached_property
    def noise(self) -> NoiseModel:
        if self.source:
            config = self.as_config()
            prediction = stock_prediction(config)
            clock = formula_clock(config, prediction, self.source) or table_clock(stock_betas(config))
        else:
            baseline = None if self.baseline is None else Baseline.of(self.baseline)
            prediction = Prediction(str(self.prediction_type), str(self.process), self.sigma_data, baseline=baseline)
            steps = self.num_train_timesteps
            clock = Clock(build_schedule(self.clock or "").on_steps(steps), 0, steps - 1)
        clock = replace(clock, schedule=self._with_terminal(clock.schedule))
        noisy, clean = self.log_snr_range or clock.schedule.log_snr_range
        return NoiseModel(clock, prediction, (noisy, clean))

    @cached_property
    def flow(self) -> FlowShift:
        return FlowShift.of(self.others) if self.process == "flow" else FlowShift()

    @cached_property
    def training_curve(self) -> Schedule:
        """The training distribution, over all of the clock's range."""
        known = self.noise.clock.schedule
        if (chosen := self._chosen_curve(self.noise.clock)) is None:
            curve = self._shifted(known)
        else:
            curve = self._with_terminal(self._shifted(chosen).on_steps(self.num_train_timesteps))
        if (shift := self.flow.log_snr()) and (chosen is None or not self.source):
            curve = Shifted(curve, shift)
        return known if curve == known else curve

    @cached_property
    def training_schedule(self) -> Schedule:
        if "learned" in self.others:
            return self.learned_curve().requires_grad_(False).schedule()
        return Truncated.within(self.training_curve, *self.noise.log_snr_range)

    def learned_curve(self) -> LearnedCurve:
        """New parameters with the stored values. `log_snr_range` is their result, so it does not narrow the base."""
        base = Truncated.within(self.training_curve, *self.noise.clock.schedule.log_snr_range)
        curve = LearnedCurve(Truncated.within(base, *finite_range(base)), self.others["learned"])
        if self.others["learned"] is None and self.log_snr_range:
            curve.move_ends(*self.log_snr_range)
        return curve

    @cached_property
    def chosen_solver(self) -> Solver | None:
        return None if self.solver is None else plugins.build("solver", self.solver)

    @cached_property
    def chosen_grid(self) -> Grid | None:
        return None if self.grid is None else plugins.build("grid", self.grid)

    def span(self, mu: float | None = None) -> Span:
        """The noise levels that sampling covers."""
        (noisy, clean), schedule = self.noise.log_snr_range, self.training_schedule
        if self.flow.dynamic:
            schedule = Shifted(schedule, self.flow.log_snr(mu))
        if terminal := self.flow.terminal:
            clean = min(clean, 2 * math.log(1 / terminal - 1))
        span = Span(noisy, clean, schedule)
        return span._replace(noisy=span.capped(NOISY_ENOUGH)) if self.prediction_type == "epsilon" else span


DEFAULTS: Mapping[str, object] = {entry.name: entry.default for entry in fields(SchedulerSpec)[:-2]}
