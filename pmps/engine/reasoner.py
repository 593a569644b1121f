"""What train.py and evaluate.py need from a method. methods.py lists the classes that provide it."""

from typing import Any, NamedTuple

from torch import nn

from pmps.data.batches import Data, MicroBatch
from pmps.data.tokens import Example, Ids
from pmps.engine.backbone import PackedBackbone
from pmps.engine.decoding import Answer, as_answer, decode, decode_after_prompt
from pmps.model import Output, Student, Terms, Thoughts, pad


class Stage(NamedTuple):
    """One part of a curriculum. It gets a fresh optimiser, and a folder of its own."""

    name: str
    share: float  # of the run's steps, relative to the other stages. With 0 it comes on top, and lasts one epoch.
    changes: dict[str, Any] = {}  # to the run's settings


class Reasoner(nn.Module):
    """A method. `loss` and `answer` are required, and the rest is for methods with a curriculum."""

    backbone: PackedBackbone
    latents = 0  # how many it uses, at most
    max_answer_tokens, max_chain_tokens = 64, 1024

    def loss(self, batch: MicroBatch) -> Terms:
        """This micro-batch's share of "loss", and of any other term for the log."""
        raise NotImplementedError

    def answer(self, questions: list[Ids]) -> list[Answer]:
        raise NotImplementedError

    @property
    def room(self) -> int:
        """How many tokens of text fit in the model's positions, beside latents, markers and prompts."""
        return self.backbone.max_length - self.latents - 24

    def length(self, example: Example) -> int:
        """How much of that room training on `example` takes."""
        return len(example.question) + len(example.solution) + len(example.answer)

    def stages(self, examples: list[Example]) -> list[Stage]:
        return []

    def enter(self, stage: str) -> None:
        """Switch the loss and the way of answering over. A model as built is in its last stage."""

    def stage_data(self, data: Data, seed: int) -> Data:
        """What to train on in the stage just entered."""
        return data

    def write_freely(self, output: Output, stops: int = 1) -> list[Answer]:
        """Nothing is fed after `output`: the model decides when its written reasoning is over."""
        written = decode(self.backbone, output, self.max_chain_tokens + self.max_answer_tokens, stops=stops)
        return [as_answer(self.backbone, ids, self.latents) for ids in written]


class LatentReasoner(Student, Reasoner):
    """model.py's student, on the packed engine."""

    backbone: PackedBackbone

    def think_about(self, questions: list[Ids]) -> Thoughts:
        return self.think(self.read_question(*pad(questions, left=True)))

    def answer(self, questions: list[Ids]) -> list[Answer]:
        return self.answer_after(self.think_about(questions))

    def answer_after(self, thoughts: Thoughts) -> list[Answer]:
        written = decode_after_prompt(self.backbone, self.closing(thoughts), thoughts.past, self.max_answer_tokens)
        return [as_answer(self.backbone, ids, self.latents) for ids in written]
