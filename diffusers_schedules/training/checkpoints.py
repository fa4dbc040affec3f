"""A run's folder. Whatever is in it under a real name is complete, whenever the run was killed."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from diffusers_schedules.training.settings import TrainingSettings

FORMAT_VERSION = 1
CONFIG_FILE = "training_config.json"
STATE_FILE = "training_state.pt"
STAGING = ".unfinished"
# Loaders look for these first, so they move in last.
INDEX_FILE = "model_index.json"
LORA_FILE = "pytorch_lora_weights.safetensors"


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted((path for path in found if path.is_dir()), key=lambda path: int(path.name.split("-")[1]))


def find_checkpoint(settings: TrainingSettings) -> Path | None:
    """The checkpoint to resume from, after making sure that the run will not overwrite anything unasked."""
    output, wanted = Path(settings.output_dir), settings.resume_from_checkpoint
    checkpoint = None
    if wanted == "latest":
        checkpoint = next(reversed(checkpoints_in(output)), None)
    elif wanted:
        checkpoint = next((path for path in (Path(wanted), output / wanted) if (path / STATE_FILE).exists()), None)
        if checkpoint is None:
            raise ValueError(f"`resume_from_checkpoint` {wanted} is not a checkpoint; pass one, or 'latest'.")
    if output.exists() and not output.is_dir():
        raise ValueError(f"`output_dir` {output} is a file; pass a folder.")
    base = settings.pretrained_model_name_or_path
    if base and Path(base).resolve() in [path.resolve() for path in (output, *checkpoints_in(output))]:
        raise ValueError(f"`output_dir` {output} holds the model that is being fine-tuned; pass another folder.")
    contents = {path.name for path in output.glob("*")} - {STAGING}
    # A run that was killed before its first checkpoint left nothing worth keeping.
    restarting = wanted == "latest" and CONFIG_FILE in contents and not contents & {INDEX_FILE, LORA_FILE}
    if contents and not (is_inside(checkpoint, output) or restarting or settings.overwrite_output_dir):
        raise ValueError(
            f"`output_dir` {output} is not empty. Pass `--resume_from_checkpoint latest` to go on, "
            "`--overwrite_output_dir` to replace it, or another folder."
        )
    return checkpoint


def is_inside(checkpoint: Path | None, output: Path) -> bool:
    return checkpoint is not None and checkpoint.resolve().parent == output.resolve()


def load_state(checkpoint: Path) -> dict[str, Any]:
    try:
        state = torch.load(checkpoint / STATE_FILE, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(f"{checkpoint} is damaged ({type(error).__name__}); resume from an earlier one.") from None
    if state["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{checkpoint} was written by a newer release; upgrade diffusers-schedules.")
    return state


def check_same_run(state: dict[str, Any], settings: TrainingSettings, identity: dict[str, Any]) -> None:
    fixed = [setting.name for setting in fields(settings) if not setting.metadata["free"]]
    before, now = state["settings"] | state["identity"], settings.stored() | identity
    if changed := [name for name in (*fixed, *identity) if name in before and before[name] != now[name]]:
        details = "; ".join(
            f"the {name} differs" if name in ("data", "model") else f"`{name}` was {before[name]!r}, not {now[name]!r}"
            for name in changed
        )
        raise ValueError(f"Cannot resume with other settings: {details}. Restore them, or start a new run.")
    if state["step"] > now["max_train_steps"]:
        raise ValueError(f"The checkpoint is at step {state['step']}; raise `max_train_steps` to at least that.")


def _flush(path: Path) -> None:
    if path.is_file() or os.name == "posix":
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class RunFolder:
    """Everything is written under a hidden name, flushed to disk, and then renamed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def last_good(self) -> str:
        found = checkpoints_in(self.path)
        return f"The last good checkpoint is {found[-1]}." if found else "There is no checkpoint yet."

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        staging = self.path / STAGING
        try:
            shutil.rmtree(staging, ignore_errors=True)
            (staging / "new").mkdir(parents=True)
            yield staging
        except (OSError, RuntimeError, SafetensorError) as error:
            raise OSError(f"Cannot write to {self.path}; is the disk full? ({error}) {self.last_good()}") from None
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    @staticmethod
    def _written(staging: Path, write: Callable[[Path], None]) -> Path:
        write(staging / "new")
        for path in (*(staging / "new").rglob("*"), staging / "new"):
            _flush(path)
        return staging / "new"

    def publish(self, write: Callable[[Path], None]) -> None:
        """Put the files that `write` makes into the run's folder."""
        with self._staging() as staging:
            new = self._written(staging, write)
            for file in sorted((p for p in new.rglob("*") if p.is_file()), key=lambda p: p.name == INDEX_FILE):
                target = self.path / file.relative_to(new)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)

    def save_checkpoint(self, state: dict[str, Any], write_pipeline: Callable[[Path], None], keep: int | None) -> None:
        def write(folder: Path) -> None:
            write_pipeline(folder)
            write_config(folder, state["settings"])
            torch.save(state | {"format_version": FORMAT_VERSION}, folder / STATE_FILE)

        with self._staging() as staging:
            new, target = self._written(staging, write), self.path / f"checkpoint-{state['step']}"
            if target.exists():
                target.rename(staging / "replaced")
            new.rename(target)
            _flush(self.path)
            for old in checkpoints_in(self.path)[:-keep] if keep else ():
                if old != target:
                    old.rename(staging / old.name)

    def forget_earlier_run(self) -> None:
        """Remove what a later resume or load could mistake for this run's; the user's other files stay."""
        with self._staging() as staging:
            for old in (*checkpoints_in(self.path), self.path / INDEX_FILE, self.path / LORA_FILE):
                if old.exists():
                    old.rename(staging / old.name)


def write_config(folder: Path, stored: dict[str, Any]) -> None:
    (folder / CONFIG_FILE).write_text(json.dumps(stored, indent=2) + "\n")
