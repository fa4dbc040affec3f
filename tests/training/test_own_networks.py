"""`ds.train(model=net, data=...)`, and the choices that every kind of run shares."""

import math
import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from runs import assert_same_state, colour_folder
from safetensors.torch import load_file
from test_training import crash, interrupt_at
from torch import nn
from torch.testing import assert_close
from torch.utils.data import Dataset, TensorDataset

import diffusers_schedules as ds
from diffusers_schedules import plugins
from diffusers_schedules.cli import main
from diffusers_schedules.training.history import read_history
from diffusers_schedules.training.trainer import Trainer


class Net(nn.Module):
    """With batch statistics, dropout and a random buffer, all of which a resumed run must get back."""

    def __init__(self, shape, classes=0, noisy=False):
        super().__init__()
        size = math.prod(shape)
        self.register_buffer("rates", torch.randn(8) / 200)
        self.classes = nn.Embedding(classes + 1, 16)
        middle = [nn.BatchNorm1d(64), nn.Dropout(0.1)] if noisy else []
        self.layers = nn.Sequential(
            nn.Linear(size + 16, 64), *middle, nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, size)
        )

    def forward(self, sample, timesteps, class_labels=None):
        angles = timesteps[:, None] * self.rates
        told = torch.cat([angles.sin(), angles.cos()], 1) + (0 if class_labels is None else self.classes(class_labels))
        return self.layers(torch.cat([sample.view(len(sample), -1), told], 1)).view(sample.shape)


@pytest.fixture
def fit(tmp_path):
    def run(data, shape=(2,), name="run", net=None, **settings):
        torch.manual_seed(0)
        usual = {"max_train_steps": 3, "train_batch_size": 4, "mixed_precision": "no", "output_dir": tmp_path / name}
        return (net := net or Net(shape)), ds.train(model=net, data=data, **usual | settings)

    return run


def scheduler_in(folder):
    return ds.LogSNRScheduler.from_pretrained(folder, subfolder="scheduler")


@pytest.mark.parametrize("scheduler", ["shifted-cosine", "ve-geometric"])
def test_samples_come_back_in_the_data_s_units(fit, scheduler):
    mean, std = torch.tensor([280.0, -0.003, 7]), torch.tensor([10.0, 0.001, 0])
    data = mean + std * torch.randn(2000, 3)
    net, folder = fit(data, (3,), scheduler=scheduler, max_train_steps=200, train_batch_size=64)
    scheduler, noise = scheduler_in(folder), torch.randn(2000, 3)
    made = ds.sample(net, scheduler, noise, 20).value
    assert ((made.mean(0) - mean).abs() <= 0.15 * std + 1e-6).all()
    assert ((made.std(0) - std).abs() <= 0.15 * std + 1e-6).all()
    assert not net.training
    assert_close(load_file(folder / "network.safetensors"), net.state_dict(), atol=0, rtol=0)


def test_inversion_and_likelihood_are_in_the_data_s_units():
    scheduler = ds.LogSNRScheduler("cosine")
    scheduler.register_to_config(data_mean=[5.0, -1.0], data_std=[4.0, 2.0])
    points = torch.tensor([[9.0, -1.0], [5.0, 3.0]])

    def exact(sample, _):
        return 0 * sample

    assert_close(ds.invert(exact, scheduler, points).value, torch.tensor([[1.0, 0], [0, 2]]), atol=0.01, rtol=0)
    truth = -torch.distributions.Normal(torch.tensor([5.0, -1]), torch.tensor([4.0, 2])).log_prob(points).mean(1)
    bits = ds.bits_per_dim(exact, scheduler, points, levels=None, exact_trace=True).value
    assert_close(bits.float(), truth / math.log(2), atol=0.01, rtol=0)


@pytest.mark.parametrize("shape", [(), (3, 5), (2, 4, 6), (2, 3, 4, 4)], ids=str)
def test_any_rank(fit, shape):
    net, folder = fit(torch.randn(120, *shape) * 3 + 50, shape)
    made = ds.sample(net, scheduler_in(folder), torch.randn(64, *shape), 3).value
    assert made.shape == (64, *shape) and abs(made.mean() - 50) < 3
    assert (folder / "samples.png").exists() == (len(shape) == 3)


