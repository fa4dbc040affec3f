"""The training loop."""

import math
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from threading import Event
from typing import Any

import torch
from diffusers import DiffusionPipeline, ModelMixin
from tqdm.auto import tqdm

from diffusers_schedules.losses.training_noise import training_noise
from diffusers_schedules.training import noise_recipe, recipe
from diffusers_schedules.training.checkpoints import load_state
from diffusers_schedules.training.history import Curve, Entry
from diffusers_schedules.training.hub import Publisher
from diffusers_schedules.training.learner import Learner
from diffusers_schedules.training.model_card import model_card
from diffusers_schedules.training.outputs import Outputs
from diffusers_schedules.training.parts import Supplied
from diffusers_schedules.training.plan import plan_run
from diffusers_schedules.training.processes import Team, build_accelerator, own_sharding
from diffusers_schedules.training.run_folder import RunFolder
from diffusers_schedules.training.settings import PATHS, TrainingSettings
from diffusers_schedules.training.sources import Stream, chunks
from diffusers_schedules.training.stopping import Interrupted, stop_request

# Reading the loss makes a GPU wait, so it is read only this often.
GPU_READ_EVERY = 20
# fp16's loss scaler skips a step that overflows. So many in a row are no accident.
MOST_SKIPPED_STEPS = 40


class Trainer:
    """Checks everything and builds the run; nothing is written until `run`.

    `named` are settings that the user gave, even if they equal their defaults.
    """

    def __init__(
        self, settings: TrainingSettings, named: Collection[str] = (), supplied: Supplied | None = None
    ) -> None:
        with own_sharding() as sharded:
            self._build(settings, named, supplied or Supplied(), sharded)

    def _build(self, settings: TrainingSettings, named: Collection[str], supplied: Supplied, sharded: bool) -> None:
        self.accelerator = accelerator = build_accelerator(settings)
        self.team = Team(accelerator.process_index, accelerator.num_processes)
        self.folder = RunFolder(Path(settings.output_dir))
        self.team.from_main(self.folder.check_free)
        self.checkpoint = self.team.from_main(lambda: self.folder.starting_point(settings))
        state = load_state(self.checkpoint) if self.checkpoint else None
        device, precision, given = accelerator.device, accelerator.mixed_precision, _given(settings, named)
        if settings.compile and device.type == "cpu" and precision != "no":
            # With torch 2.13, a UNet's deeper layers then got gradients of zero.
            raise ValueError("On a CPU, `compile` needs float32; leave it or `mixed_precision` out.")
        self.plan = plan = plan_run(settings, given, supplied, state, device, precision, self.team)
        self.settings, self.batches = plan.settings, plan.batches
        objective = noise_recipe.build_objective(plan.settings, plan.scheduler, resuming=bool(state))
        self.team.wait()
        learner_class = Learner
        if sharded and self.team.size > 1:
            from diffusers_schedules.training.sharding import ShardedLearner as learner_class  # type: ignore[assignment]
        self.learner = learner_class(plan, objective, accelerator)
        if state:
            self.learner.load_state_dict(state)
        self.outputs = Outputs(plan, self.learner, self.folder)

    def run(self) -> Path:
        accelerator = self.accelerator
        accelerator.print(self.plan.summary(accelerator.device, accelerator.mixed_precision))
        with ExitStack() as held:
            self.team.from_main(lambda: self._begin(held))
            self._use_caches(held)
            with stop_request() as stop:
                self._loop(stop)
                self.learner.gather()
                self.team.from_main(self._export_last)
                self.learner.finish()
            # Everything is saved by now, so Ctrl-C may cut the retries short.
            self.team.from_main(lambda: self.outputs.publisher.finish() if self.outputs.publisher else None)
        accelerator.print(f"Saved step {self.learner.step} to {self.folder.path}")
        return self.folder.path

    def _begin(self, held: ExitStack) -> None:
        plan, settings, accelerator = self.plan, self.settings, self.accelerator
        held.enter_context(self.folder.owned())
        # Checking the data may have taken long enough for another run to come and go.
        if self.folder.starting_point(settings) != self.checkpoint:
            raise ValueError(f"Another run has written to {self.folder.path} meanwhile; start this one again.")
        if settings.push_to_hub:
            card = partial(model_card, settings, kind=plan.task.kind, own_scheduler=plan.lora_needs_scheduler)
            self.outputs.publisher = Publisher(settings, self.folder, card)
        if self.checkpoint:
            accelerator.print(f"Resuming from {self.checkpoint}")
        if aside := self.folder.begin(self.checkpoint, self.learner.step, plan.config):
            accelerator.print(f"Checkpoints that are not this run's have moved to {aside}")
        if not self.checkpoint:
            self._note_curve()
        shared = {name: value for name, value in settings.stored().items() if value is not None and name not in PATHS}
        accelerator.init_trackers("train", shared)
        for tracker in accelerator.trackers:
            held.callback(tracker.finish)

    def _note_curve(self) -> None:
        training = training_noise(self.plan.scheduler)
        if training.learned is not None and self.accelerator.is_main_process:
            self.folder.note(Curve.of(self.learner.step, training.schedule))

    def _use_caches(self, held: ExitStack) -> None:
        """The main process encodes what is not in the run's caches yet, and then all read from them."""
        settings, task, data = self.settings, self.plan.task, self.plan.data
        latents, captions = self.folder.cache("latents"), self.folder.cache("captions")
        if settings.cache_latents:
            self.team.from_main(lambda: task.codec.fill(latents, self.plan.batches))
            self.batches = replace(self.plan.batches, image_format=task.codec.cached(latents, held))
        records = (record for part in chain(chunks(data.training), [data.validation]) for record in part)
        wanted = settings.cache_text_embeddings
        allowed = wanted is not False and not isinstance(data.training, Stream)
        cached = allowed and self.team.from_main(lambda: task.conditioner.fill(captions, records, bool(wanted)))
        task.conditioner.start(captions if cached else None, held)

    def _export_last(self) -> None:
        # The weights come first, in case drawing runs out of memory.
        self.outputs.export()
        self.outputs.draw()
        self.outputs.upload()

    def _every(self, epochs: int | None) -> bool:
        epoch = recipe.steps_per_epoch(self.plan.data, self.batches.total)
        return bool(epochs and epoch and self.learner.step % (epochs * epoch) == 0)

    def _write(self, checkpoint: bool, draw: bool, export: bool) -> None:
        if checkpoint:
            self.outputs.checkpoint()
        if draw:
            self.outputs.draw()
        if export:
            self.outputs.export()
            self.outputs.upload()
        elif checkpoint and self.outputs.publisher and self.learner.step != self.settings.max_train_steps:
            self.outputs.publisher.retry()

    def _save_and_stop(self) -> None:
        self.outputs.checkpoint(validate=False)
        self.outputs.export()

    def _read(self, losses: list[torch.Tensor], stop: Event) -> tuple[float, bool, bool]:
        """(mean finite loss, whether every loss was finite, whether to stop): the same on every process."""
        stacked = torch.stack(losses)
        finite = stacked.isfinite()
        numbers = [stacked.where(finite, 0).sum(), finite.sum(), (~finite).sum(), stacked.new_tensor(stop.is_set())]
        total, good, bad, stopping = self.accelerator.reduce(torch.stack(numbers), "sum").tolist()
        return total / good if good else math.nan, not bad, bool(stopping)

    def _loop(self, stop: Event) -> None:
        accelerator, settings, learner, steps = (
            self.accelerator,
            self.settings,
            self.learner,
            self.settings.max_train_steps,
        )
        assert steps is not None
        workers, device = settings.dataloader_num_workers or 0, accelerator.device.type
        losses, last_sound = [], learner.step
        with (
            closing(self.batches.iterate(learner.first_step_to_read, steps, workers, device == "cuda")) as batches,
            tqdm(initial=learner.step, total=steps, desc="Training", disable=not accelerator.is_main_process) as bar,
        ):
            learner.recall(batches)
            while learner.step < steps:
                losses.append(learner.update(batches, self.batches.total))
                bar.update()
                finished = learner.step == steps
                if finished or Curve.is_due(learner.step):
                    self._note_curve()
                checkpoint = finished or learner.step % settings.checkpointing_steps == 0
                draw = self._every(settings.save_images_epochs) if settings.save_images_epochs else checkpoint
                export = self._every(settings.save_model_epochs)
                if device != "cpu" and learner.step % GPU_READ_EVERY and not (checkpoint or draw or export):
                    continue
                loss, all_finite, stopping = self._read(losses, stop)
                losses.clear()
                last_sound = learner.step if math.isfinite(loss) else last_sound
                skipped = accelerator.scaler is not None and learner.step - last_sound < MOST_SKIPPED_STEPS
                if not (all_finite or skipped) or ((checkpoint or stopping or export) and not learner.is_finite()):
                    raise FloatingPointError(
                        f"The loss or the weights stopped being finite by step {learner.step}; "
                        f"lower `learning_rate`, or use bf16 in place of fp16. {self.folder.last_good()}"
                    )
                bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
                accelerator.log({"loss": loss, "lr": learner.learning_rate}, step=learner.step)
                if accelerator.is_main_process:
                    self.folder.note(Entry(learner.step, loss, learner.learning_rate))
                if checkpoint or draw or export or stopping:
                    learner.gather()
                if stopping and not finished:
                    self.team.from_main(self._save_and_stop)
                    raise Interrupted(f"Saved step {learner.step}; go on with `--resume_from_checkpoint latest`.")
                if checkpoint or draw or export:
                    self.team.from_main(
                        partial(self._write, checkpoint, draw and not finished, export and not finished)
                    )


