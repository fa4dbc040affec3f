"""Writes api.md from the docstrings and the training settings."""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import diffusers_schedules as ds


def signature(thing):
    """Without annotations, whose text differs between Python releases."""
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(thing).parameters.values() if p.name != "self"
    ]
    return re.sub(r"^\(\*args, \*\*kwargs\)$", "()", str(inspect.Signature(parameters)))


def methods(cls):
    """The documented public members of a class, and of its bases that have no entry of their own."""
    own = [c for c in cls.__mro__ if c.__module__.startswith(ds.__name__)]
    for holder in [cls] if any(c.__name__ in ds.__all__ for c in own[1:]) else own:
        for name in vars(holder):
            member = getattr(holder, name)
            usable = inspect.isroutine(member) or isinstance(member, property)
            if usable and (name[0] != "_" or name == "__call__") and member.__doc__:
                yield name + (signature(member) if callable(member) else ""), " ".join(member.__doc__.split())


def reference():
    lines = ["# API reference", "", "Made from the docstrings by `python docs/make_api.py`.", ""]
    for name in sorted({*ds.__all__, *ds._LAZY} - {"SchedulerMixin", "TrainingSettings"}, key=str.lower):
        thing = getattr(ds, name)
        call = "" if name == "PluginError" else signature(thing)
        lines += [f"## {name}", "", "```text", name + call, "", inspect.getdoc(thing), "```", ""]
        members = [f"- `{title}`: {text}" for title, text in methods(thing)] if inspect.isclass(thing) else []
        lines += [*members, ""] if members else []
    lines += ["## Training flags", "", "Also the fields of `TrainingSettings`.", ""]
    lines += ["| flag | default | meaning |", "| --- | --- | --- |"]
    for setting in fields(ds.TrainingSettings):
        choices = f" One of {', '.join(setting.metadata['choices'])}." if "choices" in setting.metadata else ""
        default = "" if setting.default is None else setting.default
        lines.append(f"| `--{setting.name}` | {default} | {setting.metadata['help']}{choices} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
