import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from runs import assert_same_run, colour_folder, weights_of
from safetensors.torch import load_file
from stored_data import write_images
from test_training import crash, interrupt_at
from torch.testing import assert_close

import diffusers_schedules as ds
from diffusers_schedules.cli import main
from diffusers_schedules.evaluation.loading import load_pipeline, load_scheduler
from diffusers_schedules.evaluation.real_images import real_images
from diffusers_schedules.training.checkpoints import checkpoints_in, step_of
from diffusers_schedules.training.configs import read_config
from diffusers_schedules.training.history import CURVES_FILE, QUANTILES, Curve, read_curves
from diffusers_schedules.training.learner import Learner
from diffusers_schedules.training.outputs import Outputs

STORED = Path(__file__).parents[1] / "stored/1/run"


def steps_in(folder):
    return [step_of(path) for path in checkpoints_in(folder)]


def test_a_rewind_goes_on_and_deletes_nothing_of_the_other_line(train):
    folder = train(max_train_steps=8, checkpointing_steps=2)
    old = {step: (folder / f"checkpoint-{step}/training_state.pt").read_bytes() for step in (2, 4, 6, 8)}
    train(resume_from_checkpoint="checkpoint-2", max_train_steps=4, checkpointing_steps=1, checkpoints_total_limit=1)
    assert steps_in(folder) == [2, 4]
    train(resume_from_checkpoint="latest", max_train_steps=6)
    assert steps_in(folder) == [2, 6] and steps_in(folder / "set-aside-1") == [4, 6, 8]
    assert {*old.values()} < {path.read_bytes() for path in folder.rglob("training_state.pt")}


def test_a_few_checkpoints_are_kept_with_the_best_and_what_the_user_made(train, tmp_path, monkeypatch):
    colour_folder(tmp_path / "data/more", 50)
    monkeypatch.setattr(
        Outputs, "validate", lambda self: abs(self.learner.step - 3) if self.learner.step > 1 else np.nan
    )

    def meddle(_):
        (tmp_path / "run/checkpoint-2/notes.txt").write_text("mine")
        shutil.copytree(tmp_path / "run/checkpoint-1", tmp_path / "run/checkpoint-0")

    interrupt_at(monkeypatch, 2, meddle)
    train(max_train_steps=8, checkpointing_steps=1)
    folder = train(max_train_steps=12, checkpointing_steps=1, resume_from_checkpoint="latest")
    assert steps_in(folder) == [0, 2, 3, 9, 10, 11, 12]
    assert '"best": "checkpoint-3"' in (folder / "checkpoints.json").read_text()


def test_a_second_run_in_one_folder_is_refused(train, monkeypatch):
    refused = []

    def second(_):
        for settings in ({"resume_from_checkpoint": "latest"}, {"overwrite_output_dir": True}):
            with pytest.raises(ValueError, match="Another run is writing") as error:
                train(**settings)
            refused.append(error)

    interrupt_at(monkeypatch, 3, second)
    assert steps_in(train(checkpointing_steps=2)) == [2, 4, 6] and len(refused) == 2


def test_no_run_s_output_is_ever_data(train, capsys):
    train("data/first", eval_batch_size=1)
    train("data/second", eval_batch_size=1)
    train("data/second", max_train_steps=8, resume_from_checkpoint="latest")
    out = capsys.readouterr().out
    assert out.count("Data: 14 images") == 3 and "validation" not in out.lower()
    with pytest.raises(ValueError, match="holds the data"):
        train("data", overwrite_output_dir=True)


def test_a_lengthened_run_has_a_smooth_learning_rate_and_still_resumes_exactly(train, monkeypatch, tmp_path):
    rates, set_rate = [], Learner._set_learning_rate
    monkeypatch.setattr(Learner, "_set_learning_rate", lambda self: (set_rate(self), rates.append(self.learning_rate)))
    shutil.copytree(train("whole", max_train_steps=20), tmp_path / "run")
    longer = {"max_train_steps": 40, "resume_from_checkpoint": "latest", "checkpointing_steps": 23}
    whole = train("whole", **longer)
    assert np.abs(np.diff(rates)).max() < 2.02 * 0.006 / 19 and max(rates[20:]) > 0.006 / 4 > 4 * rates[-1]
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        interrupt_at(patch, 24, crash)
        train(**longer)
    assert_same_run(whole, train(**longer))


