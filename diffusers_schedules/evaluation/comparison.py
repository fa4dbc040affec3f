"""The result of `compare`, as a table and as a picture."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

Kind = Literal["own", "stock", "default", "tuned"]
MAX_COLUMNS = 10
TILE_INCHES, LABEL_INCHES = 1.3, 3.4


@dataclass(frozen=True)
class Result:
    """One scheduler at one step count. `rmse` is on [−1, 1], and `seconds` are for each image, all included.

    `kind` is "own" for the scheduler that the model came with, "stock", "default" or "tuned".
    """

    name: str
    kind: Kind
    steps: int
    calls: int
    rmse: float
    seconds: float
    images: Tensor = field(repr=False)


@dataclass(frozen=True)
class Failure:
    """A stock scheduler that raised `error` at a step count."""

    name: str
    steps: int
    error: str


@dataclass(frozen=True)
class Comparison:
    """The `results`, and the `converged` images that they are measured against: (N, channels, height, width)."""

    converged: Tensor = field(repr=False)
    results: list[Result]
    failures: list[Failure] = field(default_factory=list)

    def best(self, steps: int, *kinds: Kind) -> Result | None:
        """The nearest of these kinds at a step count."""
        candidates = [result for result in self.results if result.steps == steps and result.kind in kinds]
        return min(candidates, key=lambda result: result.rmse, default=None)

    def __str__(self) -> str:
        rows = sorted(self.results, key=lambda result: (result.steps, result.rmse))
        notes = {"own": " (the model's)", "stock": "", "default": " (our default)", "tuned": ""}
        lines = [f"{r.steps:5} {r.calls:5} {r.rmse:7.4f} {r.seconds:8.3g}  {r.name}{notes[r.kind]}" for r in rows]
        lines += [f"Left out at {each.steps} steps: {each.name} raised {each.error}" for each in self.failures]
        return "\n".join(["steps calls    RMSE  seconds  scheduler", *lines])

    def picture(self) -> Image.Image:
        """The converged images, then at each step count the model's scheduler, the best stock one, and ours."""
        kinds: tuple[Kind, ...] = ("own", "stock", "default", "tuned")
        counts = sorted({result.steps for result in self.results})
        shown = [result for steps in counts for kind in kinds if (result := self.best(steps, kind))]
        rows = [("converged", self.converged)]
        for result in shown:
            name = result.name.replace("(", "\n(").replace(", ", ",\n").replace("\n()", "")
            rows.append((f"{name}\n{result.calls} calls, RMSE {result.rmse:.3f}", result.images))
        height, width = _strip(self.converged).shape[:2]
        figure = Figure((LABEL_INCHES + TILE_INCHES * width / height, TILE_INCHES * len(rows)), layout="constrained")
        for axes, (label, images) in zip(figure.subplots(len(rows), squeeze=False).flat, rows):
            axes.imshow(_strip(images), "gray", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
            axes.set_ylabel(label, rotation=0, ha="right", va="center", parse_math=False)
        figure.set_dpi(min(max(100, height / TILE_INCHES), 250))
        (canvas := FigureCanvasAgg(figure)).draw()
        return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _strip(samples: Tensor) -> np.ndarray:
    """Samples side by side: of a video its middle frame, and of an array that is no picture its first channel."""
    samples = samples[:MAX_COLUMNS, samples.shape[1] // 2] if samples.ndim == 5 else samples[:MAX_COLUMNS]
    samples = samples.reshape(len(samples), *[1] * (4 - samples.ndim), *samples.shape[1:])
    tiles = samples.permute(0, 2, 3, 1) if samples.shape[1] == 3 else samples[:, 0]
    return np.hstack(list((tiles / 2 + 0.5).clamp(0, 1).numpy()))
