"""The training loop."""

import os
from dataclasses import fields, replace
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from tqdm.auto import tqdm

from diffusers_schedules.training import checkpoints, recipe
from diffusers_schedules.training.batches import HELD_OUT, Batches, derived_seed
from diffusers_schedules.training.hub import Publisher
from diffusers_schedules.training.learner import Learner
from diffusers_schedules.training.outputs import Outputs
from diffusers_schedules.training.settings import TrainingSettings
from diffusers_schedules.training.sources import Stream, open_source, pick
from diffusers_schedules.training.stopping import Interrupted, stop_request
from diffusers_schedules.training.survey import spread_sample, survey
from diffusers_schedules.training.tasks import build_task, is_text_to_image, load_pretrained

VALIDATION_IMAGES = 32
HOLD_OUT_FROM = 2000
# Reading the loss makes a GPU wait, so it is read only this often.
GPU_READ_EVERY = 20
CHOSEN = (
    *("resolution", "model_size", "scheduler", "base_resolution", "sigma_data", "sigma_max", "callback"),
    *("optimizer", "learning_rate", "max_train_steps", "train_batch_size"),
)


def _accelerator(settings: TrainingSettings) -> Accelerator:
    precision = settings.mixed_precision
    # `accelerate launch` says "no" when nobody chose, so only its other answers are a choice.
    unchosen = precision is None and os.environ.get("ACCELERATE_MIXED_PRECISION", "no") == "no"
    on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    if unchosen and not on_cpu and torch.cuda.is_available() and torch.cuda.is_bf16_supported(False):
        precision = "bf16"
    accelerator = Accelerator(
        mixed_precision=precision,
        gradient_accumulation_steps=1,
        log_with=settings.logger,
        project_dir=os.path.join(settings.output_dir, settings.logging_dir),
    )
    if accelerator.gradient_accumulation_steps != 1:
        raise ValueError("Pass `--gradient_accumulation_steps` to the script, not to `accelerate launch`.")
    if settings.logger and not accelerator.log_with:
        raise ValueError(f"The `logger` {settings.logger!r} is not installed; pip install it.")
    return accelerator


