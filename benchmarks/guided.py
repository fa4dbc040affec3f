"""Error against model calls on the guided models, through `ds.compare`.

python benchmarks/guided.py untuned [NAME ...]    # stock schedulers and the default, at three guidance scales
python benchmarks/guided.py tuned [NAME ...]      # `tune` with its defaults, at the model's usual guidance
python benchmarks/guided.py few [NAME ...]        # only that fit; `varied` has more prompts, `generous` more calls too
python benchmarks/guided.py closer [NAME ...]     # those fits and the stock schedulers at 12, on more noises
python benchmarks/guided.py picture [NAME ...]    # after `tuned`
python benchmarks/guided.py elsewhere [NAME ...]  # that fit at another width, and in img2img
python benchmarks/guided.py ranged [NAME ...]     # one fit for guidance 3 to 9
python benchmarks/guided.py cached flux-fashion   # tuning beside a cache hook
python benchmarks/guided.py report
"""

import argparse
import inspect
import json
import math
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import diffusers
import guided_models
import torch
from common import CACHE, PICTURES, RESULTS, clock, print_table, write_result
from photographs import QuickFeatures

import diffusers_schedules as ds
from diffusers_schedules.evaluation.comparison import Comparison
from diffusers_schedules.evaluation.evaluate import to_images
from diffusers_schedules.tuning.errors import rmse

GUIDANCES = {"sd": (1.0, 3.5, 7.5), "flux": (1.0, 4.0, 7.5)}
CALLS, TUNED_CALLS, RIVAL_CALLS = (5, 10, 20), (8,), (10, 12, 16)
# Neither tuning nor the choice of constants uses these seeds.
SETTINGS = {"num_images": 60, "batch_size": 30, "reference_steps": 100, "seed": 30_000, "progress": False}
QUICKER = {"num_images": 30, "reference_steps": 48}
# On the SD-style models, one noise that ends in another picture can decide a mean over 60.
CLOSER = {"num_images": 240}
TUNING_PROMPTS, MOST_PROMPTS, CACHE_THRESHOLD = 16, 64, 0.2
# The prompts and the budget of each.
FITS = {"few": (TUNING_PROMPTS, None), "varied": (MOST_PROMPTS, None), "generous": (MOST_PROMPTS, 128_000)}
OURS = ("default", "tuned")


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
        arguments = model.arguments(guided_models.CLASSES, guidance)
        comparison = ds.compare(model.pipe, CALLS, **SETTINGS, **arguments)
        rows += rows_of(comparison, features, guidance=guidance)
    write_result(RESULTS / f"untuned-{model.name}.json", {"rows": rows})


def timed_tuning(model, calls, prompts=TUNING_PROMPTS, budget=None, guidance=None):
    """Tuning's defaults, but for the batch size, which only sets the speed."""
    start = clock()
    scheduler = ds.tune(model.pipe, calls, budget=budget, batch_size=32, **model.arguments(prompts, guidance))
    return scheduler, clock() - start


def tuned(model, features):
    """Each processor trains slightly different models, so the stock schedulers run here too."""
    scheduler, seconds = timed_tuning(model, TUNED_CALLS)
    scheduler.save_pretrained(CACHE / f"few-{model.name}")
    arguments = model.arguments(guided_models.CLASSES)
    comparison = ds.compare(model.pipe, TUNED_CALLS, tuned=scheduler, stock=False, **SETTINGS, **arguments)
    comparison.results.extend(ds.compare(model.pipe, RIVAL_CALLS, **SETTINGS, **arguments).results)
    write_result(RESULTS / f"tuned-{model.name}.json", {"seconds": seconds, "rows": [*rows_of(comparison, features)]})
    torch.save(comparison, CACHE / f"tuned-{model.name}.pt")


def fit(name, model, _):
    scheduler, seconds = timed_tuning(model, 8, *FITS[name])
    scheduler.save_pretrained(CACHE / f"{name}-{model.name}")
    print(f"{seconds:.0f} seconds")


