"""SIM-CoT (Wei et al., arXiv 2509.20317), in its variant built on CODI.

PMPS matches latents and CoT tokens softly, through a small head. SIM-CoT ties latent j to
step j, and checks it with a second, fully trained language model that must write the step
from that latent alone:

    decoder:  z_j  step_j <eos>          L = CODI's loss + L_step

So it needs step boundaries, and latents beyond the last step get no supervision.
The decoder takes no part in inference.
"""

import dataclasses
from array import array
from collections import Counter

import torch

from backbone import Backbone
from config import Settings
from data import Batch, Example, Ids, Terms, pad
from loading import load_backbone
from model import PMPS


class SimCoT(PMPS):
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        self.decoder = load_backbone(dataclasses.replace(settings, lora_rank=0))

    def slots(self, example: Example) -> list[Ids]:
        """The decoder's targets: the teacher's steps, one per slot, with any surplus joined into the last."""
        steps, last = example.steps[:-1], self.settings.latents  # there are Nl + 1 slots
        if len(steps) > last:
            steps = [*steps[:last], sum(steps[last:], array("i"))]
        return [step + array("i", [self.backbone.text.eos]) for step in steps]

    def loss(self, batch: Batch, progress: float) -> Terms:
        thoughts = self.think([example.question for example in batch.examples])
        terms, student = self.objective(batch, thoughts, progress)
        # The extra slot is the latent that would follow z_Nl. It is decoded but never fed back.
        latents = torch.cat([thoughts.latents, self.projection(student.states[:, :1])], dim=1)  # (B, Nl + 1, D)

        # L_step is the mean, over the slots in use, of each slot's mean over its tokens.
        tokens: Counter[int] = Counter()
        for example in batch.whole:
            tokens.update(dict(enumerate(map(len, self.slots(example)))))
        per_example = [self.slots(example) for example in batch.examples]
        targets = [target for slots in per_example for target in slots]
        step_loss = latents.new_zeros((), dtype=terms["loss"].dtype)
        if targets:  # all slots of all examples share one pass
            used = torch.arange(latents.shape[1]) < torch.tensor(list(map(len, per_example)))[:, None]  # (B, Nl + 1)
            ids, mask = pad(targets)  # (pairs, T)
            inputs = torch.cat([self.backbone.pick(latents, used)[:, None], self.backbone.embed(ids[:, :-1])], dim=1)
            losses = self.decoder.cross_entropy(self.decoder(inputs, mask).states, ids, mask)  # (tokens,)
            divisor = torch.tensor([len(tokens) * tokens[j] for slots in per_example for j in range(len(slots))])
            step_loss = (losses / self.backbone.send(divisor[:, None].expand_as(mask)[mask])).sum()
        return terms | {"loss": terms["loss"] + step_loss, "ce_steps": step_loss}
