"""The train command, with a fault or a check planted in it: process_helper.py WHAT [flags]."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch

import diffusers_schedules as ds
from diffusers_schedules.cli import main
from diffusers_schedules.training import data
from diffusers_schedules.training.batches import Batches
from diffusers_schedules.training.learner import Learner
from diffusers_schedules.training.outputs import Outputs

# Seconds that the default process group waits, when the main process is made slow.
PATIENCE = 3
what, update, save = sys.argv[1], Learner.update, torch.save


def compare_ranks(learner):
    accelerator = learner.accelerator
    for value in [*learner.weights, *learner.ema.shadow_params, *learner.objective.state_dict().values()]:
        first, second = accelerator.gather(value.detach().reshape(1, -1))
        assert torch.equal(first, second)
    # Different data and tolerances make the ranks take different numbers of steps.
    images, tolerance = torch.randn(1, 3, 8, 8), (0.5, 1e-6)[accelerator.process_index]
    wrapped = torch.nn.parallel.DistributedDataParallel(learner.task.model)
    bits, report = ds.bits_per_dim(wrapped, learner.objective.scheduler, images, tolerance=tolerance)
    assert bits.isfinite().all() and len(accelerator.gather(torch.tensor([report.calls])).unique()) == 2
    print("ranks agree")


def planted_update(self, *arguments):
    if what == "error" and self.step == 4 and self.accelerator.is_last_process:
        raise ValueError("planted")
    if what.endswith(f"@{self.step}") and self.accelerator.is_last_process:
        os.kill(os.getpid(), getattr(signal, what.partition("@")[0]))
    loss = update(self, *arguments)
    if what == "compare-ranks" and self.step == self.settings.max_train_steps:
        compare_ranks(self)
    return loss


def planted_save(state, path):
    if what == "kill-saving" and state["step"] == 6:
        path.write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)
    save(state, path)


def slowed(function):
    def slow(*arguments):
        time.sleep(PATIENCE + 1)
        return function(*arguments)

    return slow


def stuck_loader(self, number, load=Batches.__getitem__):
    if number > 4 and os.environ["RANK"] == "1":
        time.sleep(1000)
    return load(self, number)


if __name__ == "__main__":
    if "--streaming" in sys.argv:
        import datasets

        datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0.2
    if what == "slow-main":
        torch.distributed.init_process_group("gloo")
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=PATIENCE))
        data.survey, Outputs.draw = slowed(data.survey), slowed(Outputs.draw)
    if what == "error":
        Batches.__getitem__ = stuck_loader
    Learner.update, torch.save = planted_update, planted_save
    main(["train", *sys.argv[2:]])
