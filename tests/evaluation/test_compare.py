import diffusers
import pytest
import tiny
import torch
from oracles import Mixture, rms
from PIL import Image

import diffusers_schedules as ds
from diffusers_schedules.cli import main

QUICK = {"num_images": 2, "reference_steps": 30, "progress": False}


def exact(name):
    pipe, arguments = tiny.PIPELINES[name]()
    tiny.make_exact(pipe, Mixture((-0.3, 0.4), 0.4), ds.LogSNRScheduler.from_config(pipe.scheduler.config))
    return pipe, {key: value for key, value in arguments.items() if key != "batch_size"}


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("ddpm", {"DDIM", "DPMSolverMultistep", "UniPCMultistep", "DEISMultistep"}),
        ("stable_diffusion", {"DDIM", "EulerDiscrete", "DPMSolverMultistep", "UniPCMultistep", "DEISMultistep"}),
        ("flux", {"FlowMatchEulerDiscrete", "DPMSolverMultistep", "UniPCMultistep", "DEISMultistep"}),
    ],
)
def test_the_stock_schedulers_that_suit_a_model_run_and_the_pipeline_is_left_alone(name, classes):
    pipe, arguments = exact(name)
    before = dict(vars(pipe)), vars(pipe.scheduler).get("num_inference_steps")
    comparison = ds.compare(pipe, 6, **QUICK, **arguments)
    stock = [result for result in comparison.results if result.kind == "stock"]
    assert {result.name.partition("Scheduler")[0] for result in stock} == classes
    assert all(result.calls == 6 and result.seconds > 0 for result in stock)
    assert comparison.best(6, "own").name == type(pipe.scheduler).__name__
    assert 0 < comparison.best(6, "stock").rmse < 0.3 * comparison.converged.std()
    assert vars(pipe) == before[0] and vars(pipe.scheduler).get("num_inference_steps") == before[1]


def test_the_figures_are_those_of_plain_calls_whatever_the_batch():
    pipe, arguments = exact("stable_diffusion")
    comparison = ds.compare(pipe, 5, stock=False, batch_size=1, seed=7, **QUICK, **arguments)
    own, stock, images = comparison.best(5, "own"), pipe.scheduler, []
    for pipe.scheduler, steps in ((stock, 5), (ds.LogSNRScheduler.from_config(stock.config), 30)):
        generators = [torch.Generator().manual_seed(seed) for seed in (7, 8)]
        images.append(2 * pipe(**arguments, num_inference_steps=steps, generator=generators, output_type="pt").images)
    assert own.rmse == pytest.approx(sum(map(rms, torch.sub(*images))) / 2, rel=1e-3)
    assert own.calls == 6 and "PNDMScheduler (the model's)" in str(comparison)


def test_a_stock_scheduler_that_raises_is_named(monkeypatch):
    def broken(self, *arguments, **options):
        raise IndexError("past the end\nof the table")

    monkeypatch.setattr(diffusers.DEISMultistepScheduler, "step", broken)
    comparison = ds.compare(exact("ddpm")[0], 3, **QUICK)
    assert [failure.name[:4] for failure in comparison.failures] == ["DEIS", "DEIS"] and comparison.best(3, "stock")
    assert str(comparison).endswith(
        "Left out at 3 steps: DEISMultistepScheduler(use_karras_sigmas=True) raised IndexError: past the end"
    )


def test_a_class_conditional_pipeline_of_ours():
    unet = diffusers.UNet2DModel(**tiny.UNET, num_class_embeds=3)
    pipe = ds.LogSNRPipeline(unet, ds.ShiftedCosineScheduler(), {"cat": 0, "dog": 1})
    comparison = ds.compare(pipe, 3, class_labels=[0, 1], **QUICK)
    assert {result.kind for result in comparison.results} == {"own", "stock", "default"}
    assert {result.calls for result in comparison.results} == {3}


def test_the_command_prints_a_table_and_draws_a_tuned_sampler(tmp_path, capsys):
    pipe, _ = exact("ddpm")
    pipe.save_pretrained(tmp_path / "model")
    ds.tune(pipe, 3, budget=200, batch_size=4, progress=False).save_pretrained(tmp_path / "tuned")
    flags = f"--num_inference_steps 3 --num_images 3 --reference_steps 9 --scheduler {tmp_path}/tuned"
    main(["compare", str(tmp_path / "model"), *flags.split(), "--output", str(tmp_path / "compare.png")])
    table = capsys.readouterr().out
    assert all(f"{name}Scheduler" in table for name in ("DDPM", "UniPCMultistep", "LogSNR", "Tuned"))
    assert Image.open(tmp_path / "compare.png").height == 5 * 130


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_inference_steps": []}, "num_inference_steps"),
        ({"promt": "a"}, "promt"),
        ({"num_images": 0}, "num_images"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ds.compare(tiny.ddpm()[0], **arguments)


def test_img2img_runs_must_all_start_at_one_level():
    pipe, arguments = exact("sd-img2img")
    comparison = ds.compare(pipe, 10, stock=False, **QUICK, **arguments)
    assert [comparison.best(10, kind).calls for kind in ("own", "default")] == [7, 6]
    with pytest.raises(ValueError, match="strength"):
        ds.compare(pipe, 8, **QUICK, **arguments)


def test_arrays_are_compared_in_standard_units(tmp_path):
    data = torch.randn(8, 2, 8, 8) * torch.tensor([1.0, 1000])[:, None, None]
    folder = ds.train(data=data, max_train_steps=1, eval_batch_size=0, output_dir=str(tmp_path))
    converged = ds.compare(diffusers.DiffusionPipeline.from_pretrained(folder), 3, stock=False, **QUICK).converged
    assert converged.std((0, 2, 3)).tolist() == pytest.approx([1, 1], abs=0.5)
