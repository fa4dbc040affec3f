"""From what the user gave to everything that a run is, checked and not yet started."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

import torch

from diffusers_schedules.training import checkpoints, recipe
from diffusers_schedules.training.batches import Batches
from diffusers_schedules.training.data import Data, Partition, open_data
from diffusers_schedules.training.images import ImageFormat
from diffusers_schedules.training.processes import Team
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.tasks import Task, build_task, image_size, is_text_to_image, load_pretrained

SHOWN = (
    *("resolution", "bit_depth", "model_size", "scheduler", "base_resolution", "sigma_data", "sigma_max", "callback"),
    *("optimizer", "learning_rate", "max_train_steps", "train_batch_size"),
)


@dataclass(frozen=True)
class RunPlan:
    """`settings` has every value, and `derived` those of them that the user did not choose."""

    settings: TrainingSettings
    derived: dict[str, Any]
    data: Data
    batches: Batches
    task: Task
    scheduler: Any
    saved_scheduler: Any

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

    def summary(self, device: torch.device, precision: str) -> str:
        found, (height, width) = self.data.survey, self.batches.image_format.size
        lines = [*self.data.notes]
        if "resolution" in self.derived and found.usual_side >= height + 4 and self.settings.model_size:
            lines.append(
                f"Most images have {found.usual_side} px or more; training at {height} px, which suits this "
                f"{device.type} device. Pass `--resolution` for another size."
            )
        if small := sum(count for (w, h), count in found.sizes.items() if h < height or w < width):
            names = ", ".join(name for side, name in found.smallest[:small])
            lines.append(f"Enlarged, being smaller than {width}×{height}: {small:,} of the images, such as {names}.")
        if self.lora_needs_scheduler:
            lines.append("This LoRA does not work with its base's scheduler; load the one that is saved beside it.")
        chosen = {name: value for name in SHOWN if (value := getattr(self.settings, name)) is not None}
        chosen |= {} if height == width else {"size": f"{width}×{height}"}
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


def plan_run(
    asked: TrainingSettings, given: Collection[str], state: dict[str, Any] | None, device: torch.device, team: Team
) -> RunPlan:
    """`given` names the settings that the user chose, and `state` is the checkpoint to go on from."""
    stored = state["settings"] if state else {}
    asked = checkpoints.inherited(asked, given, stored) if state else asked
    pretrained = team.main_first(lambda: load_pretrained(asked))
    data = open_data(asked, is_text_to_image(pretrained), Partition(**stored.get("partition", {})), team)
    settings = team.from_main(lambda: recipe.resolve(asked, data, pretrained, device, team.size))
    size = image_size(settings, pretrained)
    assert size and settings.train_batch_size

    torch.manual_seed(settings.seed)
    task = build_task(settings, pretrained, data, size)
    scheduler = recipe.build_scheduler(settings, pretrained, size)
    batches = Batches(
        data.training,
        seed=settings.seed,
        image_format=ImageFormat(size, task.channels, settings.bit_depth or 16, data.partition.verbatim),
        center_crop=settings.center_crop,
        random_flip=settings.random_flip,
        size=settings.train_batch_size,
        accumulation=settings.gradient_accumulation_steps,
        team=team,
        readers=data.partition.readers or 1,
    )
    derived = _derived(asked, settings, given, stored.get("derived", {}))
    saved = recipe.scheduler_to_save(settings, scheduler, pretrained)
    plan = RunPlan(settings, derived, data, batches, task, scheduler, saved)
    if state:
        checkpoints.check_same_run(state, settings, plan.identity)
    return plan
