"""Training with the weights, gradients, optimiser state and averages sharded over the processes, by torch's FSDP2.

A sharded twin of the model is trained. The task's own model stays whole on the CPU, and the main process fills it from
the gathered state to validate, draw and save. So checkpoints are those of any other run.
"""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from diffusers_schedules.muon import laid_out_like
from diffusers_schedules.training.learner import Learner
from diffusers_schedules.training.networks import Network, OwnNetwork


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers, which are gathered one at a time."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            # A DiT calls its first block's embedding again at the end, from outside that block.
            is_dit = getattr(child, "norm_type", None) == "ada_norm_zero"
            yield from map(child.get_submodule, ("attn1", "ff")) if is_dit else [child]
        else:
            yield from _blocks(child)


class ShardedLearner(Learner):
    _gathered: dict[str, Any]

    def _placed(self, network: Network) -> Network:
        if self.accelerator.scaler or self.settings.compile:
            raise ValueError("Under FSDP, use bf16 or float32 in place of fp16, and leave `compile` out.")
        device, model = self.accelerator.device, network.model.cpu()
        # The twin starts on the same memory, which sharding then leaves alone.
        twin = copy.deepcopy(model, {id(w): nn.Parameter(w.data, w.requires_grad) for w in model.parameters()})
        mesh = init_device_mesh(device.type, (self.accelerator.num_processes,))
        for tensor in (*twin.parameters(), *twin.buffers()) if isinstance(network, OwnNetwork) else ():
            # The user may have built another network on each process.
            distributed.broadcast(sent := tensor.data.to(device), 0)
            tensor.data.copy_(sent)
        for block in (*_blocks(twin), twin):
            fully_shard(block, mesh=mesh)
        return network.on(twin)

    def _prepared(self, step: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[Any, Any]:
        return self.accelerator.autocast()(step), optimizer

    def _holding_gradients(self) -> AbstractContextManager:
        """Gradients that waited for the last batch of a step would be whole, on every process."""
        return nullcontext()

    def _finish_gradients(self) -> None:
        for weight in self.objective.parameters():
            weight.grad = self.accelerator.reduce(weight.grad, "mean")
        super()._finish_gradients()

    def is_finite(self) -> bool:
        local = [weight.to_local() if isinstance(weight, DTensor) else weight for weight in self.weights]
        norm = nn.utils.get_total_norm([*local, *self.objective.parameters()])
        return bool(self.accelerator.reduce(norm).isfinite())

    def gather(self) -> None:
        def whole(shard: DTensor) -> Tensor | None:
            tensor = shard.full_tensor()
            return tensor.cpu() if self.accelerator.is_main_process else None

        self._gathered = tree_map_only(DTensor, whole, super().state_dict())

    def state_dict(self) -> dict[str, Any]:
        return self._gathered

    def _fill_whole_model(self, state: dict[str, Any]) -> None:
        model = self.task.model
        trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
        values = state["weights"] | (dict(zip(trained, state["ema"]["shadow_params"])) if state["ema"] else {})
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name in values:
                tensor.data = laid_out_like(tensor, values[name])
        model.eval()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        self._fill_whole_model(self._gathered)
        try:
            self.task.model.to(self.accelerator.device)
            yield
        finally:
            self.task.model.cpu()

    def finish(self) -> None:
        state = super().state_dict()
        wanted = {name: state[name] for name in ("weights", "ema")}
        self._fill_whole_model(tree_map_only(DTensor, lambda shard: shard.full_tensor().cpu(), wanted))