def _given(settings: TrainingSettings, named: Collection[str]) -> set[str]:
    values = ((setting, getattr(settings, setting.name)) for setting in fields(settings))
    return {s.name for s, value in values if value is not None and (value != s.default or s.name in named)}


def train(
    settings: TrainingSettings | None = None,
    *,
    model: Any = None,
    data: Any = None,
    vae: ModelMixin | None = None,
    **overrides: Any,
) -> Path:
    """Train with `settings`, or with their fields as keywords, and return the output folder.

    Args:
        model: Any `nn.Module` that is called as `model(sample, timesteps)`, or a pipeline to fine-tune. It ends with
            the weights that were saved, in evaluation mode, on the device that it came from.
        data: A tensor or array with one example in each row, a torch `Dataset` or a `datasets` data set; or a dict of
            them, with a "train" and a "validation" split.
        vae: An autoencoder, on whose latents to train.
    """
    parts = model.components.values() if isinstance(model, DiffusionPipeline) else [model]
    modules = [part for part in (*parts, vae) if isinstance(part, torch.nn.Module)]
    homes = [(module, weight.device) for module in modules for weight in islice(module.parameters(), 1)]
    try:
        return Trainer(
            replace(settings or TrainingSettings(), **overrides), overrides, Supplied(model, data, vae)
        ).run()
    finally:
        for module, device in homes:
            module.to(device)
