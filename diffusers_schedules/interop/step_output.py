"""What `step` returns. The denoised estimate costs two passes over the sample, so it is worked out only if read."""

from collections import OrderedDict
from collections.abc import Callable, Iterator

from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor


class StepTuple(tuple):
    """(prev_sample, pred_original_sample)."""

    def _whole(self) -> tuple[Tensor, Tensor]:
        return super().__getitem__(0), super().__getitem__(1)()

    def __getitem__(self, index: int | slice) -> Tensor | tuple[Tensor, ...]:  # type: ignore[override]
        return super().__getitem__(0) if index == 0 else self._whole()[index]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._whole())


class StepOutput(SchedulerOutput):
    """`prev_sample`, and `pred_original_sample`, which LCM calls `denoised`."""

    def __init__(self, prev_sample: Tensor, estimate: Callable[[], Tensor] = NotImplemented) -> None:
        # The base class's checks would take as long as a small step's arithmetic.
        OrderedDict.__setitem__(self, "prev_sample", prev_sample)
        self.__dict__.update(prev_sample=prev_sample, estimate=estimate)

    @property
    def pred_original_sample(self) -> Tensor:
        return self.estimate()

    denoised = pred_original_sample

    def __getitem__(self, key: str | int | slice) -> Tensor | tuple[Tensor, ...]:
        if isinstance(key, str):
            return self.pred_original_sample if key == "pred_original_sample" else super().__getitem__(key)
        return self.to_tuple()[key]

    def __reduce__(self) -> tuple[type, tuple[Tensor, Callable[[], Tensor]]]:
        return StepOutput, (self.prev_sample, self.estimate)

    def to_tuple(self) -> StepTuple:
        return StepTuple((self.prev_sample, self.estimate))