def test_every_container_gives_the_same_run(fit):
    points = torch.randn(30, 2) * 4
    table = datasets.Dataset.from_dict({"point": points.tolist(), "id": list(range(30))})
    containers = [
        points.double().numpy(),
        TensorDataset(points),
        TensorDataset(points, torch.arange(30)),
        [{"x": point, "label": 1} for point in points],
        table,
        table.with_format("torch"),
        table.with_transform(lambda rows: {"x": [torch.tensor(point) for point in rows["point"]]}),
        datasets.DatasetDict(train=table, test=table.select([0])),
    ]
    first = fit(points)[1]
    for number, data in enumerate(containers):
        assert_same_state(first, fit(data, name=str(number))[1])


def test_own_networks_on_image_folders_and_on_the_user_s_class_numbers(fit, tmp_path):
    fit(None, (3, 8, 8), "images", train_data_dir=colour_folder(tmp_path / "data"))
    labels = torch.tensor([1, 4]).repeat(100)
    data = TensorDataset(labels[:, None] * 10.0 + torch.randn(200, 2), labels)
    net, folder = fit(data, net=Net((2,), 5), class_conditional=True, max_train_steps=150, train_batch_size=32)
    made = ds.sample(net, scheduler_in(folder), torch.randn(200, 2), 10, class_labels=labels).value
    assert (made - labels[:, None] * 10).abs().median() < 3


class Augmenting(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + torch.randn(2) + random.random() + np.random.rand()


@pytest.mark.parametrize("settings", [{"scheduler": "learned"}, {"noise_sampler": "adaptive"}], ids=str)
def test_resuming_gives_the_same_bits_and_the_same_history(fit, monkeypatch, settings):
    settings = settings | {"max_train_steps": 7, "checkpointing_steps": 3, "resume_from_checkpoint": "latest"}
    torch.manual_seed(0)
    whole = fit(Augmenting(), name="whole", net=Net((2,), noisy=True), **settings)[1]
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        interrupt_at(patch, 5, crash)
        torch.manual_seed(0)
        fit(Augmenting(), net=Net((2,), noisy=True), **settings)
    resumed = fit(Augmenting(), net=Net((2,), noisy=True), **settings)[1]
    assert_same_state(whole, resumed)
    assert read_history(resumed) == read_history(whole) and len(read_history(whole)) == 7


@pytest.mark.parametrize("callback", [entry.name for entry in plugins.entries("callback")])
def test_every_callback(fit, callback):
    losses = [entry.loss for entry in read_history(fit(torch.randn(20, 2), callback=callback)[1])]
    assert len(losses) == 3 and all(map(math.isfinite, losses))


class Answering(nn.Linear):
    def __init__(self, answer):
        super().__init__(2, 2)
        self.answer = answer

    def forward(self, sample, timesteps):
        return self.answer(super().forward(sample))


def test_outputs_that_hold_their_sample(fit):
    for name, wrap in {"tuple": lambda x: (x,), "object": lambda x: SimpleNamespace(sample=x)}.items():
        assert read_history(fit(torch.randn(8, 2), name=name, net=Answering(wrap))[1])


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (torch.ones(9, 2).index_fill(0, torch.tensor(7), math.nan), {}, "example 7 holds NaN"),
        ([torch.ones(2), torch.ones(3)], {}, r"example 1 has shape \(3,\), but example 0 has \(2,\)"),
        (torch.ones(9, 5), {}, r"failed on samples of shape \(3, 5\)"),
        (torch.ones(9, 2), {"net": Answering(lambda x: x.repeat(1, 2))}, r"output is shape \(3, 4\)"),
        (torch.ones(9, 2), {"net": Answering(lambda x: x[:, :1])}, r"output is shape \(3, 1\)"),
        (torch.ones(9, 2), {"net": Answering(lambda x: {"y": x})}, "output is a dict"),
        (torch.ones(9, 2), {"net": Net((2,)).double()}, "float32"),
        (torch.ones(9, 2), {"net": Net((2,)).requires_grad_(False)}, "no weights"),
        (torch.ones(9, 2), {"gradient_checkpointing": True}, "no switch"),
        (torch.ones(9, 2), {"class_conditional": True}, "has no class"),
        (torch.ones(9, 2), {"validation_prompt": "a"}, "text-to-image"),
        (torch.ones(9, 2), {"train_data_dir": "x"}, "not both"),
        ({"train": torch.ones(9, 2), "test": torch.ones(9, 2)}, {"split": "other"}, "no split"),
        (torch.ones(9, 2, dtype=torch.cfloat), {}, "real numbers"),
        (torch.ones(0, 2), {}, "holds no"),
        (torch.utils.data.DataLoader(torch.ones(9, 2)), {}, "DataLoader"),
        ("folder", {}, "train_data_dir"),
    ],
    ids=range(17),
)
def test_mistakes_are_named_before_anything_is_written(fit, tmp_path, data, settings, message):
    with pytest.raises(ValueError, match=message):
        fit(data, **settings)
    assert not (tmp_path / "run").exists()


