"""iCoT, stepwise internalisation (Deng et al., arXiv 2405.14838).

Unlike PMPS it has no latents at all. It starts as explicit CoT and deletes the chain token
by token from the left, so the reasoning has to move into the ordinary forward pass:

    question <eos> c_(s+1) .. c_n <eos> The answer is: 18 <eos>

s grows by --removal-rate every epoch, and the optimiser restarts whenever it does. At 39
tokens the whole chain goes. Decoding is greedy and runs to the second <eos>.
"""

from array import array

import numpy as np

from pmps.baselines.cot import CoT, text_loss
from pmps.data.batches import MicroBatch
from pmps.data.tokens import Example, Ids
from pmps.engine.backbone import PackedBackbone
from pmps.engine.decoding import Answer
from pmps.engine.reasoner import Stage
from pmps.model import Terms

CUT_OFF = 39
SMOOTHING = 4.0  # P(o extra tokens are removed) is proportional to exp(-4 o)


class ICoT(CoT):
    def __init__(self, backbone: PackedBackbone, epochs: int, removal_rate: float) -> None:
        super().__init__(backbone)
        self.slots = epochs * removal_rate  # how many tokens the run has time to remove
        self.removed = CUT_OFF
        self.separator = array("i", [backbone.text.eos])

    def stages(self, examples: list[Example]) -> list[Stage]:
        # Counted in shares of the run, so it holds however few batches an epoch has.
        tokens = min(CUT_OFF, max(len(example.solution) for example in examples))
        # A run too short for --removal-rate removes faster, and keeps its last fifth for training with no chain.
        rest = self.slots - tokens if self.slots > tokens else tokens / 4
        return [*(Stage(f"removed{s}", 1) for s in range(tokens)), Stage("internalised", rest)]

    def enter(self, stage: str) -> None:
        self.removed = CUT_OFF if stage == "internalised" else int(stage.removeprefix("removed"))

    def target(self, example: Example, seed: int) -> Ids:
        if self.removed >= CUT_OFF:
            return self.separator + example.answer
        extra = int(np.random.default_rng([seed, example.row]).exponential(1 / SMOOTHING))  # a preview of later stages
        return example.solution[self.removed + extra :] + self.separator + example.answer

    def loss(self, batch: MicroBatch) -> Terms:
        targets = {example.row: self.target(example, batch.seed) for example in batch.whole}
        prompts = [example.question + self.separator for example in batch.examples]
        count = batch.count(lambda example: len(targets[example.row]))
        return text_loss(self.backbone, prompts, [targets[example.row] for example in batch.examples], count)

    def answer(self, questions: list[Ids]) -> list[Answer]:
        return self.write_freely(self.backbone.read_prompts([q + self.separator for q in questions]), stops=2)
