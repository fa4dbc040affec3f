"""What a run shows and leaves behind: checkpoints, the pipeline, pictures and the validation loss."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from diffusers_schedules.interop.scheduler import LogSNRScheduler
from diffusers_schedules.losses.validation import validation_loss
from diffusers_schedules.training.averages import write_snapshot
from diffusers_schedules.training.batches import LATENTS, collated, noise_like
from diffusers_schedules.training.history import Entry
from diffusers_schedules.training.hub import Publisher
from diffusers_schedules.training.images import Record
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
            self.learner.task.network.save(folder, self.plan.saved_scheduler)
        drop_local_paths(folder)

    def checkpoint(self, validate: bool = True) -> None:
        state = self.learner.state_dict() | {"settings": self.plan.config, "identity": self.plan.identity}
        state["baseline"] = self.plan.scheduler.config.get("baseline")
        state["units"] = units.config() if (units := self.plan.task.codec.units) else {}
        if state["averages"]:
            # Before the checkpoint, so that a run that resumes from it misses none.
            self.folder.publish(partial(write_snapshot, step=self.learner.step, tensors=state["averages"]))
        self.folder.save_checkpoint(state, self._write_pipeline)
        loss = self.validate() if validate and self.plan.data.validation else None
        assert self.plan.settings.checkpoints_total_limit
        self.folder.prune(loss, self.plan.settings.checkpoints_total_limit)

    def export(self) -> None:
        self.exported = self.folder.export(self.learner.step, self._write_pipeline)

    def upload(self) -> None:
        if self.publisher:
            self.publisher.push(self.learner.step, [*self.exported, *([PICTURE_FILE] if self.has_drawn else [])])

    def _losses_on(self, records: list[Record]) -> dict[float, float]:
        """For records of one shape."""
        task, form, size = self.plan.task, self.plan.batches.image_format, self.plan.batches.size

        def encoded(start: int) -> tuple[torch.Tensor, dict]:
            batch = collated(form, records[start : start + size])
            return task.encode(batch, 0.0, partial(noise_like, first_place=start, key=(LATENTS,)))

        samples, conditions = zip(*map(encoded, range(0, len(records), size)))
        given: dict[str, Any] = {name: torch.cat([part[name] for part in conditions]) for name in conditions[0]}
        with self.learner.accelerator.autocast():
            return validation_loss(task.network, self.plan.scheduler, torch.cat(samples), batch_size=size, **given)

    def validate(self) -> float:
        learner, records, losses = self.learner, self.plan.data.validation, defaultdict[float, float](float)
        by_shape = defaultdict(list)
        for record in records:
            by_shape[self.plan.batches.buckets and self.plan.batches.image_format.example(record)[0].shape].append(
                record
            )
        with learner.averaged():
            for alike in by_shape.values():
                for level, loss in self._losses_on(alike).items():
                    losses[level] += loss * len(alike) / len(records)
        mean = sum(losses.values()) / max(1, len(losses))
        by_level = {f"validation/log_snr_{level:g}": loss for level, loss in losses.items()}
        learner.accelerator.log({"validation_loss": mean, **by_level}, step=learner.step)
        self.folder.note(Entry(learner.step, validation_loss=mean))
        tqdm.write(f"Step {learner.step}: validation loss {mean:.4f}")
        return mean

    def draw(self) -> None:
        learner, settings, data = self.learner, self.plan.settings, self.plan.data
        if not settings.eval_batch_size:
            return
        examples = data.validation or spread_sample(data.training, settings.eval_batch_size)
        conditions = learner.task.conditioner.for_pictures(settings.eval_batch_size, examples)
        with learner.averaged(), learner.accelerator.autocast():
            images = learner.task.network.pictures(
                LogSNRScheduler.from_config(self.plan.scheduler.config),
                generator=torch.Generator().manual_seed(settings.seed),
                num_inference_steps=settings.ddpm_num_inference_steps,
                **conditions,
            )
        if not images:
            return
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
