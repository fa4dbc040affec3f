"""The processes of one run."""

import atexit
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import distributed

from diffusers_schedules.training.settings import TrainingSettings

Result = TypeVar("Result")
FSDP = "ACCELERATE_USE_FSDP"
# Muon, the EMA and saving know nothing of these ways to split weights.
SHARDING = {
    "DeepSpeed": "ACCELERATE_USE_DEEPSPEED",
    "Megatron-LM": "ACCELERATE_USE_MEGATRON_LM",
    "a parallelism config": "ACCELERATE_USE_PARALLELISM_CONFIG",
}


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")


@contextmanager
def own_sharding() -> Iterator[bool]:
    """Whether the launch asks for FSDP. The trainer shards by itself, so accelerate and transformers are not told."""
    wanted, value = _is_set(FSDP), os.environ.pop(FSDP, None)
    try:
        yield wanted
    finally:
        os.environ.update({} if value is None else {FSDP: value})


def precision_for(settings: TrainingSettings) -> str | None:
    """None leaves the choice to `accelerate launch`, whose "no" may well be the user's."""
    if settings.mixed_precision or "ACCELERATE_MIXED_PRECISION" in os.environ or _is_set("ACCELERATE_USE_CPU"):
        return settings.mixed_precision
    return "bf16" if torch.cuda.is_available() and torch.cuda.is_bf16_supported(False) else None


def build_accelerator(settings: TrainingSettings) -> Accelerator:
    for name, variable in SHARDING.items():
        if _is_set(variable):
            raise ValueError(f"The trainer does not run under {name}; launch it with `--multi_gpu` or `--use_fsdp`.")
    accelerator = Accelerator(
        mixed_precision=precision_for(settings),
        gradient_accumulation_steps=1,
        log_with=settings.logger,
        project_dir=os.path.join(settings.output_dir, settings.logging_dir),
    )
    if accelerator.gradient_accumulation_steps != 1:
        raise ValueError("Pass `--gradient_accumulation_steps` to the script, not to `accelerate launch`.")
    if settings.logger and not accelerator.log_with:
        raise ValueError(f"The `logger` {settings.logger!r} is not installed; pip install it.")
    return accelerator


@cache
def _waiting_room() -> Any:
    """NCCL ends a run that has waited ten minutes. This group waits on the CPU, and still notices a dead process."""
    atexit.register(_close_waiting_room)
    return distributed.new_group(backend="gloo", timeout=timedelta(days=7))


def _close_waiting_room() -> None:
    """Its threads must end before Python does: one that frees its last tensor any later aborts the process."""
    if distributed.is_initialized():
        # A user may have destroyed every group, and started afresh.
        with suppress(ValueError):
            distributed.destroy_process_group(_waiting_room())
    _waiting_room.cache_clear()


def _sendable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"The main process failed: {error!r}")


class Team:
    """Work that one process does for all. Every process makes the same calls in the same order."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def from_main(self, work: Callable[[], Result]) -> Result:
        """The main process works for as long as it needs; all get its result, or its error."""
        if self.size == 1:
            return work()
        room = _waiting_room()
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = work() if self.rank == 0 else None
        except Exception as error:
            outcome[1] = _sendable(error)
            raise
        finally:
            distributed.broadcast_object_list(outcome, 0, room, torch.device("cpu"))
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def main_first(self, work: Callable[[], Result]) -> Result:
        """Each process works for itself, once the main one has filled the caches."""
        results: list[Result] = []
        self.from_main(lambda: results.append(work()))
        result = results[0] if results else work()
        self.wait()
        return result

    def wait(self) -> None:
        if self.size > 1:
            distributed.all_reduce(torch.zeros(1), group=_waiting_room())
