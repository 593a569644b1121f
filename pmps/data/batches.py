"""From examples to optimiser batches, and from those to the micro-batches that fit in memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pmps.data.problems import Problem
from pmps.data.tokens import Example


class Data(NamedTuple):
    """What `fit` works on."""

    train: list[Example]
    valid: list[Problem]


@dataclass
class MicroBatch:
    """Whole groups from one optimiser batch: all of them, or as many as one pass can hold."""

    examples: list[Example]
    whole: list[Example]  # the optimiser batch, over all micro-batches and devices
    group_size: int
    seed: int = 0  # the same throughout an optimiser batch, for methods that draw something per batch
    progress: float = 0.0  # t / T
    tensors: dict[str, Tensor] | None = None  # with fixed shapes, the examples as already padded

    def count(self, per_example: Callable[[Example], int]) -> int:
        """A denominator: the total over the optimiser batch, and at least 1. So micro-batches simply add up."""
        return max(1, sum(map(per_example, self.whole)))

    def split(self, size: int) -> list["MicroBatch"]:
        return [replace(self, examples=self.examples[i : i + size]) for i in range(0, len(self.examples), size)]

    def share(self, rank: int, world: int) -> "MicroBatch":
        """One process's groups. A short last batch may leave it none."""
        groups = self.split(self.group_size)[rank::world]
        return replace(self, examples=[example for group in groups for example in group.examples])


def derive_seed(*parts: int) -> int:
    """All randomness in training is a function of the seed and the step, so a resumed run repeats it."""
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


class Batches:
    """A run's optimiser batches. They are never sorted by length, because groups must be random."""

    def __init__(
        self, examples: list[Example], batch_size: int, group_size: int, seed: int, epochs: int, max_steps: int = 0
    ) -> None:
        self.examples, self.batch_size, self.group_size, self.seed = examples, batch_size, group_size, seed
        self.per_epoch = math.ceil(len(examples) / batch_size)
        self.total = max_steps or self.per_epoch * epochs

    def after(self, start: int) -> Iterator[MicroBatch]:
        """The batches that are left after `start` steps."""
        for step in range(start, self.total):
            epoch, position = divmod(step, self.per_epoch)
            if position == 0 or step == start:
                order = np.random.default_rng([self.seed, epoch]).permutation(len(self.examples))
            chosen = [self.examples[i] for i in order[position * self.batch_size : (position + 1) * self.batch_size]]
            yield MicroBatch(chosen, chosen, self.group_size, derive_seed(self.seed, step), step / self.total)
