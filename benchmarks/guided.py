"""Error against model calls on the guided models, through `ds.compare`.

python benchmarks/guided.py untuned [NAME ...]    # stock schedulers and the default, at three guidance scales
python benchmarks/guided.py tuned [NAME ...]      # `tune` with its defaults, at the model's usual guidance
python benchmarks/guided.py report
"""

import argparse
import json
import time
from statistics import geometric_mean

import guided_models
import torch
from common import CACHE, PICTURES, RESULTS, print_table, write_result
from photographs import QuickFeatures

import diffusers_schedules as ds
from diffusers_schedules.evaluation.comparison import Comparison
from diffusers_schedules.evaluation.evaluate import to_images

GUIDANCES = {"sd": (1.0, 3.5, 7.5), "flux": (1.0, 4.0, 7.5)}
CALLS, TUNED_CALLS, RIVAL_CALLS = (5, 10, 20), (5, 8), (12, 16)
# Neither tuning nor the choice of constants uses these seeds.
SETTINGS = {"num_images": 60, "batch_size": 30, "reference_steps": 100, "seed": 30_000, "progress": False}
TUNING_PROMPTS = 16


def rows_of(comparison, features, **labels):
    """DINOv2 distances are taken for all but the stock schedulers whose RMSE is over 1.5 times the best one's."""
    converged = features(to_images(comparison.converged))
    for result in comparison.results:
        row = {key: value for key, value in vars(result).items() if key != "images"}
        if result.kind != "stock" or result.rmse <= 1.5 * comparison.best(result.steps, "stock").rmse:
            row["dino"] = (1 - torch.cosine_similarity(features(to_images(result.images)), converged)).mean().item()
        yield labels | row


def untuned(model, features):
    rows = []
    for guidance in GUIDANCES[model.name.split("-")[0]]:
        usual = guidance == model.family.guidance
        arguments = model.arguments(guided_models.CLASSES, guidance)
        comparison = ds.compare(model.pipe, CALLS + RIVAL_CALLS * usual, **SETTINGS, **arguments)
        rows += rows_of(comparison, features, guidance=guidance)
        if usual:
            torch.save([comparison.best(calls, "stock") for calls in (5, 10, 12)], CACHE / f"stock-{model.name}.pt")
    write_result(RESULTS / f"untuned-{model.name}.json", {"rows": rows})


def tuned(model, features):
    start = time.perf_counter()
    scheduler = ds.tune(model.pipe, TUNED_CALLS, **model.arguments(TUNING_PROMPTS))
    seconds = time.perf_counter() - start
    arguments = model.arguments(guided_models.CLASSES)
    comparison = ds.compare(model.pipe, TUNED_CALLS, tuned=scheduler, stock=False, **SETTINGS, **arguments)
    write_result(RESULTS / f"tuned-{model.name}.json", {"seconds": seconds, "rows": [*rows_of(comparison, features)]})
    stock = torch.load(CACHE / f"stock-{model.name}.pt", weights_only=False)
    shown = [*stock, comparison.best(5, "default"), *(comparison.best(calls, "tuned") for calls in TUNED_CALLS)]
    Comparison(comparison.converged, [*filter(None, shown)]).picture().save(PICTURES / f"guided-{model.name}.jpg")


def best(rows, steps, *kinds, **labels):
    """The lowest RMSE and, separately, the lowest DINOv2 distance."""
    rows = [row for row in rows if row["steps"] == steps and row["kind"] in kinds and labels.items() <= row.items()]
    return [min(row[key] for row in rows if key in row) for key in ("rmse", "dino")]


def cell(errors):
    return "{:.4f} ({:.4f})".format(*errors)


def read(stage, name):
    path = RESULTS / f"{stage}-{name}.json"
    return json.loads(path.read_text())["rows"] if path.exists() else []


def report():
    table, ratios, tuned_table = [], [], []
    for name in guided_models.NAMES:
        rows, usual = read("untuned", name), guided_models.FAMILIES[name.split("-")[0]].guidance
        for guidance in dict.fromkeys(row["guidance"] for row in rows):
            pairs = [[best(rows, calls, kind, guidance=guidance) for kind in ("stock", "default")] for calls in CALLS]
            table.append([name, f"{guidance:g}", *(cell(errors) for pair in pairs for errors in pair)])
            ratios += [[ours / stock for stock, ours in zip(*pair)] for pair in pairs]
        if fitted := read("tuned", name):
            stock = (best(rows, calls, "stock", guidance=usual) for calls in (10, *RIVAL_CALLS))
            ours = (best(fitted, calls, "tuned") for calls in TUNED_CALLS)
            tuned_table.append([name, f"{usual:g}", *map(cell, ours), *map(cell, stock)])
    print_table(["model", "guidance", *(f"{who}, {calls}" for calls in CALLS for who in ("stock", "default"))], table)
    for measure, values in zip(("RMSE", "DINOv2"), zip(*ratios)):
        print(
            f"{measure}, default over best stock: geometric mean {geometric_mean(values):.2f}, most {max(values):.2f}"
        )
    columns = [*(f"tuned, {calls}" for calls in TUNED_CALLS), *(f"stock, {calls}" for calls in (10, *RIVAL_CALLS))]
    print_table(["model", "guidance", *columns], tuned_table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=("untuned", "tuned", "report"))
    parser.add_argument("names", nargs="*", default=guided_models.NAMES)
    args = parser.parse_args()
    for name in args.names if args.stage != "report" else ():
        {"untuned": untuned, "tuned": tuned}[args.stage](guided_models.load(name), QuickFeatures())
    report()
