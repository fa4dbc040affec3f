"""The EMA whose length is chosen after training."""

import numpy as np
import pytest
import torch
from test_own_networks import Net
from test_training import crash, interrupt_at
from text_models import text_model
from torch.nn.utils import parameters_to_vector

import diffusers_schedules as ds
from diffusers_schedules.evaluation.loading import load_pipeline
from diffusers_schedules.training.averages import exponent_of, mixture, snapshots_in
from diffusers_schedules.training.learner import Learner


def test_lengths_are_those_of_the_paper():
    assert [exponent_of(0.05), exponent_of(0.1)] == pytest.approx([16.97, 6.94], abs=0.01)
    assert mixture([10, 20], 0.1) == pytest.approx(np.array([[0, 0], [0, 1]]), abs=1e-6)
    with pytest.raises(ValueError, match="cannot give"):
        mixture([100], 0.25)


def test_any_length_is_the_average_that_a_resumed_run_would_have_kept(tmp_path, monkeypatch):
    data, path, update = torch.randn(50, 2), {}, Learner.update

    def recorded(self, *arguments):
        loss = update(self, *arguments)
        path[self.step] = parameters_to_vector(self.weights).detach()
        return loss

    def run(**changes):
        torch.manual_seed(0)
        settings = {"max_train_steps": 60, "checkpointing_steps": 6, "post_hoc_ema": True, "output_dir": tmp_path}
        ds.train(model=(net := Net((2,))), data=data, **settings | changes)
        return net

    monkeypatch.setattr(Learner, "update", recorded)
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        interrupt_at(patch, 27, crash)
        run()
    net = run(resume_from_checkpoint="latest")
    for length, last in ((0.07, 60), (0.2, 60), (0.15, 54)):
        shares = (torch.arange(last + 1) / last).pow(exponent_of(length) + 1).diff()
        truth = shares @ torch.stack([path[step] for step in range(1, last + 1)])
        ds.load_ema(net, tmp_path if last == 60 else tmp_path / f"checkpoint-{last}", length)
        assert (parameters_to_vector(net.parameters()) - truth).norm() < 0.1 * (path[last] - truth).norm()
    run(resume_from_checkpoint="checkpoint-48", max_train_steps=50)
    assert max(snapshots_in(tmp_path)) == 50
    run(overwrite_output_dir=True, max_train_steps=1, post_hoc_ema=False)
    with pytest.raises(ValueError, match="post_hoc_ema"):
        ds.load_ema(net, tmp_path, 0.1)


def test_the_commands_load_a_lora_at_any_length(train, tmp_path):
    text_model("sd", tmp_path).save_pretrained(tmp_path / "base")
    settings = {"pretrained_model_name_or_path": tmp_path / "base", "rank": 1, "instance_prompt": "a"}
    folder = train(**settings, post_hoc_ema=True, max_train_steps=3)
    short, long = (parameters_to_vector(load_pipeline(folder, ema_length=x).unet.parameters()) for x in (0.05, 0.1))
    assert 0 < (short - long).abs().max() < 1e-4
