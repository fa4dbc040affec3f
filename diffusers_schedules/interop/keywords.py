"""A keyword that is misspelt, or that would have no effect, is an error."""

from collections.abc import Collection

from diffusers_schedules.checks import check_keywords
from diffusers_schedules.interop import stock
from diffusers_schedules.interop.spec import DEFAULTS, SchedulerSpec
from diffusers_schedules.interop.stock import Config
from diffusers_schedules.solvers.single_step import DDPM

DYNAMIC_KEYS = ("time_shift_type", "base_shift", "max_shift", "base_image_seq_len", "max_image_seq_len")
# Stock keywords that still mean something here. The others choose the stock class's solver or grid.
HONOURED = (
    *stock.BETA_KEYS,
    *DYNAMIC_KEYS,
    *("shift", "flow_shift", "use_dynamic_shifting", "shift_terminal", "stochastic_sampling", "invert_sigmas"),
    *("sigma_min", "sigma_max", "snr_shift_scale", "original_inference_steps"),
)


def check_names(owner: str, options: Config, own: Collection[str], source: str | None) -> None:
    takes = stock.defaults_of(source) if source in stock.IMPORTABLE else {}
    known = {*DEFAULTS, *own, *(key for key in HONOURED if key in takes)}
    for key in options.keys() & takes.keys() - known:
        raise ValueError(
            f"`{key}` has no effect on {owner}; choose with `solver=` and `grid=`, "
            "or set it on the stock scheduler before the swap."
        )
    check_keywords(owner, options, known)


def _needs(spec: SchedulerSpec) -> dict[tuple[str, ...], tuple[bool, str]]:
    """For some keys, whether the spec reads them, and what it takes to make it."""
    prediction, others = spec.noise.prediction, spec.others
    by_formula = others.get("trained_betas") is None and prediction.process == "vp"
    own_range = spec.class_curve == "geometric" and spec.schedule is None
    learned_variance = str(spec.variance_type).startswith("learned")
    return {
        ("clip_sample",): (not (spec.clip_sample and spec.thresholding), "`thresholding=False`"),
        ("clip_sample_range",): (spec.clip_sample, "`clip_sample=True`"),
        ("dynamic_thresholding_ratio", "sample_max_value"): (spec.thresholding, "`thresholding=True`"),
        ("variance_type",): (learned_variance or isinstance(spec.chosen_solver, DDPM), "`solver='ddpm'`"),
        ("base_resolution",): (spec.resolution is not None, "a `resolution`"),
        ("sigma_data",): (prediction.process == "ve" or "edm" in prediction.prediction_type, "the 've' process"),
        ("sigma_min", "sigma_max"): (own_range or not spec.noise.clock.counts_steps, "a clock or schedule in σ"),
        ("beta_schedule",): (by_formula, "a table of betas other than `trained_betas`"),
        ("beta_start", "beta_end"): (
            by_formula and others.get("beta_schedule") in ("linear", "scaled_linear", "sigmoid"),
            "a `beta_schedule` that is made from it",
        ),
        ("shift", "flow_shift"): (prediction.process == "flow" and not spec.flow.dynamic, "a flow's fixed shift"),
        ("use_dynamic_shifting", "shift_terminal"): (prediction.process == "flow", "a flow model"),
        ("stochastic_sampling",): (spec.solver is None, "`solver=None`"),
        DYNAMIC_KEYS: (spec.flow.dynamic, "`use_dynamic_shifting=True`"),
    }


def check_effects(spec: SchedulerSpec, options: Config, before: Config) -> None:
    """`before` is the config that `options` changed; to repeat one of its values is harmless."""
    defaults = {**(stock.defaults_of(spec.source) if spec.source else {}), **DEFAULTS, **before}
    changed = {key for key, value in options.items() if value is not None and value != defaults.get(key)}
    for keys, (is_read, cure) in _needs(spec).items() if changed else ():
        for key in changed.intersection(() if is_read else keys):
            raise ValueError(f"`{key}` has no effect without {cure}; leave it out.")
    for key in changed.intersection(["process", "num_train_timesteps"]):
        if options[key] != getattr(spec, key):
            raise ValueError(f"`{key}` cannot be {options[key]!r}: the other keys make it {getattr(spec, key)!r}.")
