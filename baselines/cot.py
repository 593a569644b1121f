"""Explicit chain of thought (`cot`, the paper's CoT-SFT) and none at all (`no-cot`).

Unlike PMPS, these have no latents and no teacher. They are plain fine-tuning, and they
mark the two ends between which a latent method should land:

    cot:     question  step_1 .. step_m  The answer is: 18 <eos>
    no-cot:  question                    The answer is: 18 <eos>
"""

import torch
from torch import nn

from backbone import Backbone
from config import Settings
from data import Batch, Ids, Terms
from decoding import Answer, answer_after, as_answers, decode


def text_loss(backbone: Backbone, prompts: list[Ids], targets: list[Ids], count: int) -> Terms:
    """The cross-entropy of `targets` after `prompts`, over the `count` targets of the optimiser batch."""
    inputs, mask = backbone.embed_padded(prompts)
    ce = backbone.predict(targets, after=inputs, mask=mask)[0] / count
    return {"loss": ce, "ce": ce}


def cot_loss(backbone: Backbone, batch: Batch) -> Terms:
    questions, targets = [e.question for e in batch.examples], [e.chain + e.answer for e in batch.examples]
    return text_loss(backbone, questions, targets, batch.count(lambda e: len(e.chain) + len(e.answer)))


def write_freely(backbone: Backbone, prompts: list[Ids], settings: Settings, stops: int = 1) -> list[Answer]:
    """Nothing is fed after the prompt: the model decides when its reasoning is over."""
    limit = settings.max_chain_tokens + settings.max_answer_tokens
    return as_answers(backbone, decode(backbone, backbone(*backbone.embed_padded(prompts)), limit, stops=stops))


class CoT(nn.Module):
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__()
        self.backbone, self.settings = backbone, settings

    def loss(self, batch: Batch, progress: float) -> Terms:
        return cot_loss(self.backbone, batch)

    @torch.no_grad()
    def generate(self, questions: list[str]) -> list[Answer]:
        return write_freely(self.backbone, self.backbone.text.questions(questions), self.settings)


class NoCoT(CoT):
    def loss(self, batch: Batch, progress: float) -> Terms:
        questions, answers = [e.question for e in batch.examples], [e.answer for e in batch.examples]
        return text_loss(self.backbone, questions, answers, batch.count(lambda e: len(e.answer)))

    @torch.no_grad()
    def generate(self, questions: list[str]) -> list[Answer]:
        inputs, mask = self.backbone.embed_padded(self.backbone.text.questions(questions))
        return answer_after(self.backbone, inputs, None, self.settings, mask=mask)