@pytest.mark.parametrize(("ending", "newest"), [(crash, 8), (lambda _: os.kill(os.getpid(), signal.SIGINT), 10)])
def test_a_stopped_run_s_folder_gives_its_newest_weights(train, monkeypatch, ending, newest):
    folder = train()
    interrupt_at(monkeypatch, 9, ending)
    with pytest.raises((SystemError, KeyboardInterrupt)):
        train(max_train_steps=20, checkpointing_steps=4, resume_from_checkpoint="latest")
    assert_close(
        dict(load_pipeline(folder).unet.state_dict()), weights_of(folder / f"checkpoint-{newest}"), atol=0, rtol=0
    )
    assert (load_pipeline(folder).name_or_path == str(folder)) == (ending is not crash)


def test_a_learned_curve_s_record_follows_the_line_of_checkpoints(train, monkeypatch):
    learned = {"scheduler": "learned", "max_train_steps": 13, "checkpointing_steps": 3, "checkpoints_total_limit": 2}
    whole = read_curves(train("whole", **learned))
    assert [curve.step for curve in whole] == [*range(9), 10, 12, 13]
    assert sum(map(Curve.is_due, range(10**6 + 1))) == 76
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        interrupt_at(patch, 8, crash)
        train(**learned)
    folder = train(**learned, resume_from_checkpoint="latest")
    assert read_curves(folder) == whole and steps_in(folder) == [12, 13]
    for step in (12, 13):
        saved = load_scheduler(folder / f"checkpoint-{step}").schedule.log_snr(QUANTILES).tolist()
        assert dict(whole)[step] == pytest.approx(saved, abs=1e-4) and saved != pytest.approx(whole[0][1], abs=1e-2)
    assert read_curves(train("branch", **learned, resume_from_checkpoint=str(folder / "checkpoint-12"))) == whole
    train(**learned | {"max_train_steps": 14}, resume_from_checkpoint="checkpoint-12")
    assert [curve.step for curve in read_curves(folder)][-2:] == [12, 14]
    assert read_curves(folder / "set-aside-1") == whole
    assert not (train(max_train_steps=1, overwrite_output_dir=True) / CURVES_FILE).exists()


def test_plot_draws_a_learned_curve_over_training(train, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        interrupt_at(patch, 0, crash)
        train("unborn", scheduler="learned")
    assert len(ds.plot(tmp_path / "unborn").axes) == 2
    folder = train(scheduler="learned", max_train_steps=8)
    with (folder / CURVES_FILE).open("a") as file:
        file.write("9,1.5,1")
    log_snr, density = ds.plot(folder, "cosine").axes[2:4]
    assert [line.get_label() for line in log_snr.lines] == [f"step {step}" for step in (0, 1, 2, 4, 8)]
    with torch.no_grad():
        schedule, (levels, heights) = load_scheduler(folder).schedule, density.lines[-1].get_data()
        assert log_snr.lines[-1].get_ydata() == pytest.approx(schedule.log_snr(QUANTILES).numpy(), abs=1e-4)
        assert np.median(np.abs(heights / schedule.density(levels).numpy() - 1)) < 0.01
    main(["plot", str(folder), "--output", str(tmp_path / "a.png")])
    assert Image.open(tmp_path / "a.png").size == (1300, 1500)


def test_a_format_1_run_keeps_its_recipe_and_its_division_of_the_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "data")
    shutil.copytree(STORED, "run")

    def held_out_of(folder):
        return [Path(record.name).resolve() for record in real_images(ds.TrainingSettings(), folder).source]

    held_out = held_out_of(Path("run"))
    assert len(held_out) == 32
    assert {"learning_rate", "base_resolution"}.isdisjoint(read_config(STORED / "training_config.json"))
    again = {"train_data_dir": "data", "model_config_name_or_path": STORED / "checkpoint-3/unet", "output_dir": "run"}
    again |= {"resume_from_checkpoint": "latest", "checkpointing_steps": 1, "checkpoints_total_limit": 1}
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        interrupt_at(patch, 4, crash)
        ds.train(**again, eval_batch_size=0)
    folder = ds.train(**again, eval_batch_size=0)
    assert_close(weights_of(folder), load_file(STORED / "step-6.safetensors"), atol=2e-4, rtol=0)
    assert steps_in(folder) == [3, 6] and held_out_of(folder) == held_out
