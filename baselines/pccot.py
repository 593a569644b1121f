"""PCCoT, parallel continuous chain of thought (Wu et al., arXiv 2506.18582).

PMPS makes its latents one after another, a pass each. PCCoT updates all of them at once,
a few times over (Jacobi iteration), so 24 latents cost fewer passes than PMPS's 6:

    pass 0:       question <bot> [placeholder] .. [placeholder]
    pass 1 to T:  slot 1 reads h_0, and slot j what slot j - 1 gave in the pass before

After pass t the first t slots are exactly the sequential ones. The losses are CODI's, with
no projection and no distillation of the embedding level. --proto-weight adds PMPS's process
loss on the states of the last pass, a combination that neither paper tries.
"""

import torch
from torch import Tensor

from backbone import Backbone, Output
from config import Settings
from data import Batch, Ids
from model import PMPS, Thoughts


class PCCoT(PMPS):
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        self.placeholder = backbone.new_embedding()

    def think(self, questions: list[Ids]) -> Thoughts:
        question, opened = self.backbone.read(questions, then=self.bot)
        latents = self.placeholder.expand(len(questions), self.settings.latents, -1)  # (B, Nl, D)
        for _ in range(self.settings.iterations):
            # Each pass starts again from <bot>'s cache: the slots' old keys and values are dropped.
            states = self.backbone(latents, cache=opened.cache).states  # (B, Nl, D)
            latents = self.projection(torch.cat([opened.states, states[:, :-1]], dim=1))  # (B, Nl, D)
        return Thoughts(question, latents[:, :0], latents, latents, opened.cache)  # pass T is shared with the answer

    def distillation(self, batch: Batch, student: Output, teacher: Output) -> Tensor:
        student, teacher = (output._replace(levels=output.levels[1:]) for output in (student, teacher))
        return super().distillation(batch, student, teacher)
