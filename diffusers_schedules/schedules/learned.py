"""The parameters of a learned schedule (Kingma 2021)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from diffusers_schedules.schedules.base import Schedule, as_float64
from diffusers_schedules.schedules.modifiers import Reweighted, finite_range

BINS = 32
MAX_LOG_GAIN = 8.0
# Each end may move inwards by this share of the range, so the two can never cross.
MAX_INSET = 0.45


class LearnedCurve(nn.Module):
    """A monotone curve between two free ends, inside the range of `base`. It starts equal to `base`.

    The interior is a one-layer monotone network: a cumulative sum of positive gains, one for each bin of log-SNR,
    rescaled to join the ends. That keeps its inverse and density in closed form.
    """

    def __init__(self, base: Schedule, values: Mapping[str, Sequence[float]] | None = None) -> None:
        super().__init__()
        self.base = base
        self.insets = nn.Parameter(torch.zeros(2))
        self.log_gains = nn.Parameter(torch.zeros(BINS))
        if values is not None:
            state = {name: torch.tensor(numbers, dtype=torch.float32) for name, numbers in values.items()}
            shapes = {name: tensor.shape for name, tensor in state.items() if tensor.isfinite().all()}
            if shapes != {name: parameter.shape for name, parameter in self.named_parameters()}:
                raise ValueError(f"`learned` must hold 2 finite 'insets' and {BINS} 'log_gains'; restore the config.")
            self.load_state_dict(state)

    def values(self) -> dict[str, list[float]]:
        return {name: parameter.tolist() for name, parameter in self.named_parameters()}

    def ends(self) -> tuple[Tensor, Tensor]:
        """log-SNR at the noisy end and at the clean end."""
        noisy, clean = finite_range(self.base)
        room = MAX_INSET * (clean - noisy)
        raw = as_float64(self.insets)
        # Reflecting at the edge of the range keeps a gradient there, which clamping and abs() do not.
        insets = room * torch.tanh(torch.where(raw >= 0, raw, -raw) / room)
        return noisy + insets[0], clean - insets[1]

    @torch.no_grad()
    def move_ends(self, noisy: float, clean: float) -> None:
        widest = finite_range(self.base)
        room = MAX_INSET * (widest[1] - widest[0])
        insets = torch.tensor([noisy - widest[0], widest[1] - clean])
        self.insets.copy_(room * torch.atanh((insets / room).clamp(0, 0.999)))

    def schedule(self) -> Reweighted:
        """The current curve. Gradients reach the interior through it; the ends get theirs through `ends`."""
        noisy, clean = (end.detach() for end in self.ends())
        edges = torch.lerp(clean, noisy, torch.linspace(0, 1, BINS + 1, dtype=clean.dtype, device=clean.device))
        gains = torch.exp(MAX_LOG_GAIN * torch.tanh(as_float64(self.log_gains) / MAX_LOG_GAIN))
        return Reweighted(self.base, edges, gains)
