"""SIM-CoT (Wei et al., arXiv 2509.20317), in its variant built on CODI.

PMPS matches latents and CoT tokens softly, through a small head. SIM-CoT ties latent j to
step j, and checks it with a second, fully trained language model that must write the step
from that latent alone:

    decoder:  z_j  step_j <eos>          L = CODI's loss + L_step

So it needs step boundaries, and latents beyond the last step get no supervision.
The decoder takes no part in inference.
"""

from array import array
from collections import Counter
from typing import Any

import torch

from pmps.data.batches import MicroBatch
from pmps.data.tokens import Example, Ids
from pmps.engine.backbone import PackedBackbone
from pmps.engine.objective import PackedPMPS
from pmps.model import Terms, pad


class SimCoT(PackedPMPS):
    def __init__(self, backbone: PackedBackbone, decoder: PackedBackbone, **settings: Any) -> None:
        super().__init__(backbone, **settings)
        self.decoder = decoder

    def slots(self, example: Example) -> list[Ids]:
        """The decoder's targets: the teacher's steps, one per slot, with any surplus joined into the last."""
        steps, last = example.steps[: len(example.problem.cot_steps)], self.latents  # there are Nl + 1 slots
        if len(steps) > last:
            steps = [*steps[:last], sum(steps[last:], array("i"))]
        return [step + array("i", [self.backbone.text.eos]) for step in steps]

    def loss(self, batch: MicroBatch) -> Terms:
        terms, latents, states = self.loss_and_latents(batch)
        # The extra slot is the latent that would follow z_Nl. It is decoded but never fed back.
        latents = torch.cat([latents, self.projection(states[:, -1:])], dim=1)  # (B, Nl + 1, D)

        # L_step is the mean, over the slots in use, of each slot's mean over its tokens.
        tokens: Counter[int] = Counter()
        for example in batch.whole:
            tokens.update(dict(enumerate(map(len, self.slots(example)))))
        per_example = [self.slots(example) for example in batch.examples]
        targets = [target for slots in per_example for target in slots]
        step_loss = terms["loss"].new_zeros(())
        if targets:  # all slots of all examples share one pass
            used = torch.arange(latents.shape[1]) < torch.tensor(list(map(len, per_example)))[:, None]  # (B, Nl + 1)
            ids, mask = pad(targets)  # (pairs, T)
            inputs = torch.cat([self.backbone.pick(latents, used)[:, None], self.backbone.embed(ids[:, :-1])], dim=1)
            losses = self.decoder.score(self.decoder.read(inputs, mask).levels[-1], ids, mask)  # (pairs, T)
            divisor = torch.tensor([len(tokens) * tokens[j] for slots in per_example for j in range(len(slots))])
            step_loss = (losses.sum(dim=1) / self.backbone.send(divisor)).sum()
        return terms | {"loss": terms["loss"] + step_loss, "ce_steps": step_loss}
