"""Muon (Jordan 2024) for hidden weights and AdamW for the rest, as one optimiser.

torch's own Muon takes no convolutions, and works one matrix at a time in bfloat16, which most CPUs run slowly.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
MOMENTUM = 0.85
# Each round lifts the weak directions 3.4 times. A kernel's inputs need only their strongest directions cut down.
ROUNDS, TAP_ROUNDS, INPUT_ROUNDS = 5, 3, 4
# Up to these sizes the time goes on starting operations, so matrices of different shapes share them.
FEW_ROWS, FEW_WEIGHTS = 64, 2**22
# An update's spectral norm, in learning rates. It lets one learning rate serve Muon and Adam at any width.
SPECTRAL_GAIN = 4.0


def laid_out_like(weight: Tensor, values: Tensor) -> Tensor:
    """A copy of whole `values` on the weight's device, in its memory format and, if it is sharded, in its shards."""
    if hasattr(weight, "device_mesh"):
        from torch.distributed.tensor import DTensor, Replicate

        everywhere = DTensor.from_local(values.to(weight.device), weight.device_mesh, [Replicate()])
        values = everywhere.redistribute(placements=weight.placements)  # type: ignore[attr-defined]
    return torch.empty_like(weight).copy_(values)


def _whitening(gram: Tensor, rounds: int) -> Tensor:
    """The product of the iteration's factors, from the small Gram matrix alone. It needs float32."""
    linear, cubic, quintic = NEWTON_SCHULZ
    energy = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
    gram, product, factor = gram / energy, None, None
    for _ in range(rounds):
        gram = gram if factor is None else factor @ gram @ factor
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        product = factor if product is None else factor @ product
    assert product is not None
    return product * energy.rsqrt()


def _whitenings(grams: list[Tensor], rounds: int) -> list[Tensor]:
    """`_whitening` of each stack. Those of one size share the operations."""
    factors, by_size = dict[int, Tensor](), defaultdict(list)
    for place, gram in enumerate(grams):
        by_size[gram.shape[1]].append(place)
    for places in by_size.values():
        alike = [grams[place] for place in places]
        factors.update(zip(places, _whitening(torch.cat(alike), rounds).split([*map(len, alike)])))
    return [factors[place] for place in range(len(grams))]


def _iterated(matrices: Tensor, rounds: int) -> Tensor:
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(rounds):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def orthogonalised(stacks: list[Tensor], rounds: int = ROUNDS) -> list[Tensor]:
    """Stacks of matrices with all their singular values moved to about 1."""
    tall = [stack.shape[1] > stack.shape[2] for stack in stacks]
    wide = [stack.mT if is_tall else stack for stack, is_tall in zip(stacks, tall)]
    results, short = {}, []
    for place, x in enumerate(wide):
        if x.is_cpu and (x.shape[2] > 2 * x.shape[1] or x.shape[1] <= FEW_ROWS):
            short.append(place)
        else:
            results[place] = _iterated(x, rounds).mT if tall[place] else _iterated(x, rounds)
    for place, factor in zip(short, _whitenings([wide[place] @ wide[place].mT for place in short], rounds)):
        # The factor is symmetric, so a tall matrix takes it on the right and keeps its layout.
        results[place] = stacks[place] @ factor if tall[place] else factor @ stacks[place]
    return [results[place] for place in range(len(stacks))]


def evened(kernels: list[Tensor]) -> list[Tensor]:
    """Gradients of shape (count, outputs, taps, inputs), nearly orthogonalised along the inputs and then the taps.

    Neighbouring pixels are alike, and so are many channels. Plain Muon spends its few rows on what they have in common.
    """
    by_input = orthogonalised([kernel.flatten(1, 2) for kernel in kernels], INPUT_ROUNDS)
    kernels = [rows.reshape(kernel.shape) for rows, kernel in zip(by_input, kernels)]
    # A product for each output needs no transposed copy, and fills a GPU where one long product would not.
    factors = _whitenings([(kernel @ kernel.mT).sum(1, dtype=torch.float32) for kernel in kernels], TAP_ROUNDS)
    return [factor.to(kernel)[:, None] @ kernel for factor, kernel in zip(factors, kernels)]


def _updates(gradients: list[list[Tensor]], even: bool) -> list[Tensor]:
    """A stack of updates for each list of gradients of one shape."""
    # Input channels go last, which is how a channels-last convolution is stored.
    stacks = [torch.stack([gradient.movedim(1, -1) for gradient in alike]) for alike in gradients]
    stacks = [stack.bfloat16() if stack.is_cuda else stack for stack in stacks]
    kernels = [stack.reshape(*stack.shape[:2], -1, stack.shape[-1]) for stack in stacks]
    spatial = [place for place, kernel in enumerate(kernels) if even and kernel.shape[2] > 1]
    for place, kernel in zip(spatial, evened([kernels[place] for place in spatial])):
        kernels[place] = kernel
    updates = orthogonalised([kernel.flatten(2) for kernel in kernels])
    return [update.reshape(stack.shape).movedim(-1, 2) for update, stack in zip(updates, stacks)]


class MuonAdamW(torch.optim.AdamW):
    """AdamW, except that the gradients of groups marked "muon" are orthogonalised in batches of one shape.

    If such a group is also marked "even", its convolutions' gradients are first `evened`.
    """

    # The Muon groups need gradients that a loss scaler has already unscaled and checked.
    @property
    def _step_supports_amp_scaling(self) -> bool:
        return False

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        pass

    def _muon_step(self, group: dict[str, Any]) -> None:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            return
        for weight in weights:
            if not self.state[weight]:
                self.state[weight].update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        gradients, momenta = [w.grad for w in weights], [self.state[w]["momentum"] for w in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MOMENTUM)
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        sharded = hasattr(weights[0], "device_mesh")
        # Shards are made whole one matrix at a time, which keeps the memory that sharding saves.
        lists = [[weight] for weight in weights] if sharded else list(by_shape.values())
        together = not sharded and sum(weight.numel() for weight in weights) <= FEW_WEIGHTS
        for part in [lists] if together else [[alike] for alike in lists]:
            whole = [[w.grad.full_tensor() if sharded else w.grad for w in alike] for alike in part]
            for alike, stack in zip(part, _updates(whole, group.get("even", False))):
                gain = SPECTRAL_GAIN * max(1, stack.shape[1] / stack.shape[2:].numel()) ** 0.5
                stack = stack.to(alike[0].dtype)
                updates = (laid_out_like(alike[0], stack[0]),) if sharded else stack.unbind()
                torch._foreach_add_(alike, updates, alpha=-group["lr"] * gain)
        for weight in weights:
            weight.grad = None

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group.get("muon"):
                self._muon_step(group)
        super().step()
