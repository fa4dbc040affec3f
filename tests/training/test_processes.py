"""Real processes: signals, kills and two ranks."""

import os
import signal
import socket
from pathlib import Path

import pytest
import sharded_runs
from runs import assert_same_run, assert_same_state, colour_folder, python
from safetensors.torch import load_file
from test_splits import shaded_stream
from torch.testing import assert_close

import diffusers_schedules as ds
from diffusers_schedules.cli import main
from diffusers_schedules.training.checkpoints import checkpoints_in
from diffusers_schedules.training.history import read_history

HELPER = Path(__file__).with_name("process_helper.py")


def flags(tmp_path, name, batch=4, extra=""):
    data = tmp_path / "data" if (tmp_path / "data").exists() else colour_folder(tmp_path / "data")
    text = f"--max_train_steps 9 --train_batch_size {batch} --checkpointing_steps 3 --eval_batch_size 1 {extra}"
    return [
        "--train_data_dir",
        data,
        "--output_dir",
        tmp_path / name,
        "--resume_from_checkpoint",
        "latest",
        *text.split(),
    ]


def two_ranks(*arguments, script=HELPER, mode="--multi_gpu", **options):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = f"{mode} --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}".split()
    return python("-m", "accelerate.commands.launch", *launch, script, *arguments, ACCELERATE_USE_CPU="true", **options)


def test_kills_and_signals_lose_nothing(tmp_path):
    python(HELPER, "none", *flags(tmp_path, "whole"))
    for fault, status, last in (("kill-saving", -signal.SIGKILL, 3), ("SIGTERM@3", 130, 4), ("SIGINT@6", 130, 7)):
        run = python(
            HELPER, fault, *flags(tmp_path, "run", extra="--dataloader_num_workers 1" * (last == 7)), check=False
        )
        assert run.returncode == status and "Traceback" not in run.stderr
        assert checkpoints_in(tmp_path / "run")[-1].name == f"checkpoint-{last}"
    python(HELPER, "none", *flags(tmp_path, "run"))
    assert_same_run(tmp_path / "whole", tmp_path / "run")


@pytest.mark.parametrize("recipe", ["--scheduler learned", "--noise_sampler adaptive"])
def test_two_ranks_stay_in_step_and_match_one_process(tmp_path, recipe):
    # Adam's usual epsilon would blow the rounding noise of near-zero gradients up to full steps.
    recipe += " --optimizer adamw --adam_epsilon 1e-4"
    python(HELPER, "none", *flags(tmp_path, "one", 8, recipe))
    run = two_ranks("compare-ranks", *flags(tmp_path, "two", 2, recipe + " --gradient_accumulation_steps 2"))
    assert run.stdout.count("ranks agree") == 2
    assert_same_run(tmp_path / "one", tmp_path / "two", 2e-4)


def test_two_ranks_stop_together_and_resume_to_the_same_bits(tmp_path):
    recipe = "--scheduler learned --mixed_precision bf16"
    two_ranks("none", *flags(tmp_path, "whole", 2, recipe))
    for step in (1, 4):
        two_ranks(f"SIGTERM@{step}", *flags(tmp_path, "run", 2, recipe), check=False)
        assert checkpoints_in(tmp_path / "run")[-1].name == f"checkpoint-{step + 1}"
    two_ranks("none", *flags(tmp_path, "run", 2, recipe))
    assert_same_run(tmp_path / "whole", tmp_path / "run")


def test_a_slow_main_process_reads_an_unsharded_stream_for_both(tmp_path):
    stream = shaded_stream(tmp_path, [20])
    recipe = f"--dataset_name {stream['dataset_name']} --cache_dir {stream['cache_dir']} --streaming"
    recipe += " --optimizer adamw --adam_epsilon 1e-4 --checkpointing_steps 5"
    main(["train", *map(str, flags(tmp_path, "one", 4, recipe))])
    two_ranks("slow-main", *flags(tmp_path, "two", 2, recipe))
    assert_same_run(tmp_path / "one", tmp_path / "two", 2e-4)


def test_a_sharded_stream_resumes_to_the_same_bits(tmp_path):
    stream = shaded_stream(tmp_path, [5, 3, 4])
    recipe = f"--dataset_name {stream['dataset_name']} --cache_dir {stream['cache_dir']} --streaming"
    two_ranks("none", *flags(tmp_path, "whole", 2, recipe))
    two_ranks("none", *flags(tmp_path, "run", 2, f"{recipe} --resume_from_checkpoint {tmp_path}/whole/checkpoint-6"))
    assert_same_run(tmp_path / "whole", tmp_path / "run")
    with pytest.raises(ValueError, match="among 2 processes"):
        ds.train(**stream, output_dir=tmp_path / "run", resume_from_checkpoint="latest")


def test_an_error_on_one_rank_ends_both_even_with_a_stuck_loader(tmp_path):
    run = two_ranks("error", *flags(tmp_path, "run", 2, "--dataloader_num_workers 1"), check=False)
    assert run.returncode and "error: planted" in run.stderr and "SIGKILL" not in run.stderr
    assert checkpoints_in(tmp_path / "run")[-1].name == "checkpoint-3"


def test_sharded_runs_equal_whole_ones_and_resume_from_them(tmp_path):
    for kind in sharded_runs.KINDS:
        sharded_runs.run(kind, tmp_path / kind, tmp_path / "scratch", 1)
    tests = HELPER.parents[1]
    paths = os.pathsep.join(map(str, (tests, tests.parent)))
    two_ranks(tmp_path, script=sharded_runs.__file__, mode="--use_fsdp --fsdp_version 2", PYTHONPATH=paths)
    for name in (*(f"{kind}-sharded" for kind in sharded_runs.KINDS), "own-resumed"):
        whole, sharded = tmp_path / name.partition("-")[0], tmp_path / name
        assert_same_state(whole, sharded, 1e-4)
        assert read_history(sharded)[-1].loss == pytest.approx(read_history(whole)[-1].loss, rel=1e-3)
        for saved in (*whole.glob("*.safetensors"), *whole.glob("*/*model.safetensors"), *whole.glob("ema*/*-4.*")):
            assert_close(load_file(sharded / saved.relative_to(whole)), load_file(saved), atol=1e-4, rtol=1e-4)
        assert (sharded / "samples.png").exists()
