"""Teacher, student and the total loss: Eq. 1 and 10 in Sections 3.1 and 3.4 of the paper.

One language model plays two roles. The teacher writes its chain of thought (CoT) out.
The student thinks in Nl vectors instead, the latents z_i, each made from the hidden state
before it. The markers <bot> and <eot> stand for the beginning and the end of thought.

    teacher:  question  step_1 .. step_(m-1)       The answer is: 18 <eos>
    student:  question  <bot> z_1 .. z_Nl <eot>    The answer is: 18 <eos>
                                                                ^ anchor

Both learn to give the answer, and at the anchor the student's hidden states imitate
the teacher's. That much is CODI (Shen et al., arXiv 2502.21074). PMPS adds the process
loss, which ties the student's latents to the teacher's CoT. Only the student runs at inference.

    model = PMPS(lm, latents=6)  # any causal transformers model, with or without peft
    model(**collate(rows, tokenizer), progress=0.5)["loss"].backward()
    model.eval().generate(["Ann has 3 bags of 6 eggs. How many eggs has she?"], tokenizer)

Shapes: B examples, Q question tokens, A answer tokens, T tokens of CoT and answer together,
Nl latents, Nc CoT positions, D hidden size, K prototypes. "Our choice" marks a place
where the paper is silent. Copy this file with sinkhorn.py, prototypes.py and psa.py.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

if __package__:  # the four files sit in a package
    from .prototypes import PrototypeHead, cross_prediction_loss
    from .psa import annealed_alpha, positional_bias
    from .sinkhorn import sinkhorn
else:
    from prototypes import PrototypeHead, cross_prediction_loss  # type: ignore[no-redef]
    from psa import annealed_alpha, positional_bias  # type: ignore[no-redef]
    from sinkhorn import sinkhorn  # type: ignore[no-redef]

ANSWER_PROMPT = "The answer is:"
Rows = Sequence[Sequence[int]]  # one row of token ids per example
Terms = dict[str, Tensor]  # scalars by name

# ---------------------------------------------------------------- From text to tensors


class Batch(NamedTuple):
    """The tensors that `collate` makes. A mask is True at real tokens."""

    question_ids: Tensor  # (B, Q), padded on the left so that all questions end in one column
    question_mask: Tensor  # (B, Q)
    answer_ids: Tensor  # (B, A): "The answer is: 18" and eos, which the student must write
    answer_mask: Tensor  # (B, A)
    teacher_ids: Tensor  # (B, T): the CoT and then the same answer, which the teacher must write
    teacher_mask: Tensor  # (B, T)
    cot_mask: Tensor  # (B, T): the CoT's part of teacher_mask
    anchors: Tensor  # (B,): where in answer_ids the anchor is


def collate(rows: Sequence[Mapping[str, str]], tokenizer: transformers.PreTrainedTokenizerBase) -> dict[str, Tensor]:
    """Rows of {"question", "cot", "answer"} text become the arguments of `PMPS.forward`.

    Leave the last step, which states the answer, out of `cot`. A teacher that has read it
    only copies the answer, and its state at the anchor holds no reasoning worth imitating.
    """
    questions = [encode(row["question"], tokenizer, opening=True) for row in rows]
    cots = [encode(row["cot"], tokenizer) for row in rows]
    answers, anchors = zip(*(encode_answer(row["answer"], tokenizer) for row in rows), strict=True)
    return pad_batch(questions, cots, answers, anchors)._asdict()


def encode(text: str, tokenizer: transformers.PreTrainedTokenizerBase, opening: bool = False) -> list[int]:
    """Only text that opens a sequence gets the tokenizer's start token. "<eos>" in the text stays text."""
    return tokenizer(text, add_special_tokens=opening, split_special_tokens=True)["input_ids"]


def encode_answer(answer: str, tokenizer: transformers.PreTrainedTokenizerBase) -> tuple[list[int], int]:
    """The tokens of "The answer is: 18" and eos, and the index of the anchor among them."""
    text = f"{ANSWER_PROMPT} {answer}"
    tokens = tokenizer(text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True)
    # The anchor is the token that must predict the answer's first character. That is the colon
    # for GPT-2, but a lone space for Llama and Qwen, so we look at where each token ends.
    first = next(i for i, (_, end) in enumerate(tokens["offset_mapping"]) if end > len(ANSWER_PROMPT) + 1)
    return [*tokens["input_ids"], tokenizer.eos_token_id], first - 1


