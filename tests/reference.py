"""The paper, transcribed as literally as possible: one example at a time, no masks, no cache, no tricks.

Nothing here calls the code under test. It only borrows its parameters.
"""

import math

import torch
import torch.nn.functional as F


def project(head, states):
    """Eq. 2 for one side's real tokens of a group, (M, D), with torch's own BatchNorm."""
    hidden = F.linear(states, head.expand.weight)
    hidden = torch.batch_norm(hidden, head.gain, head.shift, None, None, True, 0.0, 1e-5, False)  # takes one token too
    g = F.linear(F.gelu(hidden), head.reduce.weight, head.reduce.bias)
    return g / g.norm(dim=1, keepdim=True)


def codes(scores, epsilon=0.05, iterations=3):
    """Eq. 3 for (M, K) scores."""
    m, k = scores.shape
    q = torch.exp(scores.detach() / epsilon)
    for _ in range(iterations):
        q = q / q.sum(dim=0, keepdim=True) * (m / k)
        q = q / q.sum(dim=1, keepdim=True)
    return q


def alpha(t, total, alpha_max):
    """Eq. 9."""
    return alpha_max / 2 * (1 + math.cos(math.pi * t / total))


def match(q_l, q_c, strength, tau_m=0.3):
    """Eq. 4, 8 and 5 for one example."""
    n_l, n_c = len(q_l), len(q_c)
    m = torch.zeros(n_c, n_l, dtype=q_l.dtype)
    for j in range(n_c):
        for i in range(n_l):
            distance = (j / (n_c - 1) if n_c > 1 else 0) - (i / (n_l - 1) if n_l > 1 else 0)
            m[j, i] = q_c[j].dot(q_l[i]) / tau_m - strength * distance**2
    return m.softmax(dim=1), m.T.softmax(dim=1)


def predict(q, a, phi):
    """Eq. 6, and Eq. 7 with the sides exchanged."""
    total = 0
    for j in range(len(q)):
        total = total - q[j].dot(torch.log(sum(a[j, i] * phi[i] for i in range(len(phi)))))
    return total / len(q)


def process_losses(head, latents, chains, strength, tau=0.1, tau_m=0.3, epsilon=0.05, prototypes=True):
    """(L_c2l, L_l2c) for each example of one group that has a chain. Both arguments are lists of (n, D)."""
    sizes_l, sizes_c = [len(x) for x in latents], [len(x) for x in chains]
    if not sum(sizes_c):
        return []
    z_l, z_c = project(head, torch.cat(latents)), project(head, torch.cat(chains))
    p = head.prototypes / head.prototypes.norm(dim=1, keepdim=True)
    s_l, s_c = z_l @ p.T, z_c @ p.T
    left = zip(z_l.split(sizes_l), s_l.split(sizes_l), codes(s_l, epsilon).split(sizes_l), strict=True)
    right = zip(z_c.split(sizes_c), s_c.split(sizes_c), codes(s_c, epsilon).split(sizes_c), strict=True)
    losses = []
    for (z_l, s_l, q_l), (z_c, s_c, q_c) in zip(left, right, strict=True):
        if len(z_c) and prototypes:
            a_c2l, a_l2c = match(q_l, q_c, strength, tau_m)
            losses.append((predict(q_c, a_c2l, (s_l / tau).softmax(1)), predict(q_l, a_l2c, (s_c / tau).softmax(1))))
        elif len(z_c):
            a_c2l, a_l2c = match(z_l.detach(), z_c.detach(), strength, tau_m)
            pairs = (z_c, a_c2l @ z_l), (z_l, a_l2c @ z_c)
            losses.append(tuple(1 - F.cosine_similarity(x, y).mean() for x, y in pairs))
    return losses


