"""What the network is told besides the noisy sample: nothing, a class, or a caption."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from diffusers_schedules.training.batches import Batch, moved
from diffusers_schedules.training.cache import Cache
from diffusers_schedules.training.columns import BLANKS
from diffusers_schedules.training.families import Embeddings, Family
from diffusers_schedules.training.images import Record

TEXT_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")
CAPTIONS_AT_ONCE = 16
MOST_CACHE_BYTES = 16 * 2**30


class Conditioner:
    """Tells the network nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.classes: dict[str, int] = {}

    def __call__(self, batch: Batch, dropout: float) -> dict[str, Tensor]:
        """Keywords for the network, with a row for each example. The share `dropout` of the rows is blank."""
        return {}

    def for_pictures(self, count: int, examples: list[Record]) -> dict[str, Any]:
        """What to call a pipeline with for `count` pictures."""
        return {"batch_size": count}

    def fill(self, path: Path, records: Iterable[Record], always: bool) -> bool:
        """Cache what training will need, if that is worth while or `always`. Returns whether there is a cache."""
        return False

    def start(self, cache: Path | None, held: ExitStack) -> None:
        """Get ready to train, on every process."""


class Classes(Conditioner):
    """The number after the last class means "no class"."""

    def __init__(self, device: torch.device, names: list[str]) -> None:
        super().__init__(device)
        self.classes = {name: index for index, name in enumerate(names)}

    def __call__(self, batch: Batch, dropout: float) -> dict[str, Tensor]:
        if unknown := set(batch.labels) - self.classes.keys():
            raise ValueError(f"The class {unknown.pop()!r} was not among the first examples; make it a ClassLabel.")
        labels = torch.tensor([self.classes[str(label)] for label in batch.labels])
        return {"class_labels": moved(labels.masked_fill(batch.chance.cpu() < dropout, len(self.classes)), self.device)}

    def for_pictures(self, count: int, examples: list[Record]) -> dict[str, Any]:
        return {"class_labels": [index % len(self.classes) for index in range(count)]}


class Captions(Conditioner):
    """The pipeline's own prompt encoding. Once it is cached, the text encoders stay off the device."""

    def __init__(
        self, device: torch.device, family: Family, instance_prompt: str | None, shown: str | None, bf16: bool
    ) -> None:
        super().__init__(device)
        self.family, self.instance_prompt, self.shown, self.bf16 = family, instance_prompt, shown, bf16
        parts = (getattr(family.pipe, name, None) for name in TEXT_ENCODERS)
        self.encoders = torch.nn.ModuleList(part for part in parts if part is not None).requires_grad_(False).eval()
        self.cache: Cache | None = None

    def _caption(self, own: str | None) -> str:
        return (self.instance_prompt if own in BLANKS and self.instance_prompt else own) or ""

    @torch.no_grad()
    def _embed(self, captions: list[str]) -> Embeddings:
        if self.cache:
            rows = {caption: self.cache[caption] for caption in set(captions)}
            names = rows[captions[0]]
            return {name: moved(torch.stack([rows[each][name] for each in captions]), self.device) for name in names}
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            return self.family.embed(captions, self.device)

    def __call__(self, batch: Batch, dropout: float) -> dict[str, Tensor]:
        kept = zip(batch.captions, batch.chance.tolist())
        embeddings = self._embed(["" if chance < dropout else self._caption(own) for own, chance in kept])
        return embeddings | {"frames": moved(batch.frames, self.device)}

    def for_pictures(self, count: int, examples: list[Record]) -> dict[str, Any]:
        prompts = [self.shown or self._caption(examples[index % len(examples)].caption) for index in range(count)]
        # A pipeline that takes no negative embeddings drops them.
        return self._embed(prompts) | {f"negative_{k}": v for k, v in self._embed([""] * count).items()}

    def fill(self, path: Path, records: Iterable[Record], always: bool) -> bool:
        cache, captions = Cache(path), {"", self.shown or "", *(self._caption(each.caption) for each in records)}
        if not (missing := sorted(captions - cache.keys())):
            return True
        self.encoders.to(self.device)
        if not always and len(captions) * sum(part.nbytes for part in self._embed([""]).values()) > MOST_CACHE_BYTES:
            tqdm.write("The captions are encoded at each step, since their cache would take over 16 GiB.")
            return False
        for start in tqdm(range(0, len(missing), CAPTIONS_AT_ONCE), desc="Caching captions", leave=False):
            found = self._embed(part := missing[start : start + CAPTIONS_AT_ONCE])
            cache.add((caption, {k: v[row] for k, v in found.items()}) for row, caption in enumerate(part))
        return True

    def start(self, cache: Path | None, held: ExitStack) -> None:
        self.cache = held.enter_context(closing(Cache(cache))) if cache else None
        self.encoders.to("cpu" if cache else self.device)
        if cache and self.device.type == "cuda":
            torch.cuda.empty_cache()