def pad_batch(questions: Rows, cots: Rows, answers: Rows, anchors: Sequence[int]) -> Batch:
    teacher_ids, teacher_mask = pad([[*cot, *answer] for cot, answer in zip(cots, answers, strict=True)])
    cot_mask = torch.arange(teacher_ids.shape[1]) < torch.tensor([len(cot) for cot in cots])[:, None]  # (B, T)
    return Batch(*pad(questions, left=True), *pad(answers), teacher_ids, teacher_mask, cot_mask, torch.tensor(anchors))


def pad(rows: Rows, left: bool = False) -> tuple[Tensor, Tensor]:
    """Ids and mask, each (B, L). The mask comes from the lengths, so eos is never taken for padding."""
    lengths = [len(row) for row in rows]
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]  # (B, L)
    if left:
        mask = mask.flip(1)
    tokens = torch.tensor([token for row in rows for token in row], dtype=torch.long)
    return torch.zeros_like(mask, dtype=torch.long).masked_scatter(mask, tokens), mask


# ---------------------------------------------------------------- The language model


@dataclass
class Past:
    """Everything read so far. It is never changed, so teacher and student can both continue from one."""

    keys_values: list  # attention's cache
    mask: Tensor  # (B, columns)

    def without_last(self) -> Past:
        """As if the last column had never been read."""
        return replace(self, mask=F.pad(self.mask[:, :-1], (0, 1), value=False))


class Output(NamedTuple):
    """One pass. A *level* is the embeddings or one layer's output, so GPT-2's 12 layers give 13 levels."""

    levels: Sequence[Tensor]  # each (B, L, D)
    at_anchor: Tensor  # (B, levels, D); empty unless anchors were given
    past: Past