def closer(model, features):
    """Every fit that is saved, on more noises. A model that knows enough prompts gets only ones that none has seen."""
    classes = len(model.prompts) - 1
    first = MOST_PROMPTS if classes > MOST_PROMPTS else 0
    settings = SETTINGS | CLOSER | model.arguments(classes - first, first=first)
    stock = ds.compare(model.pipe, 12, **settings)
    rows = [*rows_of(stock, features)]
    for name in FITS:
        if (folder := CACHE / f"{name}-{model.name}").exists():
            scheduler = ds.TunedScheduler.from_pretrained(folder)
            # The converged images are at hand, so this reference is as short as can be, and unused.
            runs = ds.compare(model.pipe, 8, tuned=scheduler, stock=False, **settings | {"reference_steps": 9}).results
            scored = [replace(run, rmse=rmse(run.images, stock.converged)) for run in runs if run.kind in OURS]
            rows += rows_of(Comparison(stock.converged, scored), features, fit=name)
    write_result(RESULTS / f"closer-{model.name}.json", {"rows": rows})


def picture(model, _):
    """The images that `tuned` kept."""
    kept = torch.load(CACHE / f"tuned-{model.name}.pt", weights_only=False)
    shown = [kept.best(10, "stock"), kept.best(12, "stock"), kept.best(8, "default"), kept.best(8, "tuned")]
    Comparison(kept.converged, [*filter(None, shown)]).picture().save(PICTURES / f"guided-{model.name}.jpg")


def errors_at_8(pipe, scheduler, use, **arguments):
    comparison = ds.compare(pipe, 8, tuned=scheduler, stock=False, **SETTINGS | QUICKER, **arguments)
    return {"use": use, **{kind: comparison.best(8, kind).rmse for kind in OURS}}


def elsewhere(model, _):
    """The fit that `tuned` saved, at another width and in img2img."""
    scheduler, count = ds.TunedScheduler.from_pretrained(CACHE / f"few-{model.name}"), QUICKER["num_images"]
    rows = [
        errors_at_8(model.pipe, scheduler, "1.5 times the width", **model.arguments(count, width=guided_models.WIDE))
    ]
    pipe, arguments = model.image_to_image(), model.arguments(count)
    images = model.pipe(**arguments, num_inference_steps=12, generator=torch.Generator().manual_seed(0)).images
    if "height" not in inspect.signature(pipe.__call__).parameters:
        del arguments["height"], arguments["width"]
    for strength in (0.75, 0.5):
        rows.append(errors_at_8(pipe, scheduler, f"img2img {strength}", image=images, strength=strength, **arguments))
    write_result(RESULTS / f"elsewhere-{model.name}.json", {"rows": rows})


def ranged(model, _):
    """One fit for guidance 3 to 9."""
    scheduler, _ = timed_tuning(model, 8, guidance=[3.0, 5.0, 7.0, 9.0])
    rows = [
        errors_at_8(model.pipe, scheduler, f"guidance {scale:g}", **model.arguments(guided_models.CLASSES, scale))
        for scale in (3.0, 6.0, 9.0)
    ]
    write_result(RESULTS / f"ranged-{model.name}.json", {"rows": rows})


