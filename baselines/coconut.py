"""Coconut, chain of continuous thought (Hao et al., arXiv 2412.06769).

PMPS has all its latents from the first step, and a teacher to guide them. Coconut has no
teacher and no projection. A curriculum guides it instead, trading one written step at a
time for two latents:

    level 0:  question                            step_1 .. step_m      answer
    level k:  question <bot> z_1 .. z_2k <eot>    step_(k+1) .. step_m  answer
    last:     question <bot> z_1 .. z_Nl <eot>                          answer

The only loss is the cross-entropy of the text that remains. Each level takes 3 twentieths
of the run and the last takes the rest. The optimiser restarts every twentieth, which is
every epoch of the default 20.
"""

import dataclasses

import torch

from backbone import Backbone
from baselines.cot import cot_loss, write_freely
from baselines.stages import Stage, divide
from config import Settings
from data import Batch, Data, Example, Ids, Terms
from decoding import Answer, as_answers, decode
from model import PMPS

PER_STEP = 2  # latents that replace one step


class Coconut(PMPS):
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        for marker in (self.bot, self.eot):
            marker.data.copy_(backbone.table[backbone.text.ids("<<")[0]].detach())
        self.level = self.last = settings.latents // PER_STEP + 1

    def stages(self, data: Data) -> list[Stage]:
        pieces = max(20, 3 * (self.last + 1))  # more than 10 latents need a longer curriculum
        levels = [min(piece // 3, self.last) for piece in range(pieces)]
        return divide(data, self.settings, [(f"level{level}", level, 1) for level in levels])

    def enter(self, stage: Stage, data: Data) -> Data:
        self.level = stage.level
        self.settings = dataclasses.replace(self.settings, latents=PER_STEP * min(stage.level, self.last - 1))
        return data

    def target(self, example: Example) -> Ids:
        if self.level == self.last or self.level >= len(example.step_ends):
            return example.answer
        return example.chain[example.step_ends[self.level - 1] :] + example.answer

    def loss(self, batch: Batch, progress: float) -> Terms:
        if self.level == 0:
            return cot_loss(self.backbone, batch)
        thoughts = self.think([example.question for example in batch.examples])
        targets = [self.target(example) for example in batch.examples]
        total, _ = self.backbone.predict(targets, after=self.closing(thoughts), cache=thoughts.cache)
        ce = total / batch.count(lambda example: len(self.target(example)))
        return {"loss": ce, "ce": ce}

    @torch.no_grad()
    def generate(self, questions: list[str]) -> list[Answer]:
        if self.level == self.last:
            return super().generate(questions)
        s, ids = self.settings, self.backbone.text.questions(questions)  # validation during the curriculum
        if self.level == 0:
            return write_freely(self.backbone, ids, s)
        thoughts = self.think(ids)
        closed = self.backbone(self.closing(thoughts), cache=thoughts.cache)
        return as_answers(self.backbone, decode(self.backbone, closed, s.max_chain_tokens), s.latents)
