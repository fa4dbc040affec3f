"""Runs of several kinds, for one process or for two under FSDP: sharded_runs.py FOLDER."""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from test_latents_and_arrays import dit_config
from test_own_networks import Net
from text_models import text_model

import diffusers_schedules as ds
from diffusers_schedules.training.learner import Learner

KINDS = ("own", "dit", "lora")


def run(kind, output, scratch, processes, **changes):
    torch.manual_seed(0)
    settings = {"data": torch.rand(12, 3, 8, 8), "max_train_steps": 4, "checkpointing_steps": 2, "adam_epsilon": 1e-4}
    settings |= {"train_batch_size": 2 // processes, "gradient_accumulation_steps": 2, "mixed_precision": "no"}
    settings |= {"eval_batch_size": 1, "ddpm_num_inference_steps": 1, "post_hoc_ema": True, "output_dir": output}
    if kind == "own":
        settings |= {"model": Net((3, 8, 8)), "scheduler": "learned"}
    elif kind == "dit":
        settings |= {
            "model_config_name_or_path": dit_config(scratch, in_channels=3, sample_size=8),
            "optimizer": "adamw",
        }
    else:
        settings |= {"model": text_model("sd3", scratch), "rank": 2, "instance_prompt": "a", "learning_rate": 0.01}
        settings |= {"gradient_checkpointing": True}
    ds.train(**settings | changes)
    return settings.get("model")


def checked_update(self, *arguments, update=Learner.update):
    loss = update(self, *arguments)
    moments = [value for state in self.optimizer.state.values() for value in state.values() if value.ndim > 1]
    for tensors in (self.weights, self.ema.shadow_params, moments):
        assert sum(each.to_local().numel() for each in tensors) < 0.6 * sum(each.numel() for each in tensors)
    return loss


if __name__ == "__main__":
    folder, Learner.update = Path(sys.argv[1]), checked_update
    scratch = folder / f"scratch-{os.environ['RANK']}"
    for kind in KINDS:
        run(kind, folder / f"{kind}-sharded", scratch, 2)
    net = run("own", folder / "own-resumed", scratch, 2, resume_from_checkpoint=folder / "own/checkpoint-2")
    torch.testing.assert_close(net.state_dict(), load_file(folder / "own-resumed/network.safetensors"))