class Backbone(nn.Module):
    """All that PMPS asks of a language model: `read` some vectors, and `score` some targets.

    This version calls the stock model. train.py swaps in a subclass that skips the padding.
    """

    def __init__(self, lm: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.lm = lm
        self.hidden_size: int = self.table.shape[1]
        self.embedding_std = float(self.table.detach()[:20_000].float().std())
        self.register_state_dict_post_hook(untie_weights)

    @property
    def table(self) -> Tensor:
        """The input embeddings, (vocabulary, D)."""
        return self.lm.get_input_embeddings().weight

    def new_embedding(self) -> nn.Parameter:
        """A trainable vector, (D,), of about the size of a token's."""
        return nn.Parameter(torch.randn(self.hidden_size, device=self.table.device) * self.embedding_std)

    def embed(self, ids: Tensor) -> Tensor:
        return widen(self.lm.get_input_embeddings()(ids.to(self.table.device)))  # (..., D)

    def read(
        self, inputs: Tensor, mask: Tensor | None = None, past: Past | None = None, anchors: Tensor | None = None
    ) -> Output:
        """Read the vectors `inputs` (B, L, D) after `past`. `anchors` (B,) names one column of each row."""
        mask = torch.ones_like(inputs[:, :, 0], dtype=torch.bool) if mask is None else mask.to(inputs.device)
        whole = mask if past is None else torch.cat([past.mask, mask], dim=1)  # (B, columns)
        # Padding takes up no position, so that a question's answer does not depend on its batch.
        positions = (whole.cumsum(dim=1) - 1).clamp(min=0)[:, -mask.shape[1] :]  # (B, L)
        cache = transformers.DynamicCache(None if past is None else past.keys_values)  # a new one: it will grow
        hidden_states = self.lm.get_decoder()(
            inputs_embeds=inputs.to(self.table.dtype),
            attention_mask=whole,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            output_hidden_states=True,
        ).hidden_states
        if cache.get_seq_length() != whole.shape[1]:  # the latents would never see the question
            raise ValueError("the language model did not fill its cache: switch gradient checkpointing off")

        levels = [widen(level) for level in hidden_states]  # each (B, L, D)
        at_anchor = torch.empty(0)
        if anchors is not None:
            at_anchor = torch.stack([level[torch.arange(len(level)), anchors] for level in levels], dim=1)
        return Output(levels, at_anchor, Past([(layer.keys, layer.values) for layer in cache.layers], whole))

    def logits(self, states: Tensor) -> Tensor:
        logits = widen(self.lm.get_output_embeddings()(states.to(self.table.dtype)))  # (..., vocabulary)
        # A few families rescale their logits: Cohere, Granite and Gemma, in this order.
        config = self.lm.config.get_text_config()
        logits = logits * ((getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1))
        cap = getattr(config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits

    def score(self, states: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """The cross-entropy -log p(target | state) of each of `targets` (B, L), and 0 at padding."""
        logits = self.logits(states).flatten(0, 1)  # (B * L, vocabulary)
        return F.cross_entropy(logits, targets.flatten(), reduction="none").view_as(mask) * mask  # (B, L)


def widen(tensor: Tensor) -> Tensor:
    """To float32, unless it is already wider. The language model may be in bfloat16, but our own parts are not."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def untie_weights(backbone: Backbone, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """Many models use one matrix for input and output. safetensors, and so Trainer, will only save it as two."""
    names = [name for name in state if name.startswith(prefix) and state[name].data_ptr() == backbone.table.data_ptr()]
    for name in names[1:]:
        state[name] = state[name].clone()


# ---------------------------------------------------------------- The student: all that inference needs


class Thoughts(NamedTuple):
    """What the student has once it has thought about a question."""

    question_state: Tensor  # (B, 1, D): the state at the question's last token, where the teacher takes over
    question_past: Past  # the question alone
    latents: Tensor  # (B, Nl, D): z_1 .. z_Nl
    states: list[Tensor]  # h_1, h_2 and so on, each (B, 1, D): the states at the latents that have been read
    past: Past  # the question, <bot> and those latents


class Role(NamedTuple):
    """What the losses need from the student's last pass, or from the teacher's."""

    predictors: Tensor  # (B, A, D) or (B, T, D): the state in column j must predict target j
    at_anchor: Tensor  # (B, levels, D)
    process_states: Tensor  # the student's H_l (B, Nl, D), or the teacher's H_c (B, Nc, D)


class Student(nn.Module):
    """A language model that thinks in `latents` vectors before it answers."""

    # Our choice: the process loss acts on the last level. Read there, CODI's published latents have
    # the cosines that Section 4.4 reports for them. Set 6, say, to supervise GPT-2's middle layer.
    supervised_level = -1

    def __init__(self, lm: transformers.PreTrainedModel | Backbone, latents: int = 6, projection: bool = True) -> None:
        super().__init__()
        if latents < 1:
            raise ValueError(f"the student needs at least one latent, not {latents}")
        self.backbone = lm if isinstance(lm, Backbone) else Backbone(lm)
        self.latents = latents

        # CODI adds <bot> and <eot> to the vocabulary and freezes them. Ours are two trained
        # vectors, so the language model and its tokenizer stay as they are.
        self.bot = self.backbone.new_embedding()  # (D,)
        self.eot = self.backbone.new_embedding()  # (D,)

        # Turns a last-level state into something that the first layer can read.
        size = self.backbone.hidden_size
        layers = [nn.Linear(size, size), nn.GELU(), nn.Linear(size, size), nn.LayerNorm(size)] if projection else []
        self.projection = nn.Sequential(*layers).to(self.bot.device)

    def read_question(self, ids: Tensor, mask: Tensor) -> Output:
        """One pass over the question and <bot>. Its last column is h_0."""
        inputs = torch.cat([self.backbone.embed(ids), self.bot.expand(len(ids), 1, -1)], dim=1)  # (B, Q + 1, D)
        return self.backbone.read(inputs, F.pad(mask, (0, 1), value=True))

    def think(self, question: Output) -> Thoughts:
        """The latent loop. Nothing is detached: the gradient flows back through every step."""
        step, states = question, []
        latents = [self.projection(step.levels[-1][:, -1:])]  # z_1 = proj(h_0): (B, 1, D)
        for _ in range(self.latents - 1):
            step = self.backbone.read(latents[-1], past=step.past)  # feed z_i where a token's embedding would go
            states.append(step.levels[self.supervised_level])  # h_i: (B, 1, D)
            latents.append(self.projection(step.levels[-1]))  # z_(i+1) = proj(h_i): (B, 1, D)
        # No latent is made from z_Nl, so it needs no pass of its own: it is read along with the answer.
        last_token = question.levels[-1][:, -2:-1]  # (B, 1, D)
        return Thoughts(last_token, question.past.without_last(), torch.cat(latents, dim=1), states, step.past)

    def closing(self, thoughts: Thoughts) -> Tensor:
        """What the student has yet to read before it answers: z_Nl and <eot>, (B, 2, D)."""
        unread = thoughts.latents[:, len(thoughts.states) :]  # (B, 1, D)
        return torch.cat([unread, self.eot.expand(len(unread), 1, -1)], dim=1)

    def student(self, thoughts: Thoughts, ids: Tensor, mask: Tensor, anchors: Tensor | None = None) -> Role:
        """The student's pass over its true answer `ids` (B, A)."""
        closing = self.closing(thoughts)  # (B, n, D)
        n = closing.shape[1]
        # The token shift: <eot> predicts the first target, each target the next, and eos is never read.
        inputs = torch.cat([closing, self.backbone.embed(ids[:, :-1])], dim=1)  # (B, n + A - 1, D)
        real = F.pad(mask[:, 1:], (n, 0), value=True)  # (B, n + A - 1)
        output = self.backbone.read(inputs, real, thoughts.past, None if anchors is None else n + anchors)
        last_states = output.levels[self.supervised_level][:, : n - 1]  # h_Nl: (B, 1, D)
        latent_states = torch.cat([*thoughts.states, last_states], dim=1)  # H_l = h_1 .. h_Nl: (B, Nl, D)
        return Role(output.levels[-1][:, n - 1 :], output.at_anchor, latent_states)

    @torch.no_grad()
    def generate(
        self, questions: Sequence[str], tokenizer: transformers.PreTrainedTokenizerBase, max_tokens: int = 64
    ) -> list[str]:
        """Think, then answer greedily: "18" for each question. Call `eval()` first, to switch dropout off."""
        ids, mask = pad([encode(question, tokenizer, opening=True) for question in questions], left=True)
        thoughts = self.think(self.read_question(ids, mask))
        prompt = torch.tensor([encode(ANSWER_PROMPT, tokenizer)] * len(questions))  # always the same, so we feed it
        inputs, past = torch.cat([self.closing(thoughts), self.backbone.embed(prompt)], dim=1), thoughts.past
        written = torch.empty(len(questions), 0, dtype=torch.long)  # (B, tokens so far)
        for _ in range(max_tokens):
            levels, _, past = self.backbone.read(inputs, past=past)
            tokens = self.backbone.logits(levels[-1][:, -1:]).argmax(dim=-1).cpu()  # (B, 1)
            inputs, written = self.backbone.embed(tokens), torch.cat([written, tokens], dim=1)
            ended = (written == tokenizer.eos_token_id).cumsum(dim=1) > 0  # (B, tokens so far): eos and all after it
            if ended[:, -1].all():
                break
        return [tokenizer.decode(row[~after]).strip() for row, after in zip(written, ended, strict=True)]


# ---------------------------------------------------------------- The teacher and the losses: training only


class Counts(NamedTuple):
    """What each loss is a mean over. Pass a whole batch's counts with each part of it, and the parts add up."""

    examples: Tensor
    chains: Tensor  # the examples that have a CoT
    student_targets: Tensor
    teacher_targets: Tensor

    @staticmethod
    def of(batch: Batch) -> Counts:
        examples, chains = batch.answer_mask.any(dim=1).sum(), batch.cot_mask.any(dim=1).sum().clamp(min=1)
        return Counts(examples, chains, batch.answer_mask.sum(), batch.teacher_mask.sum())


class Assignment(NamedTuple):
    """One group's latents and CoT tokens, described by the prototypes."""

    latent_scores: Tensor  # S_l: (B, Nl, K)
    cot_scores: Tensor  # S_c: (B, Nc, K)
    latent_codes: Tensor  # Q_l: (B, Nl, K)
    cot_codes: Tensor  # Q_c: (B, Nc, K)


class PMPS(Student):
    """The student, its teacher, and the objective. The defaults are the paper's for GPT-2 (Appendix B)."""

    def __init__(
        self,
        lm: transformers.PreTrainedModel | Backbone,
        latents: int = 6,  # Nl
        projection: bool = True,  # False feeds z_i = h_(i-1)
        teacher_weight: float = 1.0,  # of the teacher's cross-entropy in Eq. 1
        distill_weight: float = 1.0,  # of L_dist in Eq. 1
        prototypes_per_latent: int = 4,  # K / Nl
        prototype_dim: int = 128,  # d in Eq. 2
        epsilon: float = 0.05,  # ε in Eq. 3
        sinkhorn_iterations: int = 3,  # of Eq. 3
        match_temperature: float = 0.3,  # τ_m in Eq. 4
        temperature: float = 0.1,  # τ in Eq. 6 and 7
        alpha_max: float = 2.0,  # in Eq. 9
        proto_weight: float = 0.5,  # λ in Eq. 10. With 0 this class is CODI
    ) -> None:
        super().__init__(lm, latents, projection)
        self.teacher_weight, self.distill_weight, self.proto_weight = teacher_weight, distill_weight, proto_weight
        self.epsilon, self.sinkhorn_iterations, self.alpha_max = epsilon, sinkhorn_iterations, alpha_max
        self.match_temperature, self.temperature = match_temperature, temperature
        if proto_weight > 0:
            self.head = PrototypeHead(self.backbone.hidden_size, latents * prototypes_per_latent, prototype_dim)
            self.head.to(self.bot.device)

    def forward(
        self, progress: float = 0.0, group_size: int = 32, counts: Counts | None = None, **tensors: Tensor
    ) -> Terms:
        """Eq. 10 as "loss", and each of its terms by name. `progress` is t / T of Eq. 9, from 0 to 1.

        Sinkhorn, BatchNorm and L_dist's scale pool several examples, so who is pooled is part of the
        loss. Our choice: groups of 32, which is the paper's batch of 256 spread over its 8 GPUs.
        """
        batch = Batch(**{name: tensor.to(self.bot.device) for name, tensor in tensors.items()})
        _, student, teacher = self.roles(batch)
        alpha = annealed_alpha(progress, 1, self.alpha_max)  # Eq. 9
        return self.objective(batch, student, teacher, alpha, group_size, counts or Counts.of(batch))

    def roles(self, batch: Batch) -> tuple[Thoughts, Role, Role]:
        """Run the model as the student and as the teacher. Both continue from one pass over the question."""
        thoughts = self.think(self.read_question(batch.question_ids, batch.question_mask))
        student = self.student(thoughts, batch.answer_ids, batch.answer_mask, batch.anchors)
        return thoughts, student, self.teacher(thoughts, batch)

    def teacher(self, thoughts: Thoughts, batch: Batch) -> Role:
        """The teacher's pass over its true CoT and answer."""
        # The token shift again, but here the question's last token predicts the first target.
        inputs = self.backbone.embed(batch.teacher_ids[:, :-1])  # (B, T - 1, D)
        anchors = batch.cot_mask.sum(dim=1) + batch.anchors  # (B,): the same token as the student's anchor
        output = self.backbone.read(inputs, batch.teacher_mask[:, 1:], thoughts.question_past, anchors)
        predictors = torch.cat([thoughts.question_state, output.levels[-1]], dim=1)  # (B, T, D)
        # Our choice: H_c keeps its gradient, because L_l2c reaches the language model only through it.
        return Role(predictors, output.at_anchor, output.levels[self.supervised_level])  # H_c: (B, Nc = T - 1, D)

    def objective(
        self, batch: Batch, student: Role, teacher: Role, alpha: float | Tensor, group_size: int, counts: Counts
    ) -> Terms:
        # Eq. 1. Each cross-entropy is a mean over its target tokens. The question is never a target.
        student_losses = self.backbone.score(student.predictors, batch.answer_ids, batch.answer_mask)  # (B, A)
        teacher_losses = self.backbone.score(teacher.predictors, batch.teacher_ids, batch.teacher_mask)  # (B, T)
        ce_student = student_losses.sum() / counts.student_targets
        ce_teacher = teacher_losses.sum() / counts.teacher_targets
        distilled = self.sum_over_groups(self.distillation, group_size, student.at_anchor, teacher.at_anchor)
        distill = distilled["distill"] / counts.examples
        base = ce_student + self.teacher_weight * ce_teacher + self.distill_weight * distill
        terms = {"loss": base, "ce_student": ce_student, "ce_teacher": ce_teacher, "distill": distill}
        if self.proto_weight == 0:
            return terms

        # Eq. 2 to 8. A group's process loss is a mean over its examples that have a CoT, so it counts that often.
        def one_group(latent_states: Tensor, cot_states: Tensor, cot_mask: Tensor) -> Terms:
            losses = self.process_loss(self.assign(latent_states, cot_states, cot_mask), cot_mask, alpha)
            share = cot_mask.any(dim=1).sum().to(base.dtype) / counts.chains
            return {name: value * share for name, value in losses.items()}

        sides = student.process_states, teacher.process_states, batch.cot_mask[:, :-1]
        terms |= self.sum_over_groups(one_group, group_size, *sides)
        terms["loss"] = base + self.proto_weight * terms["proto"]  # Eq. 10
        return terms

    def distillation(self, student: Tensor, teacher: Tensor) -> Terms:
        """L_dist, summed over one group: at the anchor, each level of the student imitates the teacher's."""
        target = teacher.detach()  # (B, levels, D). The teacher must not move towards the student.
        error = F.smooth_l1_loss(student, target, reduction="none").mean(dim=2)  # (B, levels)
        # Deep levels hold far larger numbers than shallow ones. Dividing by the teacher's
        # standard deviation, as CODI does, gives each level an equal say.
        return {"distill": (error / target.std(dim=(0, 2))).mean(dim=1).sum()}

    def assign(self, latent_states: Tensor, cot_states: Tensor, cot_mask: Tensor) -> Assignment:
        """Eq. 2 and 3 for one group."""
        latent_scores, cot_scores = self.head(latent_states, cot_states, cot_mask)  # (B, Nl, K), (B, Nc, K)
        latent_codes = sinkhorn(latent_scores, None, self.epsilon, self.sinkhorn_iterations)  # (B, Nl, K)
        cot_codes = sinkhorn(cot_scores, cot_mask, self.epsilon, self.sinkhorn_iterations)  # (B, Nc, K)
        return Assignment(latent_scores, cot_scores, latent_codes, cot_codes)

    def process_loss(self, assignment: Assignment, cot_mask: Tensor, alpha: float | Tensor) -> Terms:
        """Eq. 4 to 8 for one group: L_proto and its two directions."""
        bias = positional_bias(cot_mask, self.latents, alpha)  # Eq. 8: (B, Nc, Nl)
        c2l, l2c = cross_prediction_loss(*assignment, cot_mask, bias, self.match_temperature, self.temperature)
        return {"proto": (c2l + l2c) / 2, "c2l": c2l, "l2c": l2c}

    def sum_over_groups(self, function: Callable[..., Terms], group_size: int, *tensors: Tensor) -> Terms:
        """Call `function` on each `group_size` rows of the `tensors`, and add up what it returns."""
        results = [function(*group) for group in zip(*(tensor.split(group_size) for tensor in tensors), strict=True)]
        return {name: torch.stack([result[name] for result in results]).sum() for name in results[0]}

    def states(self, **tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """H_l (B, Nl, D), H_c (B, Nc, D) and the mask of H_c (B, Nc), for a loss or a plot of your own."""
        batch = Batch(**tensors)
        _, student, teacher = self.roles(batch)
        return student.process_states, teacher.process_states, batch.cot_mask[:, :-1]
