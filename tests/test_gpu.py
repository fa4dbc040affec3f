import json
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny
import torch
from oracles import GAUSSIAN, SOLVERS, four_schedulers, loop, rms
from runs import colour_folder, python, weights_of
from torch.testing import assert_close

import diffusers_schedules as ds

pytestmark = pytest.mark.gpu


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def network(sample, timestep):
    return sample.sin()


@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_step_never_waits_for_the_gpu(solver, device):
    scheduler, noise = ds.LogSNRScheduler(solver=solver), torch.randn(2, 4, 8, 8, device="cuda")
    scheduler.set_timesteps(10, device)
    with no_synchronisation():
        result = loop(scheduler, network, noise)
    if "sde" not in solver and solver != "ddpm":
        assert_close(result.cpu(), loop(scheduler, network, noise.cpu(), 10), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("index", range(4))
def test_the_loss_never_waits_for_the_gpu(index):
    objective = ds.DiffusionLoss(four_schedulers()[index], ["min-snr"]).cuda()
    images, noise = torch.randn(2, 64, 3, 8, 8, device="cuda")

    def loss(device):
        return objective.to(device)(
            network, images.to(device), noise=noise.to(device), generator=torch.Generator().manual_seed(0)
        )

    on_cpu, _ = loss("cpu"), loss("cuda")
    with no_synchronisation():
        on_gpu = loss("cuda")
    assert_close(on_gpu.cpu(), on_cpu)


def test_a_denoising_step_compiles_whole():
    scheduler, state = ds.LogSNRScheduler(), torch.randn(2, 4, 8, 8, device="cuda")
    expected = loop(scheduler, network, state, 20)
    step = torch.compile(lambda x, t: scheduler.step(network(x, t), t, x, return_dict=False)[0], fullgraph=True)
    scheduler.set_timesteps(20, "cuda")
    for timestep in scheduler.timesteps:
        state = step(state, timestep)
    assert_close(state, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["stable_diffusion", "flux"])
def test_pipelines_and_tuning_in_half_precision(name, dtype):
    pipe, arguments = tiny.PIPELINES[name]()
    pipe.to("cuda", dtype)
    arguments = {key: value.to("cuda", dtype) if "embeds" in key else value for key, value in arguments.items()}
    pipe.scheduler = ds.LogSNRScheduler.from_config(pipe.scheduler.config)
    calls = tiny.make_exact(pipe, GAUSSIAN, pipe.scheduler)
    truth = tiny.final_state(pipe, arguments, 25)
    assert rms(truth - 0.5 * calls[0][0][:2]) < 0.08
    pipe.scheduler = tuned = ds.tune(pipe, 3, budget=300, progress=False, **arguments)
    assert rms(tiny.final_state(pipe, arguments, 3) - truth) < 0.08
    tuned.set_timesteps(3, "cuda", **({"sigmas": [1, 2 / 3, 1 / 3], "mu": 0.5} if name == "flux" else {}))
    with no_synchronisation():
        loop(tuned, network, truth)
    assert tuned._running().plan.correction


def test_a_refined_sampler_never_waits_for_the_gpu():
    stored = json.loads((Path(__file__).parent / "stored/2/tuned.json").read_text())
    scheduler, noise = ds.TunedScheduler.from_config(stored["config"]), torch.randn(2, 1, 4, 4, device="cuda")
    scheduler.set_timesteps(3, "cuda")
    with no_synchronisation():
        result = loop(scheduler, network, noise)
    assert scheduler._running().plan.correction
    assert_close(result.cpu(), loop(scheduler, network, noise.cpu(), 3), atol=1e-2, rtol=1e-2)


def test_adaptive_solving_and_likelihood():
    scheduler, noise = ds.LogSNRScheduler("linear"), torch.randn(2, 50, device="cuda")
    images = ds.sample(GAUSSIAN.model(scheduler), scheduler, noise, tolerance=1e-4).value
    assert rms(images - 0.5 * noise) < 2e-3
    on_gpu, on_cpu = (
        ds.bits_per_dim(GAUSSIAN.model(scheduler), scheduler, x, levels=None).value for x in (images, images.cpu())
    )
    assert_close(on_gpu.cpu(), on_cpu, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "flags", ["--mixed_precision fp16 --scheduler learned", "--mixed_precision bf16 --noise_sampler adaptive"]
)
def test_training_and_resuming_in_mixed_precision(flags, tmp_path):
    command = [
        "-m",
        "diffusers_schedules",
        "train",
        "--train_data_dir",
        colour_folder(tmp_path / "data", 50),
        *flags.split(),
    ]
    command += [
        "--model_size",
        "small",
        "--class_conditional",
        "--output_dir",
        tmp_path / "run",
        "--learning_rate",
        0.005,
    ]
    first = python(*command, "--max_train_steps", 5, gpu=True)
    second = python(*command, "--max_train_steps", 80, "--resume_from_checkpoint", "latest", gpu=True)
    before, after = (float(run.stdout.split("validation loss ")[-1].split()[0]) for run in (first, second))
    assert after < before / 2
    assert all(weight.dtype == torch.float32 for weight in weights_of(tmp_path / "run").values())
