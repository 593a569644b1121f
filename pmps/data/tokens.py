"""From problems to tokens. The layout is model.collate's, made once for a whole data set and stored compactly."""

import copy
import itertools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from pmps.data.problems import Problem
from pmps.model import ANSWER_PROMPT, encode_answer

Ids = array  # token ids, at four bytes each: lists would need a gigabyte for GSM8K-Aug


class Example(NamedTuple):
    """A tokenised problem."""

    question: Ids
    solution: Ids  # every step, joined by single spaces
    step_ends: tuple[int, ...]  # where in `solution` each step ends
    cot_length: int  # how much of `solution` the teacher reads
    answer: Ids  # "The answer is: 18" and eos
    anchor: int  # the index in `answer` of the token just before the 18
    row: int  # its place in the training set
    problem: Problem

    @property
    def cot(self) -> Ids:
        """The teacher's chain: the solution without the closing part that states the answer."""
        return self.solution[: self.cot_length]

    @property
    def steps(self) -> list[Ids]:
        return [self.solution[start:end] for start, end in itertools.pairwise((0, *self.step_ends))]


class Text:
    """The tokenizer, set up for bulk work, and so that a special token's name in the data stays plain text."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.backend = copy.deepcopy(tokenizer.backend_tokenizer)  # transformers resets the options of its own
        self.backend.encode_special_tokens = True
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos: int = tokenizer.eos_token_id
        self.prompt = self.ids(ANSWER_PROMPT)

    def encode(self, texts: list[str], opening: bool = False) -> list[Ids]:
        return [array("i", row.ids) for row in self.backend.encode_batch_fast(texts, add_special_tokens=opening)]

    def ids(self, text: str) -> Ids:
        return self.encode([text])[0]

    def questions(self, texts: list[str]) -> list[Ids]:
        return self.encode(texts, opening=True)

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode([token for token in ids if token != self.eos], skip_special_tokens=False)


def tokenize(problems: list[Problem], text: Text) -> list[Example]:
    answers = {}
    for answer in {problem.answer for problem in problems}:
        ids, anchor = encode_answer(answer, text.tokenizer)
        answers[answer] = array("i", ids), anchor
    examples: list[Example] = []
    for start in range(0, len(problems), 4096):  # in pieces: the tokenizer's own results are bulky
        piece = problems[start : start + 4096]
        steps = iter(text.encode([f" {step}" if i else step for p in piece for i, step in enumerate(p.steps)]))
        for problem, question in zip(piece, text.questions([p.question for p in piece]), strict=True):
            solution, ends = array("i"), []
            for step in itertools.islice(steps, len(problem.steps)):
                solution += step
                ends.append(len(solution))
            cot_length = [0, *ends][len(problem.cot_steps)]
            row = len(examples)
            examples.append(
                Example(question, solution, tuple(ends), cot_length, *answers[problem.answer], row, problem)
            )
    return examples
