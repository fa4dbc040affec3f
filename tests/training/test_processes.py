"""Real processes: signals, kills and two ranks."""

import signal
import socket
from pathlib import Path

import pytest
from runs import assert_same_run, colour_folder, python
from test_splits import shaded_stream

import diffusers_schedules as ds
from diffusers_schedules.cli import main
from diffusers_schedules.training.checkpoints import checkpoints_in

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


def two_ranks(*arguments, **options):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}".split()
    return python("-m", "accelerate.commands.launch", *launch, HELPER, *arguments, ACCELERATE_USE_CPU="true", **options)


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
