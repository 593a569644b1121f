"""Explicit chain of thought (`cot`, the paper's CoT-SFT) and none at all (`no-cot`).

Unlike PMPS, these have no latents and no teacher. They are plain fine-tuning, and they
mark the two ends between which a latent method should land:

    cot:     question  step_1 .. step_m  The answer is: 18 <eos>
    no-cot:  question                    The answer is: 18 <eos>
"""

import torch

from pmps.data.batches import MicroBatch
from pmps.data.tokens import Ids
from pmps.engine.backbone import PackedBackbone
from pmps.engine.decoding import Answer, as_answer, decode
from pmps.engine.reasoner import Reasoner
from pmps.model import Terms, pad


def text_loss(backbone: PackedBackbone, prompts: list[Ids], targets: list[Ids], count: int) -> Terms:
    """The cross-entropy of `targets` after `prompts`, over the `count` targets of the optimiser batch."""
    ids, mask = pad([prompt + target for prompt, target in zip(prompts, targets, strict=True)])  # (B, L)
    is_target = mask & (torch.arange(ids.shape[1]) >= torch.tensor(list(map(len, prompts)))[:, None])
    states = backbone.read(backbone.embed(ids[:, :-1]), mask[:, 1:]).levels[-1]
    ce = backbone.score(states, ids[:, 1:], is_target[:, 1:]).sum() / count
    return {"loss": ce, "ce": ce}


def cot_loss(backbone: PackedBackbone, batch: MicroBatch) -> Terms:
    questions, targets = [e.question for e in batch.examples], [e.solution + e.answer for e in batch.examples]
    return text_loss(backbone, questions, targets, batch.count(lambda e: len(e.solution) + len(e.answer)))


class CoT(Reasoner):
    def __init__(self, backbone: PackedBackbone) -> None:
        super().__init__()
        self.backbone = backbone

    def loss(self, batch: MicroBatch) -> Terms:
        return cot_loss(self.backbone, batch)

    def answer(self, questions: list[Ids]) -> list[Answer]:
        return self.write_freely(self.backbone.read_prompts(questions))


class NoCoT(CoT):
    def loss(self, batch: MicroBatch) -> Terms:
        questions, answers = [e.question for e in batch.examples], [e.answer for e in batch.examples]
        return text_loss(self.backbone, questions, answers, batch.count(lambda e: len(e.answer)))

    def answer(self, questions: list[Ids]) -> list[Answer]:
        backbone, prompt = self.backbone, self.backbone.text.prompt
        written = decode(backbone, backbone.read_prompts([q + prompt for q in questions]), self.max_answer_tokens)
        return [as_answer(backbone, [*prompt, *ids]) for ids in written]
