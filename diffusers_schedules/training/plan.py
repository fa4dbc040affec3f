"""From what the user gave to everything that a run is, checked and not yet started."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

import torch
from diffusers import SchedulerMixin

from diffusers_schedules.interop.units import Units
from diffusers_schedules.losses.training_noise import TrainingNoise
from diffusers_schedules.training import checkpoints, noise_recipe, recipe
from diffusers_schedules.training.batches import USER, Batches, seeded
from diffusers_schedules.training.buckets import BucketOrder
from diffusers_schedules.training.data import Data, Partition, open_data
from diffusers_schedules.training.images import ImageFormat
from diffusers_schedules.training.parts import Parts, Supplied, load_parts
from diffusers_schedules.training.processes import Team
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.sources import Subset
from diffusers_schedules.training.tasks import Task, build_task, try_out, with_buckets

SHOWN = (
    *("resolution", "bit_depth", "model_size", "scheduler", "baseline", "sigma_data", "sigma_max", "callback"),
    *("optimizer", "learning_rate", "max_train_steps", "train_batch_size"),
)


@dataclass(frozen=True)
class RunPlan:
    """`settings` has every value, and `derived` those of them that the user did not choose.

    `noise_by_size` has the levels to draw for each (height, width) of samples, if they are not the scheduler's own.
    """

    settings: TrainingSettings
    derived: dict[str, Any]
    data: Data
    batches: Batches
    task: Task
    scheduler: SchedulerMixin
    saved_scheduler: SchedulerMixin
    noise_by_size: dict[tuple[int, ...], TrainingNoise]

    @property
    def config(self) -> dict[str, Any]:
        return self.settings.stored() | {"derived": self.derived, "partition": asdict(self.data.partition)}

    @property
    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with this one, besides its settings and its data."""
        shapes = {name: list(weight.shape) for name, weight in self.task.model.named_parameters()}
        return {"model": shapes, "total batch size": self.batches.total}

    @property
    def lora_needs_scheduler(self) -> bool:
        """Whether this is a LoRA that its base's scheduler would sample wrongly."""
        return bool(self.settings.rank) and self.saved_scheduler is self.scheduler

    def _size_notes(self, device: torch.device) -> list[str]:
        found, form, lines = self.data.survey, self.task.codec.form, []
        if not isinstance(form, ImageFormat):
            return ["Each channel is standardised; samples come back in the data's units."] if form.units else []
        height, width = form.size
        if "resolution" in self.derived and found.usual_side >= height + 4 and self.settings.model_size:
            lines.append(
                f"Most images have {found.usual_side} px or more; training at {height} px, which suits this "
                f"{device.type} device. Pass `--resolution` for another size."
            )
        if self.batches.buckets:
            return [*lines, str(self.batches.buckets)]
        if small := sum(count for (w, h), count in found.sizes.items() if h < height or w < width):
            names = ", ".join(name for side, name in found.smallest[:small])
            lines.append(f"Enlarged, being smaller than {width}×{height}: {small:,} of the images, such as {names}.")
        return lines

    def summary(self, device: torch.device, precision: str) -> str:
        lines = [*self.data.notes, *self._size_notes(device)]
        if self.lora_needs_scheduler:
            lines.append("This LoRA does not work with its base's scheduler; load the one that is saved beside it.")
        chosen = {name: value for name in SHOWN if (value := getattr(self.settings, name)) is not None}
        chosen |= {} if self.settings.resolution and self.task.codec.vae is None else {"shape": self.task.shape}
        chosen |= {
            "prediction_type": self.scheduler.prediction.prediction_type,
            "held_out_images": self.data.partition.held_out,
            "log_snr_shift": self.scheduler.schedule.log_snr_shift,
            "precision": precision,
        }
        shown = (f"{name} {v:.3g}" if isinstance(v, float) else f"{name} {v}" for name, v in chosen.items())
        return "\n".join([*lines, "Run: " + ", ".join(shown)])


def _derived(
    asked: TrainingSettings, settled: TrainingSettings, given: Collection[str], earlier: dict[str, Any]
) -> dict[str, Any]:
    """The values that were filled in now, or by the run that is being resumed."""
    return {
        name: value
        for name, value in settled.stored().items()
        if value is not None and name not in given and (getattr(asked, name) is None or earlier.get(name) == value)
    }


def _batches(settings: TrainingSettings, data: Data, task: Task, team: Team) -> Batches:
    assert settings.train_batch_size
    form, buckets = task.codec.form, None
    if settings.aspect_ratio_buckets:
        form, sizes = with_buckets(task), data.survey.each_size
        kept = data.training.indices.tolist() if isinstance(data.training, Subset) else range(len(sizes))
        buckets = BucketOrder.of([form.size_for(sizes[index]) for index in kept])
    return Batches(
        data.training,
        seed=settings.seed,
        image_format=form,
        center_crop=settings.center_crop,
        random_flip=settings.random_flip,
        size=settings.train_batch_size,
        accumulation=settings.gradient_accumulation_steps,
        team=team,
        readers=data.partition.readers or 1,
        buckets=buckets,
    )


def _noise_by_size(
    batches: Batches, parts: Parts, task: Task, scheduler: SchedulerMixin
) -> dict[tuple[int, ...], TrainingNoise]:
    if not (batches.buckets or (parts.family and scheduler.spec.flow.dynamic)):
        return {}
    sizes = batches.buckets.sizes if batches.buckets else [task.codec.form.shape[1:]]
    seen = [(height // task.codec.downscale, width // task.codec.downscale) for height, width in sizes]
    return {size: noise_recipe.noise_at(size, parts, task, scheduler) for size in seen}


def plan_run(
    asked: TrainingSettings,
    given: Collection[str],
    supplied: Supplied,
    state: dict[str, Any] | None,
    device: torch.device,
    precision: str,
    team: Team,
) -> RunPlan:
    """`given` names the settings that the user chose, and `state` is the checkpoint to go on from."""
    stored = state["settings"] if state else {}
    asked = checkpoints.inherited(asked, given, stored) if state else asked
    parts = team.main_first(lambda: load_parts(asked, supplied, precision))
    data = open_data(asked, bool(parts.family), Partition(**stored.get("partition", {})), team, supplied.data)
    settled = team.from_main(lambda: recipe.resolve(asked, data, parts, device, team.size))
    with seeded(USER):
        task = build_task(settled, parts, data, Units.of((state or {}).get("units", {})), device, precision, team)
        resumed = (state or {}).get("baseline")
        settings, baseline = team.from_main(lambda: noise_recipe.measured(settled, data, parts, task, resumed))
    scheduler = noise_recipe.build_scheduler(settings, parts, task, baseline)
    try_out(task, scheduler.sample_timesteps(3, torch.Generator()))
    batches = _batches(settings, data, task, team)
    derived = _derived(asked, settings, given, stored.get("derived", {}))
    saved = noise_recipe.scheduler_to_save(settings, scheduler, parts.pipe)
    plan = RunPlan(
        settings, derived, data, batches, task, scheduler, saved, _noise_by_size(batches, parts, task, scheduler)
    )
    if state:
        checkpoints.check_same_run(state, settings, plan.identity)
    return plan
