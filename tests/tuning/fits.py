"""Tiny pipelines with exact denoisers, to tune."""

import tiny
import torch
from oracles import Mixture

import diffusers_schedules as ds
from diffusers_schedules.tuning import stored
from diffusers_schedules.tuning.layout import Layout
from diffusers_schedules.tuning.refiner import NARROW, VIEWS, Refiners, layer_shapes, part_sizes
from diffusers_schedules.tuning.sampler import FIXED_TERMS, Fit, Scope
from diffusers_schedules.tuning.spectrum import BANDS

SMALL = {"budget": 200, "batch_size": 4, "progress": False}
DATA = Mixture((-0.3, 0.4), 0.4)


def prepared(name, data=DATA):
    pipe, arguments = tiny.PIPELINES[name]()
    untuned = ds.LogSNRScheduler.from_config(pipe.scheduler.config)
    tiny.make_exact(pipe, data, untuned, blend=0.002)
    return pipe, {key: value for key, value in arguments.items() if key != "batch_size"}, untuned


def states(pipe, arguments, *runs):
    return [tiny.final_state(pipe, arguments, steps) for pipe.scheduler, steps in runs]


def random_tuned(shape, calls, latent_size=None, **options):
    """A scheduler in which every gain and weight has an effect."""
    channels = Layout.of(shape, latent_size).size[0]
    weights = 0.05 * torch.randn(calls, sum(part_sizes(layer_shapes(channels, NARROW))))
    refiners = Refiners(weights, 0.5 + torch.rand(calls, VIEWS * channels + 1))
    fit = Fit(torch.linspace(-9, 3, calls).double(), 0.02 * torch.randn(calls, FIXED_TERMS + calls, BANDS), refiners)
    tuning = stored.Tuning(
        Scope(shape, latent_size, 8, None, True, True, False, ()), {calls: stored.Sampler([], [fit])}, {}
    )
    return ds.TunedScheduler(tuned=stored.write(tuning), **options)
