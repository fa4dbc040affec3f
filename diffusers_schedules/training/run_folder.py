"""The one owner of a run's folder. Whatever is in it under a real name is complete, whenever the run was killed.

The checkpoints at its top are one line of descent. A ledger names those that the line may delete, with their validation
losses, and the step of the pipeline at the top.
"""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from diffusers_schedules.training.averages import snapshots_in
from diffusers_schedules.training.checkpoints import STATE_FILE, checkpoints_in, save_state, step_of
from diffusers_schedules.training.configs import is_run, run_config, write_config
from diffusers_schedules.training.files import files_in, flush, move_files
from diffusers_schedules.training.history import (
    CURVES_FILE,
    CURVES_HEADER,
    HEADER,
    HISTORY_FILE,
    Curve,
    Entry,
    read_curves,
    read_history,
)
from diffusers_schedules.training.settings import TrainingSettings

LEDGER_FILE, LOCK_FILE, STAGING, CACHE = "checkpoints.json", ".lock", ".unfinished", ".encoded"
# Loaders look for these first, so they move in last.
INDEX_FILE = "model_index.json"
LORA_FILE = "pytorch_lora_weights.safetensors"
NETWORK_FILE = "network.safetensors"
MARKS = (INDEX_FILE, LORA_FILE, NETWORK_FILE)
Writer = Callable[[Path], object]


