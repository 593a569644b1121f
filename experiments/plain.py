"""The yardstick for speed.py: PMPS's loss as one would first write it.

It is batched and padded, and uses transformers' own attention, cache and full logits. Teacher
and student each encode the question. A test holds its loss equal to the product's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbone import Output
from data import Batch, Terms, pad
from model import PMPS, Thoughts


class PlainStep(nn.Module):
    """Wraps a PMPS whose language model has its stock attention."""

    def __init__(self, model: PMPS) -> None:
        super().__init__()
        self.model = model

    def run(self, inputs: Tensor, mask: Tensor, cache: object = None) -> tuple[Tensor, Tensor, object]:
        """Logits (B, L, V), states (levels, B, L, D) and the cache. `mask` covers the cache too."""
        mask = mask.to(inputs.device)
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
        options = {"attention_mask": mask, "position_ids": positions, "cache": cache, "output_hidden_states": True}
        output = self.model.backbone.lm(inputs_embeds=inputs, use_cache=True, **options)
        return output.logits, torch.stack(output.hidden_states), output.cache

    def loss(self, batch: Batch, progress: float) -> Terms:
        model, examples, size = self.model, batch.examples, len(batch.examples)
        embed, send = model.backbone.embed, model.backbone.send
        question, question_mask = pad([e.question for e in examples], left=True)

        def finish(prefix: Tensor, mask: Tensor, cache: object, chain: bool) -> tuple[Tensor, Output]:
            ids, real = pad([e.cot + e.answer if chain else e.answer for e in examples])
            logits, levels, _ = self.run(torch.cat([prefix, embed(ids)], dim=1), torch.cat([mask, real], dim=1), cache)
            labels = send(F.pad(ids.masked_fill(~real, -100), (prefix.shape[1] - 1, 1), value=-100))
            ce = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
            levels = levels[:, :, prefix.shape[1] :]
            anchors = levels[:, torch.arange(size), [chain * len(e.cot) + e.anchor for e in examples]]
            return ce / batch.count(lambda e: chain * len(e.cot) + len(e.answer)), Output(levels[-1], cache, anchors)  # type: ignore[arg-type]

        inputs, mask, cache = torch.cat([embed(question), model.bot.expand(size, 1, -1)], dim=1), question_mask, None
        states = []
        for _ in range(model.settings.latents + 1):
            mask = F.pad(mask, (0, 1), value=True)
            _, levels, cache = self.run(inputs, mask, cache)
            states.append(levels[-1, :, -1:])
            inputs = model.projection(states[-1])
        ce_student, student = finish(model.eot.expand(size, 1, -1), F.pad(mask, (0, 1), value=True), cache, False)
        ce_teacher, teacher = finish(embed(question), question_mask, None, True)

        latent_states = torch.cat(states[1:], dim=1)
        thoughts = Thoughts(teacher, latent_states, latent_states, latent_states[:, :0], teacher.cache)
        distill, proto = (
            model.distillation(batch, student, teacher),
            model.process_terms(batch, thoughts, student, teacher, progress),
        )
        s = model.settings
        return {"loss": ce_student + ce_teacher + s.distill_weight * distill + s.proto_weight * proto["proto"]}
