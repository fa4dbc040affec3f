"""The weights and everything that updates them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from diffusers.training_utils import EMAModel
from torch import Tensor, nn

from diffusers_schedules.losses.objective import DiffusionLoss
from diffusers_schedules.losses.training_noise import TrainingNoise, training_noise
from diffusers_schedules.muon import laid_out_like
from diffusers_schedules.solvers.denoiser import Model
from diffusers_schedules.training.averages import PowerAverages
from diffusers_schedules.training.batches import DROPOUT, LATENTS, LEVELS, NOISE, Batch, derived_seed, noise_like
from diffusers_schedules.training.networks import Network
from diffusers_schedules.training.optimizer import build_optimizer, learning_rate_curve
from diffusers_schedules.training.plan import RunPlan
from diffusers_schedules.training.recent import RecentExamples
from diffusers_schedules.training.shortcuts import Shortcuts, suits_channels_first

MAX_GRADIENT_NORM = 1.0
MOST_JOINING_STEPS = 500

training_noise.register(TrainingNoise, lambda levels: levels)


def _seed(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` formats a traceback for each kind of device that is not in use, which takes a millisecond."""
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed)


class _Step(nn.Module):
    """The model and the objective in one module, so that one wrapper keeps both in step across processes."""

    def __init__(self, plan: RunPlan, network: Network, objective: DiffusionLoss, graphs: bool) -> None:
        super().__init__()
        self.model, self.objective = network.model, objective
        self.scheduler, self.noise_by_size = plan.scheduler, plan.noise_by_size
        self.call: Model = network.__call__
        if plan.settings.compile:
            # Buckets have more shapes than torch compiles for.
            fixed = plan.batches.buckets is None
            self.call = torch.compile(
                self.call, mode="reduce-overhead" if graphs and fixed else None, dynamic=not fixed
            )

    def forward(self, samples: Tensor, **arguments: object) -> Tensor:
        self.objective.scheduler = self.noise_by_size.get(samples.shape[2:], self.scheduler)  # type: ignore[assignment]
        try:
            return self.objective(self.call, samples, **arguments)
        finally:
            self.objective.scheduler = self.scheduler