class RunFolder:
    """Everything is written under a hidden name, flushed to disk, and then renamed. Write only inside `owned`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def _ledger(self) -> dict[str, Any]:
        try:
            return json.loads((self.path / LEDGER_FILE).read_bytes())
        except (FileNotFoundError, ValueError):
            # Without a ledger nothing may be deleted.
            return {}

    def _record(self, **entries: object) -> None:
        text = json.dumps(self._ledger() | entries, indent=2)
        self.publish(lambda folder: (folder / LEDGER_FILE).write_text(text))

    def _has_pipeline(self) -> bool:
        return any((self.path / name).exists() for name in MARKS)

    def _holds(self, checkpoint: Path | None) -> bool:
        return checkpoint is not None and checkpoint.resolve().parent == self.path.resolve()

    def last_good(self) -> str:
        found = checkpoints_in(self.path)
        return f"The last good checkpoint is {found[-1]}." if found else "There is no checkpoint yet."

    def newest_weights(self) -> Path:
        """This folder, or its last checkpoint if the run was killed after the pipeline at the top was written."""
        config, found = run_config(self.path), checkpoints_in(self.path)
        if config is None or not found:
            return self.path
        step = step_of(found[-1])
        exported = self._ledger().get("exported", step if step >= config["max_train_steps"] else None)
        return self.path if self._has_pipeline() and (exported or 0) >= step else found[-1]

    @contextmanager
    def owned(self) -> Iterator[None]:
        """The system drops the lock when its process ends, so a killed run leaves none behind."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / LOCK_FILE).acquire(timeout=0)
        except Timeout:
            raise ValueError(f"Another run is writing to {self.path}; stop it, or pass another `output_dir`.") from None
        with lock:
            yield

    def check_free(self) -> None:
        if (self.path / LOCK_FILE).exists():
            with self.owned():
                pass

    def starting_point(self, settings: TrainingSettings) -> Path | None:
        """The checkpoint to resume from, after making sure that the run will not overwrite anything unasked."""
        output, wanted, found = self.path, settings.resume_from_checkpoint, checkpoints_in(self.path)
        checkpoint = found[-1] if wanted == "latest" and found else None
        if wanted and wanted != "latest":
            checkpoint = next((path for path in (Path(wanted), output / wanted) if (path / STATE_FILE).exists()), None)
            if checkpoint is None:
                raise ValueError(f"`resume_from_checkpoint` {wanted} is not a checkpoint; pass one, or 'latest'.")
        if output.exists() and not output.is_dir():
            raise ValueError(f"`output_dir` {output} is a file; pass a folder.")
        inputs = {
            "the model that is being fine-tuned": settings.pretrained_model_name_or_path,
            "the autoencoder": settings.pretrained_vae_model_name_or_path,
            "the data": settings.dataset_name or settings.train_data_dir,
            "the validation data": settings.validation_data_dir,
        }
        for what, path in inputs.items():
            if path and Path(path).resolve() in [
                own.resolve() for own in (output, output / "samples", output / "vae", *found)
            ]:
                raise ValueError(f"`output_dir` {output} holds {what}; pass another folder.")
        contents = {path.name for path in output.glob("*")} - {STAGING, LOCK_FILE}
        # A run that was killed before its first checkpoint left nothing worth keeping.
        restarting = wanted == "latest" and is_run(output) and not self._has_pipeline()
        if contents and not (self._holds(checkpoint) or restarting or settings.overwrite_output_dir):
            raise ValueError(
                f"`output_dir` {output} is not empty. Pass `--resume_from_checkpoint latest` to go on, "
                "`--overwrite_output_dir` to replace it, or another folder."
            )
        return checkpoint

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        staging = self.path / STAGING
        try:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            yield staging
        except (OSError, RuntimeError, SafetensorError) as error:
            raise OSError(f"Cannot write to {self.path}; is the disk full? ({error}) {self.last_good()}") from None
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _delete(self, paths: list[Path]) -> None:
        with self._staging() as staging:
            for path in paths:
                path.rename(staging / path.name)

    def _set_aside(self, paths: list[Path]) -> Path | None:
        if not paths:
            return None
        aside = next(path for number in count(1) if not (path := self.path / f"set-aside-{number}").exists())
        aside.mkdir()
        for path in paths:
            path.rename(aside / path.name)
        return aside

    def _was_added_to(self, checkpoint: Path) -> bool:
        entry = self._ledger().get("checkpoints", {}).get(checkpoint.name)
        names = (name for name in files_in(checkpoint) if not Path(name).name.startswith("."))
        return entry is not None and not set(names) <= set(entry["files"])

    def begin(self, checkpoint: Path | None, step: int, config: dict[str, Any]) -> Path | None:
        """Make the folder this run's. Returns the subfolder to which other lines' checkpoints were moved, if any."""
        found = checkpoints_in(self.path)
        history = [entry for entry in read_history(checkpoint.parent) if entry.step <= step] if checkpoint else []
        curves = [curve for curve in read_curves(checkpoint.parent) if curve.step <= step] if checkpoint else []
        if checkpoint is not None and self._holds(checkpoint):
            others = [path for path in found if step_of(path) > step and not path.samefile(checkpoint)]
            if others:
                # The earlier checkpoints now belong to two lines, so neither may delete them.
                self._record(checkpoints={}, best=None, exported=None)
                pictures = {path: path.stem.removeprefix("step-") for path in self.path.glob("samples/step-*.png")}
                others += [path for path, number in pictures.items() if number.isdecimal() and int(number) > step]
                others += [*self.path.glob(HISTORY_FILE), *self.path.glob(CURVES_FILE)]
            elif "exported" not in self._ledger():
                self._record(exported=step if self.newest_weights() == self.path else None)
            aside = self._set_aside(others + [path for at, path in snapshots_in(self.path).items() if at > step])
        else:
            aside = self._set_aside([path for path in found if self._was_added_to(path)])
            marks = [self.path / name for name in MARKS if (self.path / name).exists()]
            derived = [*self.path.glob(CACHE), *self.path.glob(CURVES_FILE), *snapshots_in(self.path).values()]
            self._delete([*marks, *checkpoints_in(self.path), *derived])
        self.publish(lambda folder: write_config(folder, config))
        self.publish(lambda folder: (folder / HISTORY_FILE).write_text(HEADER + "".join(map(Entry.line, history))))
        if curves or (self.path / CURVES_FILE).exists():
            text = CURVES_HEADER + "".join(map(Curve.line, curves))
            self.publish(lambda folder: (folder / CURVES_FILE).write_text(text))
        if not self._holds(checkpoint):
            self._record(checkpoints={}, best=None, exported=None)
        return aside

    def note(self, row: Entry | Curve) -> None:
        """The two histories are the only files that grow in place."""
        name, header = (CURVES_FILE, CURVES_HEADER) if isinstance(row, Curve) else (HISTORY_FILE, HEADER)
        with (self.path / name).open("a") as file:
            file.write(row.line() if file.tell() else header + row.line())

    def cache(self, name: str) -> Path:
        """It lasts as long as the run can be resumed; a new run in this folder starts without it."""
        return self.path / CACHE / f"{name}.sqlite"

    def publish(self, write: Writer) -> list[str]:
        """Put the files that `write` makes into the run's folder, and return their names."""
        with self._staging() as staging:
            write(staging)
            return move_files(staging, self.path, last=MARKS)

    def export(self, step: int, write_pipeline: Writer) -> list[str]:
        self._record(exported=None)
        names = self.publish(write_pipeline)
        self._record(exported=step)
        return names

    def save_checkpoint(self, state: dict[str, Any], write_pipeline: Writer) -> None:
        target = self.path / f"checkpoint-{state['step']}"
        self._set_aside([target] if target.exists() else [])
        with self._staging() as staging:
            (new := staging / "new").mkdir()
            write_pipeline(new)
            write_config(new, state["settings"])
            save_state(new, state)
            for path in (*new.rglob("*"), new):
                flush(path)
            new.rename(target)
            flush(self.path)
        entry = {"validation_loss": None, "files": files_in(target)}
        self._record(checkpoints=self._ledger().get("checkpoints", {}) | {target.name: entry})

    def prune(self, validation_loss: float | None, keep: int) -> None:
        """Note the newest checkpoint's loss. Keep that one, then the best, then the next newest."""
        entries = self._ledger()["checkpoints"]
        own = [path for path in checkpoints_in(self.path)[::-1] if path.name in entries]
        if validation_loss is not None and math.isfinite(validation_loss):
            entries[own[0].name]["validation_loss"] = validation_loss
        losses = {path: loss for path in own if (loss := entries[path.name]["validation_loss"]) is not None}
        best = sorted(losses, key=losses.__getitem__)[:1]
        ranked = list(dict.fromkeys([own[0], *best, *own]))
        self._delete([path for path in ranked[keep:] if not self._was_added_to(path)])
        kept = {path.name: entries[path.name] for path in reversed(own) if path.exists()}
        self._record(checkpoints=kept, best=best[0].name if best and best[0].name in kept else None)
