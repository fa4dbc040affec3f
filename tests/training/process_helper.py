"""The train command, with a fault or a check planted in it: process_helper.py WHAT [flags]."""

import os
import signal
import sys

import torch

import diffusers_schedules as ds
from diffusers_schedules.cli import main
from diffusers_schedules.training.learner import Learner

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


if __name__ == "__main__":
    Learner.update, torch.save = planted_update, planted_save
    main(["train", *sys.argv[2:]])
