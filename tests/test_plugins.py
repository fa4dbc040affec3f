import shutil
from pathlib import Path

import pytest
from runs import colour_folder, python

import diffusers_schedules as ds

ROOT = Path(__file__).parents[1]


def install(source, target):
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", target, source)


def test_built_in_pieces_are_plugins_and_typos_get_a_suggestion():
    assert ds.scheduler_class("ve-geometric") is ds.VEGeometricScheduler
    assert ds.callback_class("min-snr") is ds.MinSNRCallback
    with pytest.raises(ds.PluginError, match="Did you mean 'min-snr'"):
        ds.callback_class("minsnr")


def test_the_example_plugin_trains_and_reloads_beside_broken_ones(tmp_path):
    site = tmp_path / "site"
    install(shutil.copytree(ROOT / "examples/plugin", tmp_path / "plugin"), site)
    (broken := site / "broken-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text(
        "[diffusers.training_callbacks]\nmissing = nowhere:Thing\np2 = os:getcwd\n"
    )
    data = colour_folder(tmp_path / "data")
    flags = f"--train_data_dir {data} --schedule power --callback truncated-snr --max_train_steps 3"
    script = f"""
import diffusers, diffusers_schedules.cli as cli
cli.main(["list"])
cli.main({["train", *flags.split(), "--output_dir", str(tmp_path / "run")]})
"""
    listing = {line.split()[0]: line for line in python("-c", script, PYTHONPATH=site).stdout.splitlines() if line}
    assert "example-plugin 0.1.0" in listing["power"] and "diffusers-schedules 0" in listing["min-snr"]
    assert "BROKEN" in listing["missing"] and "claimed by" in listing["p2"]
    script = f"""
import diffusers, diffusers_schedules
pipe = diffusers.DiffusionPipeline.from_pretrained({str(tmp_path / "run")!r})
print(pipe.scheduler.schedule, len(pipe(num_inference_steps=3).images))
"""
    assert "PowerSchedule(power=0.7, limit=10.0) 1" in python("-c", script, PYTHONPATH=site).stdout
    with pytest.raises(ds.PluginError, match="install that package"):
        ds.LogSNRScheduler.from_pretrained(tmp_path / "run/scheduler")


def test_the_main_job_runs_from_an_installed_copy(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "runs", "cache", "*.egg-info")
    )
    install(source, tmp_path / "site")
    script = """
import sys, diffusers_schedules as ds
print(ds.__file__, "datasets" in sys.modules)
ds.train(max_train_steps=2, train_batch_size=2, eval_batch_size=1)
"""
    run = python("-c", script, cwd=tmp_path, PYTHONPATH=tmp_path / "site", HF_HUB_OFFLINE=1)
    assert run.stdout.startswith(f"{tmp_path}/site/diffusers_schedules/__init__.py False")
    assert "4,000 images" in run.stdout and (tmp_path / "runs/model/samples.png").exists()
