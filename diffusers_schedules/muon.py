"""Muon (Jordan 2024) for hidden weights and AdamW for the rest, as one optimiser.

torch's own Muon takes no convolutions, and works one matrix at a time in bfloat16, which most CPUs run slowly.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
MOMENTUM = 0.85
# An update's spectral norm, in learning rates. It lets one learning rate serve Muon and Adam at any width.
SPECTRAL_GAIN = 4.0


def laid_out_like(weight: Tensor, values: Tensor) -> Tensor:
    """A copy of whole `values` on the weight's device, in its memory format and, if it is sharded, in its shards."""
    if hasattr(weight, "device_mesh"):
        from torch.distributed.tensor import DTensor, Replicate

        everywhere = DTensor.from_local(values.to(weight.device), weight.device_mesh, [Replicate()])
        values = everywhere.redistribute(placements=weight.placements)  # type: ignore[attr-defined]
    return torch.empty_like(weight).copy_(values)


def _whitening(gram: Tensor) -> Tensor:
    """The product of the iteration's factors, from the small Gram matrix alone. It needs float32."""
    linear, cubic, quintic = NEWTON_SCHULZ
    product = factor = None
    for _ in range(5):
        gram = gram if factor is None else factor @ gram @ factor
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        product = factor if product is None else factor @ product
    assert product is not None
    return product


def orthogonalised(matrices: Tensor) -> Tensor:
    """A stack of matrices with all their singular values moved to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    if not x.is_cuda and x.shape[2] > 2 * x.shape[1] >= 64:
        return _whitening(x @ x.mT) @ x
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.to(matrices.dtype)


class MuonAdamW(torch.optim.AdamW):
    """AdamW, except that the gradients of groups marked "muon" are orthogonalised in batches of one shape."""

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
        for alike in [[weight] for weight in weights] if sharded else by_shape.values():
            shape, whole = alike[0].shape, [w.grad.full_tensor() if sharded else w.grad for w in alike]
            # Input channels go last, which is how a channels-last convolution is stored.
            stack = torch.stack([gradient.movedim(1, -1) for gradient in whole])
            updates = orthogonalised(stack.flatten(2)).reshape(stack.shape).movedim(-1, 2).unbind()
            updates = (laid_out_like(alike[0], updates[0]),) if sharded else updates
            gain = SPECTRAL_GAIN * max(1, shape[0] / shape[1:].numel()) ** 0.5
            torch._foreach_add_(alike, updates, alpha=-group["lr"] * gain)
        for weight in weights:
            weight.grad = None

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group.get("muon"):
                self._muon_step(group)
        super().step()
