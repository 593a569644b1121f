"""PCCoT, parallel continuous chain of thought (Wu et al., arXiv 2506.18582).

PMPS makes its latents one after another, a pass each. PCCoT updates all of them at once,
a few times over (Jacobi iteration), so 24 latents cost fewer passes than PMPS's 6:

    pass 0:       question <bot> [placeholder] .. [placeholder]
    pass 1 to T:  slot 1 reads h_0, and slot j what slot j - 1 gave in the pass before

After pass t the first t slots are exactly the sequential ones. The losses are CODI's, with
no projection and no distillation of the embedding level. --proto-weight adds PMPS's process
loss on the states of the last pass, a combination that neither paper tries.
"""

from typing import Any

import torch
from torch import Tensor

from pmps.engine.backbone import PackedBackbone
from pmps.engine.objective import PackedPMPS
from pmps.model import Output, Terms, Thoughts


class PCCoT(PackedPMPS):
    def __init__(self, backbone: PackedBackbone, iterations: int, **settings: Any) -> None:
        super().__init__(backbone, **settings)
        self.iterations = iterations
        self.placeholder = backbone.new_embedding()

    def think(self, question: Output) -> Thoughts:
        last_token, first_state = question.levels[-1][:, -2:].split(1, dim=1)  # each (B, 1, D); the second is h_0
        latents = self.placeholder.expand(len(first_state), self.latents, -1)  # (B, Nl, D)
        for _ in range(self.iterations):
            # Each pass starts again from <bot>: the slots' old keys and values are dropped.
            states = self.backbone.read(latents, past=question.past).levels[-1]  # (B, Nl, D)
            latents = self.projection(torch.cat([first_state, states[:, :-1]], dim=1))  # (B, Nl, D)
        # None of these latents has been read yet: pass T is shared with the answer.
        return Thoughts(last_token, question.past.without_last(), latents, [], question.past)

    def distillation(self, student: Tensor, teacher: Tensor) -> Terms:
        return super().distillation(student[:, 1:], teacher[:, 1:])