def test_the_commands_do_not_take_such_a_run_for_another(fit, tmp_path, capsys):
    folder = fit(torch.randn(8, 2))[1]
    with pytest.raises(SystemExit):
        main(f"sample {folder} --output {tmp_path}/a.png".split())
    assert "ds.sample" in capsys.readouterr().err
    with pytest.raises(ValueError, match="not empty"):
        fit(torch.randn(8, 2))


def test_plot_shows_the_losses_of_several_runs(fit):
    runs = [fit(torch.randn(120, 2), name=name, checkpointing_steps=2)[1] for name in "ab"]
    training, validation = ds.plot(*runs, "cosine").axes[:2]
    for run, *lines in zip(runs, training.lines, validation.lines, strict=True):
        history = read_history(run)
        assert [*lines[0].get_ydata()] == [entry.loss for entry in history if entry.loss]
        assert lines[1].get_xydata().tolist() == [[e.step, e.validation_loss] for e in history if e.validation_loss]
        assert [*lines[1].get_xdata()] == [2, 3]


def test_a_validation_folder_is_never_trained_on(tmp_path):
    data = colour_folder(tmp_path / "data", 60)
    apart = colour_folder(data / "mine", 2)

    def planned(folder):
        return Trainer(
            ds.TrainingSettings(train_data_dir=data, validation_data_dir=folder, output_dir=tmp_path / "run")
        )

    found = planned(apart).plan.data
    assert len(found.training) == 120 and {Path(record.name).parents[1] for record in found.validation} == {apart}
    (colour_folder(bad := tmp_path / "bad", 1) / "red/0.png").write_text("broken")
    for folder, message in ((data, "is the training data"), (data / "no", "not a folder"), (bad, "Cannot read")):
        with pytest.raises(ValueError, match=message):
            planned(folder)


def test_plugins_take_arguments_and_none_is_ignored(tmp_path):
    def built(**settings):
        settings = ds.TrainingSettings(train_data_dir=data, output_dir=tmp_path / "run", **settings)
        return Trainer(settings).learner.objective

    data = colour_folder(tmp_path / "data", 2)
    loss = built(callback="p2:gamma=0.5,k=2,min-snr", snr_gamma=3, noise_sampler="logit-normal:mean=0.5")
    assert loss.callbacks == [ds.P2Callback(0.5, 2), ds.MinSNRCallback(3)] and loss.noise_sampler.mean == 0.5
    config = built(scheduler="ve-geometric:sigma_max=80,solver=heun").scheduler.config
    assert (config.sigma_max, config.solver) == (80, "heun") and config.sigma_data == pytest.approx(0.75, abs=0.02)
    assert built(schedule="geometric:sigma_max=9", sigma_data=0.3).scheduler.prediction.sigma_data == 0.3
    assert built(callback="edm", sigma_data=0.3).callbacks == [ds.EDMCallback(0.3)]
    assert (
        built(
            ddpm_beta_schedule="linear", prediction_type="v_prediction", rescale_betas_zero_snr=True
        ).scheduler.alphas_cumprod[-1]
        == 0
    )
    for settings, message in (
        ({"sigma_data": 0.3}, "`sigma_data` has no effect"),
        ({"callback": "min-snr:gamma=2", "snr_gamma": 3}, "`snr_gamma` has no effect"),
        ({"callback": "min-snr:gama=2"}, "gama"),
        ({"scheduler": "ve-geometric:sigma_max=80", "sigma_max": 50}, "keep one"),
        ({"prediction_type": "epsilon", "rescale_betas_zero_snr": True}, "v-prediction"),
    ):
        with pytest.raises(ValueError, match=message):
            built(**settings)


def test_the_toy_example_learns_its_distribution(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/toy.py"))
    gaps = torch.cdist(names["samples"], names["points"][:2000])
    # A Gaussian of the data's spread scores 1.0 and 0.15.
    assert gaps.min(1).values.median() < 0.2 and gaps.min(0).values.median() < 0.2
    assert (tmp_path / "runs/toy/toy.png").exists()
