"""model.py's PMPS as train.py runs it: with the ablations, two figures for the log, and all groups at once."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pmps.data.batches import MicroBatch
from pmps.data.tokens import Example
from pmps.engine.backbone import PackedBackbone
from pmps.engine.reasoner import LatentReasoner
from pmps.model import PMPS, Assignment, Batch, Counts, Role, Terms, Thoughts, pad_batch
from pmps.prototypes import matching
from pmps.psa import annealed_alpha, positional_bias


class Ablation(NamedTuple):
    """The paper's Table 5, then two other readings of its text. The defaults are the method itself."""

    c2l: bool = True
    l2c: bool = True
    psa: bool = True
    prototypes: bool = True
    after_projection: bool = False
    detach_teacher: bool = False


class PackedPMPS(PMPS, LatentReasoner):
    backbone: PackedBackbone

    def __init__(self, backbone: PackedBackbone, **settings: Any) -> None:
        """The keywords are PMPS's and Ablation's."""
        ablation = Ablation(**{name: settings.pop(name) for name in Ablation._fields if name in settings})
        super().__init__(backbone, **settings)
        self.ablation = ablation

    def tensors(self, batch: MicroBatch) -> dict[str, Tensor]:
        """All that the loss depends on, on the host. Even the numbers are tensors, so that a graph can be replayed."""
        counts = Counts(
            examples=torch.tensor(len(batch.whole)),
            chains=torch.tensor(batch.count(lambda example: example.cot_length > 0)),
            student_targets=torch.tensor(batch.count(lambda example: len(example.answer))),
            teacher_targets=torch.tensor(batch.count(lambda example: example.cot_length + len(example.answer))),
        )
        alpha = annealed_alpha(batch.progress, 1, self.alpha_max) if self.ablation.psa else 0.0
        return pad_examples(batch.examples)._asdict() | counts._asdict() | {"alpha": torch.tensor(alpha)}

    def loss(self, batch: MicroBatch) -> Terms:
        return self.loss_and_latents(batch)[0]

    def loss_and_latents(self, batch: MicroBatch) -> tuple[Terms, Tensor, Tensor]:
        """The terms, with z_1 .. z_Nl and H_l for a method that adds a loss of its own."""
        tensors = batch.tensors or self.tensors(batch)
        padded = Batch(*(tensors[name] for name in Batch._fields))
        counts = Counts(*(tensors[name] for name in Counts._fields))
        thoughts, student, teacher = self.roles(padded)
        terms = self.objective(padded, student, teacher, tensors["alpha"], batch.group_size, counts)
        if self.proto_weight:
            share = self.backbone.send(len(batch.examples) / counts.examples)  # so that micro-batches add up
            terms |= {"alpha": tensors["alpha"] * share, "ln_k": math.log(len(self.head.prototypes)) * share}
        return terms, thoughts.latents, student.process_states

    def roles(self, batch: Batch) -> tuple[Thoughts, Role, Role]:
        thoughts, student, teacher = super().roles(batch)
        if self.ablation.after_projection and self.proto_weight:
            student = student._replace(process_states=thoughts.latents)
        if self.ablation.detach_teacher:
            teacher = teacher._replace(process_states=teacher.process_states.detach())
        return thoughts, student, teacher

    def assign(self, latent_states: Tensor, cot_states: Tensor, cot_mask: Tensor) -> Assignment:
        if self.ablation.prototypes:
            return super().assign(latent_states, cot_states, cot_mask)
        vectors = self.head.project(latent_states, cot_states, cot_mask)
        return Assignment(*vectors, *vectors)  # the unit vectors of Eq. 2 stand in for scores and codes

    def process_loss(self, assignment: Assignment, cot_mask: Tensor, alpha: float | Tensor) -> Terms:
        if self.ablation.prototypes:
            terms = super().process_loss(assignment, cot_mask, alpha) | prototype_health(assignment, cot_mask)
        else:
            bias = positional_bias(cot_mask, self.latents, alpha)
            terms = cosine_prediction_loss(assignment, cot_mask, bias, self.match_temperature)
        if not (self.ablation.prototypes and self.ablation.c2l and self.ablation.l2c):
            # Our choice: a direction that is left on keeps its factor of 1/2.
            terms["proto"] = (self.ablation.c2l * terms["c2l"] + self.ablation.l2c * terms["l2c"]) / 2
        return terms

    def sum_over_groups(self, function: Callable[..., Terms], group_size: int, *tensors: Tensor) -> Terms:
        """On a GPU, eight groups in one call take about as long as one."""
        tensors = tuple(map(self.backbone.send, tensors))
        if len(tensors[0]) % group_size or len(tensors[0]) <= 2 * group_size:
            return super().sum_over_groups(function, group_size, *tensors)
        by_group = torch.vmap(function)(*(tensor.unflatten(0, (-1, group_size)) for tensor in tensors))
        return {name: values.sum() for name, values in by_group.items()}


def pad_examples(examples: list[Example]) -> Batch:
    questions, cots, answers, anchors = zip(*((e.question, e.cot, e.answer, e.anchor) for e in examples), strict=True)
    return pad_batch(questions, cots, answers, anchors)


def cosine_prediction_loss(assignment: Assignment, cot_mask: Tensor, bias: Tensor, match_temperature: float) -> Terms:
    """The "without prototypes" row of Table 5, for which the paper gives a matching by cosine but no loss.

    Our choice: keep g, the prior and both softmaxes, and pull each vector towards the mixture of its partners.
    """
    latent_vectors, cot_vectors = assignment.latent_scores, assignment.cot_scores  # (B, Nl, d), (B, Nc, d)
    cot_to_latent, latent_to_cot = matching(latent_vectors, cot_vectors, cot_mask, bias, match_temperature)
    with torch.autocast(cot_mask.device.type, enabled=False):  # the gradient at padding would overflow float16
        c2l = 1 - F.cosine_similarity(cot_vectors, cot_to_latent @ latent_vectors, dim=-1)  # (B, Nc)
        l2c = 1 - F.cosine_similarity(latent_vectors, latent_to_cot @ cot_vectors, dim=-1)  # (B, Nl)
    length = cot_mask.sum(dim=1)  # (B,)
    weight = (length > 0) / (length > 0).sum().clamp(min=1)  # (B,): the mean over examples with a chain
    c2l = (c2l * cot_mask).sum(dim=1) / length.clamp(min=1)  # (B,)
    return {"c2l": (c2l * weight).sum(), "l2c": (l2c.mean(dim=1) * weight).sum()}


@torch.no_grad()
def prototype_health(assignment: Assignment, cot_mask: Tensor) -> Terms:
    """Whether one group uses the prototypes. See docs/analysis.md."""
    # Usage is read from the scores: Sinkhorn would spread even a collapsed model's codes.
    scores = torch.cat([assignment.latent_scores, assignment.cot_scores], dim=1)  # (B, Nl + Nc, K)
    real = F.pad(cot_mask, (assignment.latent_scores.shape[1], 0), value=True)[..., None]  # (B, Nl + Nc, 1)
    nearest = (scores == scores.amax(dim=-1, keepdim=True)) & real  # (B, Nl + Nc, K)
    return {
        "prototype_usage": nearest.flatten(0, 1).any(dim=0).float().mean(),
        "code_entropy": torch.special.entr(assignment.latent_codes).sum(dim=-1).mean(),
    }
