"""The docs' code runs, with a tiny pipeline standing in for the Hub's."""

import argparse
import re
import runpy
import shlex
from importlib import import_module
from pathlib import Path

import diffusers
import pytest
import tiny
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipe, images = tiny.ddpm()[0], torch.randn(2, 3, 8, 8)
    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", lambda name: pipe)
    monkeypatch.setattr(import_module("diffusers_schedules.tuning.costs"), "MAX_DEFAULT_BUDGET", 300)
    names = {"unet": pipe.unet, "scheduler": pipe.scheduler, "timesteps": torch.tensor([1, 500])}
    names |= dict.fromkeys(("images", "noise", "prediction", "target"), images)
    for block in blocks(page, "python"):
        exec(block, names)
    assert names["ds"].__name__ == "diffusers_schedules"


def test_every_command_in_the_docs_parses():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    lines = [re.sub(r".*examples/train\.py", "diffusers-schedules train", line) for line in lines]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("diffusers-schedules")]
    assert len(commands) > 10
    for name, *arguments in commands:
        import_module(f"diffusers_schedules.cli.{name}").configure(parser := argparse.ArgumentParser())
        assert not parser.parse_known_args(arguments)[1]


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)[#)]", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_api_reference_is_current():
    reference = runpy.run_path(str(ROOT / "docs/make_api.py"))["reference"]()
    assert reference == (ROOT / "docs/api.md").read_text(encoding="utf-8"), "run python docs/make_api.py"


def test_the_own_loop_example_learns(capsys):
    runpy.run_path(str(ROOT / "examples/own_loop.py"))
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 2
