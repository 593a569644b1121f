"""Coconut, chain of continuous thought (Hao et al., arXiv 2412.06769).

PMPS has all its latents from the first step, and a teacher to guide them. Coconut has no
teacher and no projection. A curriculum guides it instead, trading one written step at a
time for two latents:

    stage 0:  question                            step_1 .. step_m      answer
    stage k:  question <bot> z_1 .. z_2k <eot>    step_(k+1) .. step_m  answer
    last:     question <bot> z_1 .. z_Nl <eot>                          answer

The only loss is the cross-entropy of the text that remains. Each stage takes 3 twentieths
of the run and the last takes the rest. The optimiser restarts every twentieth, which is
every epoch of the default 20.
"""

from pmps.baselines.cot import cot_loss
from pmps.data.batches import MicroBatch
from pmps.data.tokens import Example, Ids
from pmps.engine.backbone import PackedBackbone
from pmps.engine.decoding import Answer
from pmps.engine.reasoner import LatentReasoner, Stage
from pmps.errors import UserError
from pmps.model import Terms, pad

PER_STEP = 2  # latents that replace one step


class Coconut(LatentReasoner):
    def __init__(self, backbone: PackedBackbone, latents: int, projection: bool) -> None:
        super().__init__(backbone, latents, projection)
        if latents % PER_STEP:
            raise UserError("--method coconut uses two latents per step: give an even --latents")
        for marker in (self.bot, self.eot):
            marker.data.copy_(backbone.table[backbone.text.ids("<<")[0]].detach())
        self.removed = self.last = latents // PER_STEP + 1  # steps removed; in the last stage, all of them

    def stages(self, examples: list[Example]) -> list[Stage]:
        pieces = max(20, 3 * (self.last + 1))  # more than 10 latents need a longer curriculum
        return [Stage(f"level{min(piece // 3, self.last)}", 1) for piece in range(pieces)]

    def enter(self, stage: str) -> None:
        self.removed = int(stage.removeprefix("level"))
        self.latents = PER_STEP * min(self.removed, self.last - 1)

    def target(self, example: Example) -> Ids:
        if self.removed == self.last or self.removed >= len(example.step_ends):
            return example.answer
        return example.solution[example.step_ends[self.removed - 1] :] + example.answer

    def loss(self, batch: MicroBatch) -> Terms:
        if self.removed == 0:
            return cot_loss(self.backbone, batch)
        ids, mask = pad([self.target(example) for example in batch.examples])
        student = self.student(self.think_about([example.question for example in batch.examples]), ids, mask)
        ce = self.backbone.score(student.predictors, ids, mask).sum() / batch.count(lambda e: len(self.target(e)))
        return {"loss": ce, "ce": ce}

    def answer(self, questions: list[Ids]) -> list[Answer]:
        if self.removed == self.last:
            return super().answer(questions)
        if self.removed == 0:
            return self.write_freely(self.backbone.read_prompts(questions))
        thoughts = self.think_about(questions)  # during the curriculum, some steps are still written
        return self.write_freely(self.backbone.read(self.closing(thoughts), past=thoughts.past))