class Trainer:
    """Checks everything and builds the run; nothing is written until `run`."""

    def __init__(self, settings: TrainingSettings) -> None:
        self.checkpoint = checkpoints.find_checkpoint(settings)
        state = self.checkpoint and checkpoints.load_state(self.checkpoint)
        if state:
            # What was chosen for the user the first time holds, even if the run is now longer or on other hardware.
            fixed = [f.name for f in fields(settings) if not f.metadata["free"] and f.name in state["settings"]]
            fixed += ["train_batch_size", *([] if settings.num_epochs else ["max_train_steps"])]
            settings = recipe.with_defaults(settings, **{name: state["settings"][name] for name in fixed})
        self.accelerator = accelerator = _accelerator(settings)
        self.on_gpu = accelerator.device.type != "cpu"
        with accelerator.main_process_first():
            pretrained = load_pretrained(settings)
            source = open_source(settings, needs_captions=is_text_to_image(pretrained))
        data = survey(source, settings.check_images, quiet=not accelerator.is_main_process)
        accelerator.print(data)
        self.settings = settings = recipe.resolve(
            settings, source, data, pretrained, self.on_gpu, accelerator.num_processes
        )
        assert settings.resolution and settings.train_batch_size and settings.max_train_steps
        self.steps = settings.max_train_steps

        torch.manual_seed(settings.seed)
        task = build_task(settings, pretrained, data)
        scheduler = recipe.build_scheduler(settings, pretrained)

        held_out = []
        if (data.count or 0) >= HOLD_OUT_FROM:
            chooser = np.random.default_rng(derived_seed(HELD_OUT))
            held_out = chooser.choice(data.count or 0, VALIDATION_IMAGES, replace=False).tolist()
        self.batches = Batches(
            source,
            seed=settings.seed,
            side=settings.resolution,
            channels=task.channels,
            center_crop=settings.center_crop,
            random_flip=settings.random_flip,
            size=settings.train_batch_size,
            accumulation=settings.gradient_accumulation_steps,
            rank=accelerator.process_index,
            processes=accelerator.num_processes,
            held_out=held_out,
        )
        if held_out and not isinstance(source, Stream):
            validation = pick(source, held_out)
        else:
            validation = spread_sample(source, VALIDATION_IMAGES)
        self.epoch = recipe.steps_per_epoch(data, self.batches.total)
        shapes = {name: list(weight.shape) for name, weight in task.model.named_parameters()}
        identity = {"data": data.fingerprint, "model": shapes, "total batch size": self.batches.total}
        if state:
            checkpoints.check_same_run(state, settings, identity)

        self.learner = Learner(task, recipe.build_objective(settings, scheduler), settings, accelerator)
        if state:
            self.learner.load_state_dict(state)
            accelerator.print(f"Resuming from {self.checkpoint}")
        self.folder = checkpoints.RunFolder(Path(settings.output_dir))
        pushes = settings.push_to_hub and accelerator.is_main_process
        publisher = Publisher(settings, is_text_to_image(pretrained)) if pushes else None
        saved = recipe.scheduler_to_save(settings, scheduler, pretrained)
        self.outputs = Outputs(self.learner, self.folder, saved, identity, self.batches, validation, publisher)
        chosen = {name: value for name in CHOSEN if (value := getattr(settings, name)) is not None}
        chosen |= {"prediction_type": scheduler.prediction.prediction_type, "held_out_images": len(held_out)}
        chosen |= {"log_snr_shift": scheduler.schedule.log_snr_shift, "precision": accelerator.mixed_precision}
        shown = (
            f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}" for name, value in chosen.items()
        )
        accelerator.print("Run:", ", ".join(shown))

    def run(self) -> Path:
        accelerator, settings, learner = self.accelerator, self.settings, self.learner
        with stop_request() as stop:
            # Every process must have seen the folder as it was before anything is written to it.
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                if not checkpoints.is_inside(self.checkpoint, self.folder.path):
                    self.folder.forget_earlier_run()
                self.folder.publish(lambda folder: checkpoints.write_config(folder, settings.stored()))
            accelerator.init_trackers("train", {k: v for k, v in settings.stored().items() if v is not None})
            try:
                self._loop(stop)
                if accelerator.is_main_process:
                    self.outputs.draw()
                    self.outputs.export()
                accelerator.wait_for_everyone()
            finally:
                for tracker in accelerator.trackers:
                    tracker.finish()
        accelerator.print(f"Saved step {learner.step} to {self.folder.path}")
        return self.folder.path

    def _every(self, epochs: int | None) -> bool:
        return bool(epochs and self.epoch and self.learner.step % (epochs * self.epoch) == 0)

    def _loop(self, stop: Event) -> None:
        accelerator, settings, learner = self.accelerator, self.settings, self.learner
        workers = settings.dataloader_num_workers or 0
        batches = self.batches.iterate(learner.step, self.steps, workers, accelerator.device.type == "cuda")
        losses = []
        with tqdm(
            initial=learner.step, total=self.steps, desc="Training", disable=not accelerator.is_main_process
        ) as bar:
            while learner.step < self.steps:
                losses.append(learner.update(batches, self.batches.total))
                bar.update()
                finished = learner.step == self.steps
                checkpoint = finished or learner.step % settings.checkpointing_steps == 0
                draw = self._every(settings.save_images_epochs) if settings.save_images_epochs else checkpoint
                export = self._every(settings.save_model_epochs)
                if self.on_gpu and learner.step % GPU_READ_EVERY and not (checkpoint or draw or export):
                    continue
                # All processes get the same two numbers, so they all stop at the same step.
                shared = torch.stack([torch.stack(losses).mean(), losses[0].new_tensor(stop.is_set())])
                loss, stopping = accelerator.reduce(shared, "mean").tolist()
                losses.clear()
                if not np.isfinite(loss) or ((checkpoint or stopping or export) and not learner.is_finite()):
                    raise FloatingPointError(
                        f"The loss or the weights stopped being finite by step {learner.step}; "
                        f"lower `learning_rate`, or use bf16 in place of fp16. {self.folder.last_good()}"
                    )
                bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
                accelerator.log({"loss": loss, "lr": learner.learning_rate}, step=learner.step)
                if accelerator.is_main_process and (checkpoint or stopping):
                    self.outputs.checkpoint()
                if stopping and not finished:
                    accelerator.wait_for_everyone()
                    raise Interrupted(f"Saved step {learner.step}; go on with `--resume_from_checkpoint latest`.")
                if accelerator.is_main_process:
                    if checkpoint:
                        self.outputs.validate()
                    if draw and not finished:
                        self.outputs.draw()
                    if export and not finished:
                        self.outputs.export()


def train(settings: TrainingSettings | None = None, **overrides: Any) -> Path:
    """Train with `settings`, or with their fields as keywords, and return the pipeline's folder."""
    return Trainer(replace(settings or TrainingSettings(), **overrides)).run()
