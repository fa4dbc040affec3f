"""`diffusers-schedules list`."""

import argparse
import inspect

from diffusers_schedules import plugins


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each line gives a plugin's name, the package that provides it, and what it is."


def run(args: argparse.Namespace) -> None:
    for kind, group in plugins.GROUPS.items():
        print(f"{kind.capitalize()}s ({group})")
        for entry in plugins.entries(kind):
            try:
                summary = (inspect.getdoc(plugins.load(kind, entry.name)) or "").partition("\n")[0]
            except plugins.PluginError as error:
                summary = f"BROKEN: {error}"
            print(f"  {entry.name:20} {plugins.origin(entry):27} {summary}")
