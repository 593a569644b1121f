"""Teacher, student and the total loss: Eq. 1 and 10 in Sections 3.1 and 3.4 of the paper.

One language model plays two roles. The teacher writes its reasoning out. The student
thinks in Nl vectors instead, each made from the hidden state before it:

    teacher:  question  step_1 .. step_(m-1)       The answer is: 18 <eos>
    student:  question  <bot> z_1 .. z_Nl <eot>    The answer is: 18 <eos>
                                                                ^ anchor

Both learn to give the answer, and at the anchor the student's hidden states imitate
the teacher's. That much is CODI. PMPS adds the process loss, which ties the student's
latents to the teacher's chain of thought (CoT). Only the student runs at inference.

    model = PMPS(load_backbone(settings), settings)
    model.loss(batch, progress=0.5)["loss"].backward()
    model.generate(["Ann has 3 bags of 6 eggs. How many eggs has she?"])

Shapes: B examples, Nl latents, Nc CoT positions, D hidden size, K prototypes.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablation import cosine_prediction_loss
from attention import Cache
from backbone import Backbone, Output
from config import Settings
from data import Batch, Ids, Terms, add_terms, pad
from decoding import Answer, answer_after
from diagnostics import prototype_health
from prototypes import PrototypeHead, cross_prediction_loss
from psa import annealed_alpha, positional_bias
from sinkhorn import sinkhorn


class Thoughts(NamedTuple):
    """What the student has once it has thought about a question."""

    question: Output  # the pass over the question alone, which the teacher continues too
    states: Tensor  # h_1 .., the states at the latents that are in the cache, (B, Nl - n, D)
    latents: Tensor  # z_1 .. z_Nl, (B, Nl, D)
    unread: Tensor  # the latents that are not in the cache yet, (B, n, D)
    cache: Cache


class PMPS(nn.Module):
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__()
        self.backbone, self.settings = backbone, settings
        size = backbone.hidden_size

        # <bot> and <eot> open and close the thought. CODI adds them to the vocabulary, random
        # and frozen. Ours are two trained vectors, so the vocabulary stays as it is.
        self.bot = backbone.new_embedding()  # (D,)
        self.eot = backbone.new_embedding()  # (D,)

        # Turns a last-layer state into something that the first layer can read.
        self.projection: nn.Module = nn.Identity()
        if settings.projection:
            self.projection = nn.Sequential(nn.Linear(size, size), nn.GELU(), nn.Linear(size, size), nn.LayerNorm(size))
        if settings.proto_weight > 0:  # with λ = 0 this class is CODI
            self.head = PrototypeHead(size, settings.latents * settings.prototypes_per_latent, settings.prototype_dim)

    def think(self, questions: list[Ids]) -> Thoughts:
        """The latent loop. Nothing is detached: gradients flow back through every step."""
        question, step = self.backbone.read(questions, then=self.bot)
        states = [step.states]  # h_0, the state at <bot>: (B, 1, D)
        latents = [self.projection(step.states)]  # z_1: (B, 1, D)
        for _ in range(self.settings.latents - 1):
            step = self.backbone(latents[-1], cache=step.cache)  # feed z_i where a token would go
            states.append(step.states)  # h_i
            latents.append(self.projection(step.states))  # z_(i+1)
        # No latent is made from z_Nl, so it can wait and share a pass with the answer.
        read = torch.cat(states, dim=1)[:, 1:]
        return Thoughts(question, read, torch.cat(latents, dim=1), latents[-1], step.cache)

    def closing(self, thoughts: Thoughts) -> Tensor:
        """What the student reads just before its answer: z_Nl and <eot>, (B, 2, D)."""
        return torch.cat([thoughts.unread, self.eot.expand(len(thoughts.unread), 1, -1)], dim=1)

    def latent_states(self, thoughts: Thoughts, closed: Output) -> Tensor:
        """h_1 .. h_Nl, (B, Nl, D). `closed` is a pass that began with `closing`."""
        return torch.cat([thoughts.states, closed.states[:, : thoughts.unread.shape[1]]], dim=1)

    def student(self, batch: Batch, thoughts: Thoughts) -> tuple[Tensor, Output]:
        """The student's cross-entropy on the answer, and the pass that gave it."""
        total, output = self.backbone.predict(
            [example.answer for example in batch.examples],
            after=self.closing(thoughts),
            cache=thoughts.cache,
            anchors=[example.anchor for example in batch.examples],
        )
        # Every term is divided by a count over the whole optimiser batch, so micro-batches
        # simply add up. (CODI averages their means, which lets their size change the loss.)
        return total / batch.count(lambda example: len(example.answer)), output

    def teacher(self, batch: Batch, thoughts: Thoughts) -> tuple[Tensor, Output]:
        """The teacher's cross-entropy on the chain and the answer, and the pass that gave it."""
        # `cot` lacks the last step. With it the teacher would just copy the answer, and its
        # state at the anchor would hold no reasoning worth imitating.
        total, output = self.backbone.predict(
            [example.cot + example.answer for example in batch.examples],
            after=thoughts.question,  # CODI encodes the question three times; once is enough
            anchors=[len(example.cot) + example.anchor for example in batch.examples],
        )
        return total / batch.count(lambda example: len(example.cot) + len(example.answer)), output

    def distillation(self, batch: Batch, student: Output, teacher: Output) -> Tensor:
        """L_dist: at the anchor, each level of the student imitates that level of the teacher."""
        target = teacher.levels.detach()  # (levels, B, D): the embeddings, then every layer
        error = F.smooth_l1_loss(student.levels, target, reduction="none").mean(dim=2)  # (levels, B)
        # Deep layers hold far larger numbers than shallow ones. Dividing by the teacher's
        # spread, one scalar per level and group, gives each level an equal say.
        scaled = [error[:, group] / target[:, group].std(dim=(1, 2))[:, None] for group in batch.groups]
        return torch.cat(scaled, dim=1).mean(dim=0).sum() / len(batch.whole)

    def process_loss(self, latent_states: Tensor, cot_states: Tensor, cot_mask: Tensor, alpha: float) -> tuple:
        """Eq. 2 to 8 for one group: L_c2l, L_l2c and some figures for the log."""
        s = self.settings
        bias = positional_bias(cot_mask, s.latents, alpha)  # Eq. 8: (B, Nc, Nl)
        if not s.prototypes:
            vectors = self.head.project(latent_states, cot_states, cot_mask)
            return *cosine_prediction_loss(*vectors, cot_mask, bias, s.match_temperature), {}

        latent_scores, cot_scores = self.head(latent_states, cot_states, cot_mask)  # Eq. 2: (B, Nl, K), (B, Nc, K)
        latent_codes = sinkhorn(latent_scores, None, s.epsilon, s.sinkhorn_iterations)  # Eq. 3: (B, Nl, K)
        cot_codes = sinkhorn(cot_scores, cot_mask, s.epsilon, s.sinkhorn_iterations)  # Eq. 3: (B, Nc, K)
        c2l, l2c = cross_prediction_loss(  # Eq. 4 to 7
            latent_scores, cot_scores, latent_codes, cot_codes, cot_mask, bias, s.match_temperature, s.temperature
        )
        return c2l, l2c, prototype_health(latent_scores, cot_scores, latent_codes, cot_mask)

    def process_states(self, batch: Batch, thoughts: Thoughts, student: Output, teacher: Output) -> tuple[Tensor, ...]:
        """H_l (B, Nl, D), H_c (B, Nc, D) and the mask of H_c (B, Nc)."""
        # Ours: H_l is h_1 .. h_Nl, the last layer at the latents, just as H_c is the last layer at
        # the CoT tokens. No other reading gives the cosines that Section 4.4 reports for CODI.
        latent_states = thoughts.latents if self.settings.after_projection else self.latent_states(thoughts, student)
        cot_mask = self.backbone.send(pad([example.cot for example in batch.examples]).mask)
        cot_states = teacher.states[:, : cot_mask.shape[1]]
        # Ours: H_c keeps its gradient, or L_l2c would never reach the language model.
        return latent_states, cot_states.detach() if self.settings.detach_teacher else cot_states, cot_mask

    def process_terms(
        self, batch: Batch, thoughts: Thoughts, student: Output, teacher: Output, progress: float
    ) -> Terms:
        """L_proto and its parts, a group at a time."""
        s = self.settings
        alpha = annealed_alpha(progress, 1, s.alpha_max) if s.psa else 0.0  # Eq. 9
        latent_states, cot_states, cot_mask = self.process_states(batch, thoughts, student, teacher)
        with_chain = batch.count(lambda example: len(example.cot) > 0)

        # Sinkhorn and BatchNorm pool several examples, so who is pooled is part of the loss.
        # Ours: random groups of 32, the paper's batch of 256 spread over its 8 GPUs.
        terms: Terms = {}
        for group in batch.groups:
            c2l, l2c, health = self.process_loss(latent_states[group], cot_states[group], cot_mask[group], alpha)
            proto = (s.c2l * c2l + s.l2c * l2c) / 2  # an ablation switches one off and keeps the half
            examples = batch.examples[group]
            share = sum(len(example.cot) > 0 for example in examples) / with_chain
            add_terms(terms, {"proto": proto, "c2l": c2l, "l2c": l2c}, share)
            add_terms(terms, {"alpha": alpha, **health}, len(examples) / len(batch.whole))
        return terms

    def objective(self, batch: Batch, thoughts: Thoughts, progress: float) -> tuple[Terms, Output]:
        """Eq. 1 and 10: every term by name, and the student's last pass."""
        ce_student, student = self.student(batch, thoughts)
        ce_teacher, teacher = self.teacher(batch, thoughts)
        distill = self.distillation(batch, student, teacher)
        terms: Terms = {"ce_student": ce_student, "ce_teacher": ce_teacher, "distill": distill}

        loss = ce_student + self.settings.teacher_weight * ce_teacher + self.settings.distill_weight * distill  # Eq. 1
        if self.settings.proto_weight > 0:
            terms |= self.process_terms(batch, thoughts, student, teacher, progress)
            loss = loss + self.settings.proto_weight * terms["proto"]  # Eq. 10
        return {"loss": loss, **terms}, student

    def loss(self, batch: Batch, progress: float) -> Terms:
        """This micro-batch's share of each term. `progress` is t / T, from 0 to 1."""
        thoughts = self.think([example.question for example in batch.examples])
        return self.objective(batch, thoughts, progress)[0]

    @torch.no_grad()
    def generate(self, questions: list[str]) -> list[Answer]:
        """Inference: think, then answer greedily. No teacher, no prototypes."""
        thoughts = self.think(self.backbone.text.questions(questions))
        return answer_after(self.backbone, self.closing(thoughts), thoughts.cache, self.settings, self.settings.latents)
