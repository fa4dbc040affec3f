"""Aspect-ratio buckets: the size that each image trains at, and which bucket each step takes its batch from."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

RATIOS = (1, 5 / 4, 4 / 3, 3 / 2, 16 / 9, 2, 3)
# Smaller images train at these shares of the side, so that they need not be enlarged.
SCALES = (1, 3 / 4, 1 / 2)
STEPS_PER_SIDE = 16


@lru_cache(4096)
def bucket_of(image: tuple[int, int], nominal: tuple[int, int], multiple: int) -> tuple[int, int]:
    """The (height, width) for an image of this (width, height), with about the area of `nominal` if it has as much."""
    side, own = math.sqrt(math.prod(nominal)), math.log(image[0] / image[1])
    step = multiple * max(1, round(side / STEPS_PER_SIDE / multiple))
    side *= next((scale for scale in SCALES if 0.95 * scale * side <= math.sqrt(math.prod(image))), SCALES[-1])
    ratio = min((sign * math.log(r) for r in RATIOS for sign in (1, -1)), key=lambda each: abs(each - own))
    height, width = (step * max(1, round(side * math.exp(sign * ratio / 2) / step)) for sign in (-1, 1))
    return height, width


@dataclass(frozen=True)
class BucketOrder:
    """Each bucket takes its share of the steps, evenly spaced, so every image is seen equally often.

    `members` holds the indices of each bucket. `turns` has a (bucket, how many turns it has had) for each step of a
    cycle of as many steps as there are images.
    """

    sizes: list[tuple[int, int]]
    members: list[np.ndarray]
    turns: np.ndarray

    @classmethod
    def of(cls, each_size: list[tuple[int, int]]) -> "BucketOrder":
        sizes, buckets = np.unique(np.array(each_size), axis=0, return_inverse=True)
        members = [np.flatnonzero(buckets.reshape(-1) == number) for number in range(len(sizes))]
        turns = np.array([(number, turn) for number, own in enumerate(members) for turn in range(len(own))])
        times = (turns[:, 1] + 0.5) / np.array([len(own) for own in members])[turns[:, 0]]
        return cls([tuple(size) for size in sizes.tolist()], members, turns[times.argsort(kind="stable")])

    def at(self, step: int) -> tuple[int, int]:
        """The step's bucket, and the number of earlier steps that took it."""
        cycle, place = divmod(step, len(self.turns))
        bucket, turn = self.turns[place].tolist()
        return bucket, cycle * len(self.members[bucket]) + turn

    def __str__(self) -> str:
        counts = (f"{len(own):,} at {width}×{height}" for (height, width), own in zip(self.sizes, self.members))
        return f"Buckets: {', '.join(counts)}."
