"""The trainer's optimiser: Muon for hidden weights, and AdamW for the rest."""

from typing import Any

import torch
from diffusers.optimization import get_scheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from diffusers_schedules.muon import MuonAdamW
from diffusers_schedules.training.settings import TrainingSettings

SCHEDULE_LEARNING_RATE = 0.02
LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def build_optimizer(model: nn.Module, objective: nn.Module, settings: TrainingSettings) -> torch.optim.Optimizer:
    hidden: list[Tensor] = []
    others: list[Tensor] = []
    # Muon suits maps between hidden features: not embeddings, nor the first and the last layer.
    inner = {module.weight for module in [module for module in model.modules() if isinstance(module, LAYERS)][1:-1]}
    for weight in model.parameters():
        if weight.requires_grad:
            (hidden if weight in inner and settings.optimizer != "adamw" else others).append(weight)
    groups: list[dict[str, Any]] = [
        {"params": others},
        {"params": hidden, "muon": True, "even": settings.optimizer == "tensor-muon"},
        {"params": list(objective.parameters()), "lr": SCHEDULE_LEARNING_RATE, "weight_decay": 0.0},
    ]
    assert settings.learning_rate is not None
    return (MuonAdamW if hidden else torch.optim.AdamW)(
        [group for group in groups if group["params"]],
        lr=settings.learning_rate,
        betas=(settings.adam_beta1, settings.adam_beta2),
        eps=settings.adam_epsilon,
        weight_decay=settings.adam_weight_decay,
        fused=True,
    )


def learning_rate_curve(optimizer: torch.optim.Optimizer, settings: TrainingSettings) -> LambdaLR:
    """One of diffusers' curves, or a "trapezoid": after warm-up it holds for half of the steps, then falls to 0."""
    warm_up, steps = settings.lr_warmup_steps or 0, settings.max_train_steps or 1
    if settings.lr_scheduler != "trapezoid":
        return get_scheduler(settings.lr_scheduler, optimizer, num_warmup_steps=warm_up, num_training_steps=steps)

    def factor(step: int) -> float:
        return step / warm_up if step < warm_up else min(1.0, 2 * (steps - step) / max(1, steps - warm_up))

    return LambdaLR(optimizer, factor)
