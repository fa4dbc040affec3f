"""Stock schedulers for people without this package."""

import math

from diffusers import SchedulerMixin

from diffusers_schedules.interop import stock
from diffusers_schedules.interop.spec import SchedulerSpec
from diffusers_schedules.interop.stock import Config
from diffusers_schedules.interop.stock_noise import stock_prediction
from diffusers_schedules.schedules.modifiers import ZeroTerminalSNR


def _beta_keys(spec: SchedulerSpec, takes: Config) -> Config:
    curve, prediction = spec.noise.clock.schedule, spec.noise.prediction
    keys = {"prediction_type": prediction.prediction_type, "clip_sample": False, "timestep_spacing": "trailing"}
    keys["snr_shift_scale"] = 1.0
    if curve.log_snr_range[0] == -math.inf:
        if not isinstance(curve, ZeroTerminalSNR) or "rescale_betas_zero_snr" not in takes:
            raise ValueError("it cannot end at zero SNR as this schedule does; try DDIMScheduler")
        curve, keys["rescale_betas_zero_snr"] = curve.base, True
    if prediction.predicts_noise_only:
        # "trailing" starts at the very last timestep, where an epsilon model's error is amplified the most.
        keys["timestep_spacing"] = "leading"
    return keys | {
        "trained_betas": curve.betas(spec.num_train_timesteps).tolist(),
        "num_train_timesteps": spec.num_train_timesteps,
    }


def _keys(spec: SchedulerSpec, takes: Config) -> Config:
    config, prediction = spec.as_config(), spec.noise.prediction
    carried = {key: config[key] for key in ("variance_type", "thresholding", "sample_max_value")}
    if prediction.process == "vp" and spec.noise.clock.counts_steps:
        if "trained_betas" not in takes or prediction.prediction_type not in ("epsilon", "sample", "v_prediction"):
            raise ValueError("only a class that takes `trained_betas`, with epsilon, sample or v prediction, can")
        return {**_beta_keys(spec, takes), **carried}
    if not config["source"]:
        raise ValueError(
            f"no stock class tells a '{prediction.process}' network timesteps that count from 0. "
            "To train for a stock class, build the scheduler with from_config on that class's config"
        )
    if spec.noise.clock.warp == "atan" and takes.keys() != stock.defaults_of(config["source"]).keys():
        raise ValueError(f"it tells the network other timesteps; try {config['source']}")
    keys = {key: config[key] for key in stock.defaults_of(config["source"]) if key in config}
    if prediction.process == "flow":
        shift = math.exp(-spec.flow.log_snr() / 2)
        keys |= {"shift": shift, "flow_shift": shift, "use_flow_sigmas": True, "prediction_type": "flow_prediction"}
    needed = [
        key
        for key in ("use_dynamic_shifting", "timestep_type", "invert_sigmas")
        if keys.get(key) in (True, "continuous")
    ]
    if any(key not in takes for key in needed):
        raise ValueError(f"it has no `{needed[0]}`; try {config['source']}")
    return keys


def to_diffusers(spec: SchedulerSpec, scheduler_class: type, options: Config) -> SchedulerMixin:
    name = getattr(scheduler_class, "__name__", repr(scheduler_class))
    try:
        if name not in stock.IMPORTABLE:
            raise ValueError("pass a diffusers class that samples a plain denoiser, such as DDIMScheduler")
        if spec.baseline is not None:
            raise ValueError("the network only corrects the config's `baseline`; train with `--no-baseline`")
        takes = stock.arguments_of(name)
        keys = {key: value for key, value in _keys(spec, takes).items() if key in takes}
        exported = scheduler_class(**{**keys, **options})
        made, wanted = stock_prediction(exported.config), spec.noise.prediction
        if (made.process, made.prediction_type) != (wanted.process, wanted.prediction_type):
            raise ValueError(f"it has no '{wanted.process}' process with '{wanted.prediction_type}' prediction")
    except ValueError as error:
        raise ValueError(f"Cannot export to {name}: {error}.") from None
    return exported