def cached(model, _):
    """With diffusers' first-block cache, which skips most of the network in some calls. For the Flux-style models."""
    pipe, blocks, rows = model.pipe, [], []
    arguments = model.arguments(guided_models.CLASSES)
    converged = ds.compare(pipe, 8, stock=False, **SETTINGS | QUICKER, **arguments).converged
    default = ds.LogSNRScheduler.from_config(pipe.scheduler.config)
    without = ds.TunedScheduler.from_pretrained(CACHE / f"few-{model.name}")
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(CACHE_THRESHOLD))
    within = ds.tune(pipe, 12, budget=6000, batch_size=16, **model.arguments(TUNING_PROMPTS))
    pipe.transformer.single_transformer_blocks[-1].attn.register_forward_hook(lambda *_: blocks.append(1))
    for name, pipe.scheduler, steps in (
        ("default", default, 12),
        ("default", default, 24),
        ("tuned without", without, 8),
        ("tuned", within, 12),
    ):
        blocks.clear()
        generators = [torch.Generator().manual_seed(SETTINGS["seed"] + index) for index in range(len(converged))]
        images = pipe(
            **model.arguments(len(converged)), num_inference_steps=steps, generator=generators, output_type="pt"
        )
        rows.append(
            {
                "sampler": name,
                "steps": steps,
                "whole calls": len(blocks) / 2,
                "rmse": rmse(2 * images[0] - 1, converged),
            }
        )
    write_result(RESULTS / f"cached-{model.name}.json", {"rows": rows})


def best(rows, steps, *kinds, **labels):
    """The lowest RMSE and, separately, the lowest DINOv2 distance."""
    rows = [row for row in rows if row["steps"] == steps and row["kind"] in kinds and labels.items() <= row.items()]
    return [min((row[key] for row in rows if key in row), default=math.nan) for key in ("rmse", "dino")]


def cell(errors):
    return "{:.4f} ({:.4f})".format(*errors)


def read(stage, name):
    path = RESULTS / f"{stage}-{name}.json"
    return json.loads(path.read_text())["rows"] if path.exists() else []


def report():
    table, ratios, tuned_table, closer_table = [], [], [], []
    for name in guided_models.NAMES:
        rows, usual = read("untuned", name), guided_models.FAMILIES[name.split("-")[0]].guidance
        for guidance in dict.fromkeys(row["guidance"] for row in rows):
            pairs = [[best(rows, calls, kind, guidance=guidance) for kind in ("stock", "default")] for calls in CALLS]
            table.append([name, f"{guidance:g}", *(cell(errors) for pair in pairs for errors in pair)])
            ratios += [[ours / stock for stock, ours in zip(*pair)] for pair in pairs]
        if fitted := read("tuned", name):
            stock = (best(fitted, calls, "stock") for calls in RIVAL_CALLS)
            ours = (best(fitted, calls, kind) for kind in OURS for calls in TUNED_CALLS)
            tuned_table.append([name, f"{usual:g}", *map(cell, ours), *map(cell, stock)])
    for name in (*guided_models.NAMES, guided_models.MANY_PROMPTS):
        if fitted := read("closer", name):
            ours = (best(fitted, 8, "default"), *(best(fitted, 8, "tuned", fit=kind) for kind in FITS))
            closer_table.append([name, *map(cell, ours), cell(best(fitted, 12, "stock"))])
    print_table(["model", "guidance", *(f"{who}, {calls}" for calls in CALLS for who in ("stock", "default"))], table)
    for measure, values in zip(("RMSE", "DINOv2"), zip(*ratios)):
        print(
            f"{measure}, default over best stock: geometric mean {geometric_mean(values):.2f}, most {max(values):.2f}"
        )
    columns = [f"{kind}, {calls}" for kind in OURS for calls in TUNED_CALLS]
    columns += [f"stock, {calls}" for calls in RIVAL_CALLS]
    print_table(["model", "guidance", *columns], tuned_table)
    print_table(["model", "default, 8", *FITS, "stock, 12"], closer_table)
    for stage in ("elsewhere", "ranged", "cached"):
        if rows := [{"model": name} | row for name in guided_models.NAMES for row in read(stage, name)]:
            print_table(list(rows[0]), [row.values() for row in rows])


STAGES = {stage.__name__: stage for stage in (untuned, tuned, closer, picture, elsewhere, ranged, cached)}
STAGES |= {name: partial(fit, name) for name in FITS}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=(*STAGES, "report"))
    parser.add_argument("names", nargs="*", default=guided_models.NAMES)
    args = parser.parse_args()
    for name in args.names if args.stage != "report" else ():
        STAGES[args.stage](guided_models.load(name), QuickFeatures())
    report()
