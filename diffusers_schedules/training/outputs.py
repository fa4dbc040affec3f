"""What a run shows and leaves behind: checkpoints, the pipeline, pictures and the validation loss."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.losses.validation import validation_loss
from diffusers_schedules.training.batches import LATENTS, Batches, noise_like
from diffusers_schedules.training.checkpoints import RunFolder
from diffusers_schedules.training.hub import Publisher
from diffusers_schedules.training.images import Record
from diffusers_schedules.training.learner import Learner
from diffusers_schedules.training.pictures import contact_sheet


@dataclass
class Outputs:
    """Used by the main process alone. `identity` is what a resumed run must share with this one."""

    learner: Learner
    folder: RunFolder
    saved_scheduler: Any
    identity: dict[str, Any]
    batches: Batches
    validation: list[Record]
    publisher: Publisher | None

    def _write_pipeline(self, folder: Path) -> None:
        with self.learner.averaged():
            self.learner.task.save(folder, self.saved_scheduler)

    def checkpoint(self) -> None:
        settings = self.learner.settings
        state = self.learner.state_dict() | {"settings": settings.stored(), "identity": self.identity}
        self.folder.save_checkpoint(state, self._write_pipeline, settings.checkpoints_total_limit)

    def export(self) -> None:
        self.folder.publish(self._write_pipeline)
        if self.publisher:
            self.publisher.push(self.learner.step)

    def validate(self) -> None:
        learner, fixed = self.learner, replace(self.batches, center_crop=True, random_flip=False)

        def encoded(start: int) -> tuple[torch.Tensor, dict]:
            batch = fixed.collate(self.validation[start : start + fixed.size], 0, start)
            return learner.task.encode(batch, 0.0, partial(noise_like, first_place=start, key=(LATENTS,)))

        with learner.averaged(), learner.accelerator.autocast():
            samples, conditions = zip(*map(encoded, range(0, len(self.validation), fixed.size)))
            given: dict[str, Any] = {name: torch.cat([part[name] for part in conditions]) for name in conditions[0]}
            losses = validation_loss(
                learner.task.model, learner.objective.scheduler, torch.cat(samples), batch_size=fixed.size, **given
            )
        mean = sum(losses.values()) / max(1, len(losses))
        by_level = {f"validation/log_snr_{level:g}": loss for level, loss in losses.items()}
        learner.accelerator.log({"validation_loss": mean, **by_level}, step=learner.step)
        tqdm.write(f"Step {learner.step}: validation loss {mean:.4f}")

    def draw(self) -> None:
        learner, settings = self.learner, self.learner.settings
        if not settings.eval_batch_size:
            return
        with learner.averaged(), learner.accelerator.autocast():
            images = learner.task.pictures(
                LogSNRScheduler.from_config(learner.objective.scheduler.config),
                settings.eval_batch_size,
                [record.caption for record in self.validation],
                generator=torch.Generator().manual_seed(settings.seed),
                num_inference_steps=settings.ddpm_num_inference_steps,
            )
        sheet = contact_sheet(images)

        def write(folder: Path) -> None:
            (folder / "samples").mkdir()
            for name in ("samples.png", f"samples/step-{learner.step}.png"):
                sheet.save(folder / name)

        self.folder.publish(write)
        for tracker in learner.accelerator.trackers:
            if tracker.name == "tensorboard":
                tracker.writer.add_image("samples", np.array(sheet), learner.step, dataformats="HWC")
            elif tracker.name == "wandb":
                tracker.log_images({"samples": [sheet]}, step=learner.step)