class Plain:
    """The model's own transformers forward, with its own attention, on one unpadded sequence."""

    def __init__(self, backbone):
        self.lm = backbone.lm

    def __enter__(self):
        """Take the engine's attention, and its forward for the layers and for LoRA, out of the model."""
        self.attention = self.lm.config._attn_implementation
        self.lm.set_attn_implementation("eager")
        self.forwards = {m: vars(m).pop("forward") for m in self.lm.modules() if "forward" in vars(m)}
        self.classes = {m: type(m) for m in self.lm.modules() if type(m).__name__ == "FastLora"}
        for module, fast in self.classes.items():
            module.__class__ = fast.__base__
        return self

    def __exit__(self, *_):
        self.lm.set_attn_implementation(self.attention)
        for module, forward in self.forwards.items():
            module.forward = forward
        for module, fast in self.classes.items():
            module.__class__ = fast

    def embed(self, ids):
        return self.lm.get_input_embeddings()(torch.tensor(list(ids), dtype=torch.long))

    def run(self, *pieces):
        """Full logits (L, V) and every level's states (levels, L, D)."""
        output = self.lm(inputs_embeds=torch.cat(pieces)[None], output_hidden_states=True, use_cache=False)
        return output.logits[0], torch.cat(output.hidden_states)

    def cross_entropy(self, prefix, targets):
        """Summed over `targets`, which follow the vectors `prefix`."""
        logits, levels = self.run(*prefix, self.embed(targets))
        predictions = logits[-len(targets) - 1 : -1]
        return F.cross_entropy(predictions, torch.tensor(list(targets)), reduction="sum"), levels

    def think(self, model, question, count):
        """The student's input up to <eot>, its states h_0 .. and its latents z_1 .., each from a fresh pass."""
        prefix, states, latents = [self.embed(question), model.bot[None]], [], []
        for _ in range(count):
            states.append(self.run(*prefix, *latents)[1][-1, -1:])
            latents.append(model.projection(states[-1]))
        return [*prefix, *latents, model.eot[None]], torch.cat(states), torch.cat(latents)


def step_terms(model, examples, progress, first_level=0, level=-1):
    """Eq. 1 and 10 for a whole optimiser batch."""
    s = model.settings
    student_ce = teacher_ce = 0
    rows = []
    with Plain(model.backbone) as plain:
        for e in examples:
            cot = [token for step in e.steps[:-1] for token in step]
            prefix, _, latents = plain.think(model, e.question, s.latents)
            ce, student = plain.cross_entropy(prefix, e.answer)
            student_ce = student_ce + ce
            ce, teacher = plain.cross_entropy([plain.embed(e.question)], [*cot, *e.answer])
            teacher_ce = teacher_ce + ce
            states = student[level, len(e.question) + 1 :][: s.latents]  # h_1 .. h_Nl: the positions after <bot>
            anchor = e.anchor - len(e.answer)
            chain = teacher[level, len(e.question) : len(e.question) + len(cot)]
            rows.append(
                {
                    "student": student[first_level:, anchor],
                    "teacher": teacher[first_level:, anchor].detach(),
                    "latents": latents if s.after_projection else states,
                    "chain": chain.detach() if s.detach_teacher else chain,
                }
            )

    answers = sum(len(e.answer) for e in examples)
    terms = {
        "ce_student": student_ce / answers,
        "ce_teacher": teacher_ce / (answers + sum(len(row["chain"]) for row in rows)),
        "distill": 0,
    }
    process = []
    for start in range(0, len(rows), s.group_size):
        group = {key: [row[key] for row in rows[start : start + s.group_size]] for key in rows[0]}
        student, teacher = torch.stack(group["student"], dim=1), torch.stack(group["teacher"], dim=1)
        levels = [F.smooth_l1_loss(a, b) / b.std() for a, b in zip(student, teacher, strict=True)]
        terms["distill"] = terms["distill"] + sum(levels) / len(levels) * student.shape[1] / len(rows)
        if s.proto_weight:
            strength = alpha(progress, 1, s.alpha_max) * s.psa
            process += process_losses(model.head, group["latents"], group["chain"], strength, prototypes=s.prototypes)
    terms["loss"] = terms["ce_student"] + s.teacher_weight * terms["ce_teacher"] + s.distill_weight * terms["distill"]
    if process:
        terms["c2l"], terms["l2c"] = (sum(side) / len(process) for side in zip(*process, strict=True))
        terms["proto"] = (s.c2l * terms["c2l"] + s.l2c * terms["l2c"]) / 2
        terms["loss"] = terms["loss"] + s.proto_weight * terms["proto"]
    return terms
