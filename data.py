"""From problems to tokens to batches."""

import copy
import itertools
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from config import Settings
from errors import UserError
from problems import ANSWER_PROMPT, Problem

Ids = array  # token ids, at four bytes each: lists would need a gigabyte for GSM8K-Aug
Terms = dict[str, Any]  # loss terms and figures for the log, as scalar tensors or floats


def add_terms(total: Terms, terms: Terms, weight: float = 1.0) -> None:
    for name, value in terms.items():
        total[name] = total.get(name, 0.0) + weight * value


class Example(NamedTuple):
    """A tokenised problem."""

    question: Ids
    chain: Ids  # every step, joined by single spaces
    step_ends: tuple[int, ...]  # where in `chain` each step ends
    answer: Ids  # "The answer is: 18" and eos
    anchor: int  # the index in `answer` of the token just before the 18
    row: int  # its place in the training set
    problem: Problem

    @property
    def cot(self) -> Ids:
        """The teacher's chain: all steps but the last."""
        return self.chain[: self.step_ends[-2] if len(self.step_ends) > 1 else 0]

    @property
    def steps(self) -> list[Ids]:
        return [self.chain[start:end] for start, end in itertools.pairwise((0, *self.step_ends))]


class Data(NamedTuple):
    """What `fit` works on."""

    train: list[Example]
    valid: list[Problem]


class Text:
    """The tokenizer, set up so that a special token's name in the data stays plain text."""

    def __init__(self, tokenizer: Any) -> None:
        self.backend = copy.deepcopy(tokenizer.backend_tokenizer)  # transformers resets the options of its own
        self.backend.encode_special_tokens = True
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos: int = tokenizer.eos_token_id
        self.prompt = self.ids(ANSWER_PROMPT)

    def encode(self, texts: list[str], special: bool = False) -> list[Ids]:
        return [array("i", row.ids) for row in self.backend.encode_batch_fast(texts, add_special_tokens=special)]

    def ids(self, text: str) -> Ids:
        return self.encode([text])[0]

    def questions(self, texts: list[str]) -> list[Ids]:
        """Only a question gets the tokenizer's opening token, if it has one."""
        return self.encode(texts, special=True)

    def answer(self, answer: str) -> tuple[Ids, int]:
        """The answer's tokens and its anchor: the colon for GPT-2, a lone space for Llama and Qwen."""
        encoding = self.backend.encode(f"{ANSWER_PROMPT} {answer}", add_special_tokens=False)
        first = next(i for i, (_, end) in enumerate(encoding.offsets) if end > len(ANSWER_PROMPT) + 1)
        return array("i", [*encoding.ids, self.eos]), first - 1

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode([token for token in ids if token != self.eos], skip_special_tokens=False)


def room(settings: Settings, positions: int) -> int:
    """How many text tokens fit in a model with so many positions, beside latents, markers and prompts."""
    return positions - settings.latents - 24


def tokenize(
    problems: list[Problem], text: Text, limit: int = 2**31, skipped: Counter[str] | None = None
) -> list[Example]:
    """The examples of at most `limit` tokens. The rest are counted in `skipped`, never truncated."""
    answers = {answer: text.answer(answer) for answer in {problem.answer for problem in problems}}
    examples: list[Example] = []
    skipped = Counter() if skipped is None else skipped
    for start in range(0, len(problems), 4096):  # in pieces: the tokenizer's own results are bulky
        piece = problems[start : start + 4096]
        steps = iter(text.encode([" " * (i > 0) + step for p in piece for i, step in enumerate(p.steps)]))
        for problem, question in zip(piece, text.questions([p.question for p in piece]), strict=True):
            chain, ends = array("i"), []
            for step in itertools.islice(steps, len(problem.steps)):
                chain += step
                ends.append(len(chain))
            answer, anchor = answers[problem.answer]
            if len(question) + len(chain) + len(answer) > limit:
                skipped[f"longer than {limit} tokens"] += 1
            else:
                examples.append(Example(question, chain, tuple(ends), answer, anchor, len(examples), problem))
    if not examples:
        raise UserError(f"every row is longer than {limit} tokens: raise --max-length or use a longer model")
    return examples


class Padded(NamedTuple):
    ids: Tensor  # (B, L), on the host
    mask: Tensor  # (B, L), on the host. It comes from lengths, so no eos is mistaken for padding.


def pad(rows: Sequence[Ids], left: bool = False) -> Padded:
    lengths = np.array([len(row) for row in rows])
    columns = np.arange(lengths.max())
    mask = (columns[::-1] if left else columns) < lengths[:, None]
    ids = np.zeros(mask.shape, dtype=np.int64)
    ids[mask] = np.frombuffer(b"".join(rows), dtype=np.intc)
    return Padded(torch.from_numpy(ids), torch.from_numpy(mask))


@dataclass
class Batch:
    """A micro-batch: whole groups from one optimiser batch."""

    examples: list[Example]
    whole: list[Example]  # the optimiser batch, over all micro-batches and devices
    group_size: int
    seed: int = 0  # the same throughout an optimiser batch, for methods that draw something per batch

    @property
    def groups(self) -> list[slice]:
        return [slice(start, start + self.group_size) for start in range(0, len(self.examples), self.group_size)]

    def count(self, per_example: Callable[[Example], int]) -> int:
        """A denominator: the total over the optimiser batch, and at least 1."""
        return max(1, sum(map(per_example, self.whole)))


def count_steps(examples: int, settings: Settings) -> tuple[int, int]:
    """Optimiser steps per epoch and in all."""
    per_epoch = math.ceil(examples / settings.batch_size)
    return per_epoch, settings.max_steps or per_epoch * settings.epochs


def derive_seed(*parts: int) -> int:
    """All randomness in training is a function of the seed and the step, so a resumed run repeats it."""
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def batches(examples: list[Example], settings: Settings, start: int = 0) -> Iterator[Batch]:
    """The optimiser batches from step `start` on. They are never sorted by length: groups must be random."""
    per_epoch, total = count_steps(len(examples), settings)
    for step in range(start, total):
        epoch, position = divmod(step, per_epoch)
        if position == 0 or step == start:
            order = np.random.default_rng([settings.seed, epoch]).permutation(len(examples))
        chosen = [examples[i] for i in order[position * settings.batch_size : (position + 1) * settings.batch_size]]
        yield Batch(chosen, chosen, settings.group_size, derive_seed(settings.seed, step))


def micro_batches(batch: Batch, size: int, rank: int = 0, world: int = 1) -> list[Batch]:
    """This process's share of an optimiser batch, in whole groups. It may be empty."""
    mine = [example for group in batch.groups[rank::world] for example in batch.examples[group]]
    return [Batch(mine[i : i + size], batch.whole, batch.group_size, batch.seed) for i in range(0, len(mine), size)]
