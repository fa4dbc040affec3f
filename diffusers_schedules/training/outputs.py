"""What a run shows and leaves behind: checkpoints, the pipeline, pictures and the validation loss."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.losses.validation import validation_loss
from diffusers_schedules.training.batches import LATENTS, noise_like
from diffusers_schedules.training.hub import Publisher
from diffusers_schedules.training.learner import Learner
from diffusers_schedules.training.model_card import drop_local_paths
from diffusers_schedules.training.pictures import contact_sheet
from diffusers_schedules.training.plan import RunPlan
from diffusers_schedules.training.run_folder import RunFolder
from diffusers_schedules.training.sources import spread_sample

PICTURE_FILE = "samples.png"


@dataclass
class Outputs:
    """Used by the main process alone."""

    plan: RunPlan
    learner: Learner
    folder: RunFolder
    publisher: Publisher | None = None
    exported: list[str] = field(default_factory=list)
    has_drawn: bool = False

    def _write_pipeline(self, folder: Path) -> None:
        with self.learner.averaged():
            self.learner.task.save(folder, self.plan.saved_scheduler)
        drop_local_paths(folder)

    def checkpoint(self, validate: bool = True) -> None:
        state = self.learner.state_dict() | {"settings": self.plan.config, "identity": self.plan.identity}
        self.folder.save_checkpoint(state, self._write_pipeline)
        loss = self.validate() if validate and self.plan.data.validation else None
        assert self.plan.settings.checkpoints_total_limit
        self.folder.prune(loss, self.plan.settings.checkpoints_total_limit)

    def export(self) -> None:
        self.exported = self.folder.export(self.learner.step, self._write_pipeline)

    def upload(self) -> None:
        if self.publisher:
            self.publisher.push(self.learner.step, [*self.exported, *([PICTURE_FILE] if self.has_drawn else [])])

    def validate(self) -> float:
        learner, fixed = self.learner, replace(self.plan.batches, center_crop=True, random_flip=False)
        records = self.plan.data.validation

        def encoded(start: int) -> tuple[torch.Tensor, dict]:
            batch = fixed.collate(records[start : start + fixed.size], 0, start)
            return learner.task.encode(batch, 0.0, partial(noise_like, first_place=start, key=(LATENTS,)))

        with learner.averaged(), learner.accelerator.autocast():
            samples, conditions = zip(*map(encoded, range(0, len(records), fixed.size)))
            given: dict[str, Any] = {name: torch.cat([part[name] for part in conditions]) for name in conditions[0]}
            losses = validation_loss(
                learner.task.model, learner.objective.scheduler, torch.cat(samples), batch_size=fixed.size, **given
            )
        mean = sum(losses.values()) / max(1, len(losses))
        by_level = {f"validation/log_snr_{level:g}": loss for level, loss in losses.items()}
        learner.accelerator.log({"validation_loss": mean, **by_level}, step=learner.step)
        tqdm.write(f"Step {learner.step}: validation loss {mean:.4f}")
        return mean

    def draw(self) -> None:
        learner, settings, data = self.learner, self.plan.settings, self.plan.data
        if not settings.eval_batch_size:
            return
        examples = data.validation or spread_sample(data.training, settings.eval_batch_size)
        with learner.averaged(), learner.accelerator.autocast():
            images = learner.task.pictures(
                LogSNRScheduler.from_config(learner.objective.scheduler.config),
                settings.eval_batch_size,
                [record.caption for record in examples],
                generator=torch.Generator().manual_seed(settings.seed),
                num_inference_steps=settings.ddpm_num_inference_steps,
            )
        sheet = contact_sheet(images)

        def write(folder: Path) -> None:
            (folder / "samples").mkdir()
            for name in (PICTURE_FILE, f"samples/step-{learner.step}.png"):
                sheet.save(folder / name)

        self.folder.publish(write)
        self.has_drawn = True
        for tracker in learner.accelerator.trackers:
            if tracker.name == "tensorboard":
                tracker.writer.add_image("samples", np.array(sheet), learner.step, dataformats="HWC")
            elif tracker.name == "wandb":
                tracker.log_images({"samples": [sheet]}, step=learner.step)
