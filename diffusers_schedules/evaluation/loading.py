"""Pipelines, schedulers and samples from what a user types on a command line."""

import inspect
import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline

from diffusers_schedules import plugins
from diffusers_schedules.checks import check_choice, check_count, suggestion
from diffusers_schedules.interop.config import is_ours
from diffusers_schedules.interop.pipeline import LogSNRPipeline
from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.interop.stock import Config
from diffusers_schedules.schedules.base import Schedule
from diffusers_schedules.training.averages import load_ema
from diffusers_schedules.training.configs import run_config
from diffusers_schedules.training.parts import open_pipeline
from diffusers_schedules.training.run_folder import INDEX_FILE, LORA_FILE, NETWORK_FILE, RunFolder
from diffusers_schedules.training.specs import parse_spec


def from_any_config(config: Config, **options: Any) -> LogSNRScheduler:
    """The class of ours that wrote `config`, or `LogSNRScheduler` for a stock one."""
    writers = [entry.name for entry in plugins.entries("scheduler") if entry.attr == config.get("_class_name")]
    scheduler_class = plugins.scheduler_class(writers[0]) if writers and is_ours(config) else LogSNRScheduler
    return scheduler_class.from_config(config, **options)


def load_scheduler(what: Any) -> LogSNRScheduler:
    """From a scheduler, schedule, config, plugin name, "name:key=value,…", config file, folder or Hub id."""
    if isinstance(what, LogSNRScheduler):
        return what
    if isinstance(what, Schedule):
        return LogSNRScheduler(what)
    if isinstance(what, Mapping) or hasattr(what, "config"):
        return from_any_config(getattr(what, "config", what))
    name, options = parse_spec(str(what)) if not Path(what).exists() else ("", {})
    known = {kind: [entry.name for entry in plugins.entries(kind)] for kind in ("scheduler", "schedule")}
    if name in known["scheduler"]:
        return plugins.scheduler_class(name)(**options)
    if name in known["schedule"]:
        shift: dict[str, Any] = {key: options.pop(key) for key in ("resolution", "base_resolution") if key in options}
        if "resolution" in inspect.signature(plugins.load("schedule", name)).parameters:
            return LogSNRScheduler({"name": name, **options, **shift})
        return LogSNRScheduler({"name": name, **options}, **shift)
    if name and "/" not in name:
        hint = suggestion(name, {*known["scheduler"], *known["schedule"]})
        raise ValueError(f"{name!r} is no scheduler, schedule, file or Hub id. {hint}")
    what = RunFolder(Path(what)).newest_weights() if Path(what).is_dir() else what
    try:
        return from_any_config(LogSNRScheduler.load_config(str(what), subfolder="scheduler"))
    except OSError:
        # Older repositories, and saved schedulers, keep the config at the top.
        return from_any_config(LogSNRScheduler.load_config(str(what)))


def _device(name: str | None) -> torch.device:
    best = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if name is None:
        return best or torch.device("cpu")
    check_choice("`device`", name.partition(":")[0], {"cpu", best.type if best else "cpu"})
    return torch.device(name)


def load_pipeline(
    model: str | Path, device: str | None = None, dtype: torch.dtype | None = None, ema_length: float | None = None
) -> Any:
    """A pipeline, a checkpoint, or a LoRA that the trainer wrote, on the best device."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        model = RunFolder(folder).newest_weights()
        if model != folder:
            print(f"The run in {folder} has not finished; using its newest weights, {model.name}.", file=sys.stderr)
        folder = model
    if (folder / LORA_FILE).exists() and not (folder / INDEX_FILE).exists() and (config := run_config(folder)):
        if not (base := config["pretrained_model_name_or_path"]):
            raise ValueError(f"{folder} is a LoRA of a pipeline that was in memory; use `pipe.load_lora_weights`.")
        base = RunFolder(Path(base)).newest_weights() if Path(base).is_dir() else base
        pipe = open_pipeline(base, dtype)
        pipe.load_lora_weights(str(folder), weight_name=LORA_FILE, adapter_name="default")
        pipe.scheduler = load_scheduler(folder)
    elif (folder / NETWORK_FILE).exists() and not (folder / INDEX_FILE).exists():
        raise ValueError(
            f"{folder} holds a network of your own class; load {NETWORK_FILE} into it, and use `ds.sample`."
        )
    elif folder.is_dir() and not (folder / INDEX_FILE).exists():
        raise ValueError(f"{folder} has no {INDEX_FILE}; pass a pipeline folder, a checkpoint or a Hub id.")
    elif not folder.is_dir() and (folder.is_absolute() or len(folder.parts) != 2):
        raise ValueError(f"{model} is not a folder, nor a Hub id of the form owner/name.")
    else:
        pipe = open_pipeline(model, dtype)
    if type(pipe).__name__ in ("ScoreSdeVePipeline", "DDIMPipeline", "PNDMPipeline"):
        # These replace or bypass the scheduler that they are given.
        pipe = LogSNRPipeline(pipe.unet, pipe.scheduler)
    if ema_length is not None:
        load_ema(pipe.transformer if getattr(pipe, "unet", None) is None else pipe.unet, folder, ema_length)
    # `evaluate` looks here for the model's data, so a LoRA must not be taken for its base.
    pipe.register_to_config(_name_or_path=str(model))
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(_device(device))


def class_numbers(pipe: DiffusionPipeline, labels: Sequence[Any]) -> list[Any]:
    """Text is a class's name. Digits count as a position only if no class is named by digits."""
    names = {unicodedata.normalize("NFC", name): at for name, at in (pipe.config.get("class_names") or {}).items()}
    numbered = any(name.removesuffix(".0").isdecimal() for name in names)

    def number(label: Any) -> Any:
        if not isinstance(label, str):
            return label
        if label.isdecimal() and not numbered:
            return int(label)
        check_choice("class", name := unicodedata.normalize("NFC", label), names)
        return names[name]

    return [number(label) for label in labels]


def generate(
    pipe: DiffusionPipeline,
    count: int,
    batch_size: int,
    seed: int,
    prompts: Sequence[str] = (),
    labels: Sequence[Any] = (),
    previews: bool = False,
    **call: Any,
) -> Iterator[Any]:
    """Batches of images; from a model of arrays, of those or of their `previews`.

    Image i is drawn with seed + i, so it does not depend on the batch size.
    """
    check_count("num_images", count)
    check_count("batch_size", batch_size)
    takes = inspect.signature(pipe.__call__).parameters
    labels = class_numbers(pipe, labels) if "class_labels" in takes else labels
    if not labels and pipe.config.get("class_names"):
        labels = sorted(pipe.config["class_names"].values())
    condition, values = ("prompt", prompts) if prompts else ("class_labels", labels) if labels else ("batch_size", ())
    for name in (condition, *call):
        if name not in takes:
            needed = "prompt" if "prompt" in takes else "class_labels"
            problem = f"needs `{needed}`" if name == "batch_size" else f"takes no `{name}`"
            raise ValueError(f"This {type(pipe).__name__} {problem}.")
    conditions, negative = cycle(values), call.pop("negative_prompt", None)
    for start in range(0, count, batch_size):
        generators = [torch.Generator().manual_seed(seed + index) for index in range(start, count)[:batch_size]]
        value = list(islice(conditions, len(generators))) if values else len(generators)
        unwanted = {} if negative is None else {"negative_prompt": [negative] * len(generators)}
        output = pipe(generator=generators, **{condition: value}, **unwanted, **call)
        yield output.images if previews else output[0]
