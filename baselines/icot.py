"""iCoT, stepwise internalisation (Deng et al., arXiv 2405.14838).

Unlike PMPS it has no latents at all. It starts as explicit CoT and deletes the chain token
by token from the left, so the reasoning has to move into the ordinary forward pass:

    question <eos> c_(s+1) .. c_n <eos> The answer is: 18 <eos>

s grows by --removal-rate every epoch, and the optimiser restarts whenever it does. At 39
tokens the whole chain goes. Decoding is greedy and runs to the second <eos>.
"""

from array import array

import numpy as np
import torch

from backbone import Backbone
from baselines.cot import CoT, text_loss, write_freely
from baselines.stages import Stage, divide
from config import Settings
from data import Batch, Data, Example, Ids, Terms
from decoding import Answer

CUT_OFF = 39
SMOOTHING = 4.0  # P(o extra tokens are removed) is proportional to exp(-4 o)


class ICoT(CoT):
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        self.removed = CUT_OFF
        self.separator = array("i", [backbone.text.eos])

    def stages(self, data: Data) -> list[Stage]:
        # Counted in fractions of the run, so it holds however few batches an epoch has.
        slots = self.settings.epochs * self.settings.removal_rate
        levels = min(CUT_OFF, max(len(example.chain) for example in data.train))
        plan = [(f"removed{s}", s, min(1, slots - s)) for s in range(levels) if s < slots]
        return divide(data, self.settings, plan + [("internalised", CUT_OFF, slots - levels)] * (slots > levels))

    def enter(self, stage: Stage, data: Data) -> Data:
        self.removed = stage.level
        return data

    def target(self, example: Example, seed: int) -> Ids:
        if self.removed >= CUT_OFF:
            return self.separator + example.answer
        extra = int(np.random.default_rng([seed, example.row]).exponential(1 / SMOOTHING))  # a preview of later stages
        return example.chain[self.removed + extra :] + self.separator + example.answer

    def loss(self, batch: Batch, progress: float) -> Terms:
        targets = {example.row: self.target(example, batch.seed) for example in batch.whole}
        prompts = [example.question + self.separator for example in batch.examples]
        count = batch.count(lambda example: len(targets[example.row]))
        return text_loss(self.backbone, prompts, [targets[example.row] for example in batch.examples], count)

    @torch.no_grad()
    def generate(self, questions: list[str]) -> list[Answer]:
        prompts = [question + self.separator for question in self.backbone.text.questions(questions)]
        return write_freely(self.backbone, prompts, self.settings, stops=2)