class Learner:
    """Takes optimiser steps. Nothing in `update` waits for a GPU, except the loss scaler of fp16."""

    def __init__(self, plan: RunPlan, objective: DiffusionLoss, accelerator: Accelerator) -> None:
        task, settings = plan.task, plan.settings
        self.task, self.objective, self.settings, self.accelerator = task, objective, settings, accelerator
        if settings.gradient_checkpointing:
            task.model.enable_gradient_checkpointing()
        if settings.enable_xformers_memory_efficient_attention:
            task.model.enable_xformers_memory_efficient_attention()
        # A compiled model does not use torch's normalisation kernels.
        self.channels_first = not settings.compile and suits_channels_first(task.model, accelerator.device)
        self.network = self._placed(task.network)
        objective.to(accelerator.device)
        self.trained = {name: w for name, w in self.network.model.train().named_parameters() if w.requires_grad}
        self.weights: list[Tensor] = list(self.trained.values())
        self.shortcuts = Shortcuts(self.network.model)
        optimizer = build_optimizer(self.network.model, objective, settings)
        # Left out of `prepare`, which would step it once for each process.
        self.lr_curve = learning_rate_curve(optimizer, settings)
        # CUDA graphs reuse their output buffers, which accumulated gradients would still point into.
        graphs = accelerator.device.type == "cuda" and settings.gradient_accumulation_steps == 1
        self.module, self.optimizer = self._prepared(_Step(plan, self.network, objective, graphs), optimizer)
        self.ema = settings.use_ema and EMAModel(
            self.weights,
            decay=settings.ema_max_decay,
            use_ema_warmup=True,
            inv_gamma=settings.ema_inv_gamma,
            power=settings.ema_power,
            foreach=True,
        )
        self.averages = PowerAverages(self.trained) if settings.post_hoc_ema else None
        self.recent = None
        if settings.stable_targets:
            self.recent = RecentExamples(task.shape, plan.batches.total, accelerator.device)
        self.step = 0
        # Where the run's length last changed: (step, the learning rate's factor just before it).
        self.lr_join: tuple[int, float] | None = None

    def _placed(self, network: Network) -> Network:
        """The network to train, on its device."""
        network.to(self.accelerator.device)
        if self.channels_first:
            nn.Module.to(network.model, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return network

    def _prepared(self, step: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[Any, Any]:
        step, wrapped = self.accelerator.prepare(step, optimizer)
        # The wrapper searches the import path twice in each step, and only a loss scaler or a TPU needs it.
        return step, wrapped if self.accelerator.scaler or self.accelerator.device.type == "xla" else optimizer

    def _holding_gradients(self) -> AbstractContextManager:
        return self.accelerator.no_sync(self.module)

    def _finish_gradients(self) -> None:
        self.accelerator.unscale_gradients()
        nn.utils.clip_grad_norm_(self.weights, MAX_GRADIENT_NORM)

    def gather(self) -> None:
        """Every process calls this before the main one reads the state, or the averaged model."""

    def _set_learning_rate(self) -> None:
        """A function of the step and `lr_join` alone, so a resumed run has no stale state."""
        # During warm-up, look one step ahead: diffusers' curves start at 0, which would waste the first update.
        factor = self.lr_curve.lr_lambdas[0](self.step + (self.step < (self.settings.lr_warmup_steps or 0)))
        if self.lr_join:
            # The curve for the new length does not pass through where the old one had got to, so ease over to it.
            start, before = self.lr_join
            length = min(MOST_JOINING_STEPS, ((self.settings.max_train_steps or 0) - start + 1) // 2)
            factor += (before - factor) * max(0, 1 - (self.step - start + 1) / (length + 1))
        for group, base in zip(self.optimizer.param_groups, self.lr_curve.base_lrs):
            group["lr"] = base * factor

    @property
    def learning_rate(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def _take(self, batch: Batch, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """A batch's samples and conditioning. It seeds the model's dropout, and notes them as recent."""
        seed, place = self.settings.seed, batch.first_place
        _seed(self.accelerator.device, derived_seed(seed, DROPOUT, step, place))
        latent_noise = partial(noise_like, first_place=place, key=(seed, LATENTS, step))
        samples, conditioning = self.task.encode(batch, self.settings.condition_dropout or 0.0, latent_noise)
        if self.recent:
            self.recent.add(samples, conditioning.get("class_labels"), place)
        return samples, conditioning

    @property
    def first_step_to_read(self) -> int:
        return max(0, self.step - self.recent.steps) if self.recent else self.step

    def recall(self, batches: Iterator[Batch]) -> None:
        """Take in the batches from `first_step_to_read` up to this step, without training on them."""
        for step in range(self.first_step_to_read, self.step):
            assert self.recent
            for _ in range(self.settings.gradient_accumulation_steps):
                self._take(next(batches), step)
            self.recent.end_step(step, self.accelerator.gather)

    def update(self, batches: Iterator[Batch], total_batch: int) -> Tensor:
        """One optimiser step. Returns this process's loss, still on its device."""
        settings, accelerator, seed = self.settings, self.accelerator, self.settings.seed
        parts = settings.gradient_accumulation_steps
        levels = torch.Generator().manual_seed(derived_seed(seed, LEVELS, self.step))
        quantiles = self.objective.noise_sampler.quantiles(total_batch, levels)
        total = torch.zeros((), device=accelerator.device)
        for part in range(parts):
            batch, last = next(batches), part == parts - 1
            place, (samples, conditioning) = batch.first_place, self._take(batch, self.step)
            if self.channels_first:
                # A channels-last input would take every layer with it.
                samples = samples.clone(memory_format=torch.contiguous_format)
            with nullcontext() if last else self._holding_gradients(), self.shortcuts.taken():
                loss = self.module(
                    samples,
                    noise=noise_like(samples, place, (seed, NOISE, self.step)),
                    quantiles=quantiles[place : place + len(samples)],
                    last_of_step=last,
                    others=self.recent and self.recent.others(conditioning.get("class_labels")),
                    **conditioning,
                )
                accelerator.backward(loss / parts)
            total += loss.detach() / parts
        if self.recent:
            self.recent.end_step(self.step, accelerator.gather)
        self._finish_gradients()
        self._set_learning_rate()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        if self.ema:
            self.ema.step(self.weights)
        self.step += 1
        if self.averages:
            self.averages.update(self.step)
        return total

    def is_finite(self) -> bool:
        return bool(nn.utils.get_total_norm([*self.weights, *self.objective.parameters()]).isfinite())

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The model as users get it: with the averaged weights, in evaluation mode."""
        if self.ema:
            self.ema.store(self.weights)
            self.ema.copy_to(self.weights)
        self.task.model.eval()
        try:
            yield
        finally:
            self.task.model.train()
            if self.ema:
                self.ema.restore(self.weights)

    def finish(self) -> None:
        """Leave the model as it was saved."""
        if self.ema:
            self.ema.copy_to(self.weights)
        self.task.model.eval()

    def _named_weights(self) -> dict[str, Tensor]:
        return {name: weight.data for name, weight in self.trained.items()} | self.network.untrained_state()

    def state_dict(self) -> dict[str, Any]:
        scaler = self.accelerator.scaler
        return {
            "step": self.step,
            "lr_join": self.lr_join,
            "weights": self._named_weights(),
            "objective": self.objective.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "ema": self.ema and self.ema.state_dict(),
            "averages": self.averages and self.averages.tensors(),
            "scaler": scaler and scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        for name, weight in self._named_weights().items():
            weight.copy_(laid_out_like(weight, state["weights"][name]))
        self.objective.load_state_dict(state["objective"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.lr_join = state["lr_join"]
        if state["settings"]["max_train_steps"] != self.settings.max_train_steps:
            self.lr_join = self.step, self.learning_rate / float(self.lr_curve.base_lrs[0])
        # Fused optimisers need their state laid out as the weights are, which differs between a CPU and a GPU.
        for weight, moments in self.optimizer.state.items():
            moments.update({k: laid_out_like(weight, v) for k, v in moments.items() if k != "step"})
        if self.ema:
            averages = list(map(laid_out_like, self.weights, state["ema"]["shadow_params"]))
            self.ema.load_state_dict(state["ema"] | {"shadow_params": None})
            self.ema.shadow_params = averages
        for name, average in self.averages.tensors().items() if self.averages else ():
            average.copy_(laid_out_like(average, state["averages"][name]))
        if self.accelerator.scaler and state["scaler"]:
            self.accelerator.scaler.load_state_dict(state["scaler"])
