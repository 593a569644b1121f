"""Measurements on a trained model's latents: Section 4.4, Appendix C, and one check of our own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Batch, Example
from decoding import answer_after
from hardware import autocast
from model import PMPS
from problems import Problem
from prototypes import matching
from scoring import is_correct
from sinkhorn import sinkhorn


def has_thoughts(model: Any) -> bool:
    """Whether it thinks in a fixed number of latents."""
    return isinstance(model, PMPS)


@torch.no_grad()
def think(model: PMPS, questions: list[str]) -> tuple[Tensor, Tensor]:
    """h_1 .. h_Nl and z_1 .. z_Nl, each (questions, Nl, D)."""
    with autocast(model.settings):
        thoughts = model.think(model.backbone.text.questions(questions))
        closed = model.backbone(thoughts.unread, cache=thoughts.cache)
    return model.latent_states(thoughts, closed), thoughts.latents


@torch.no_grad()
def top_tokens(model: PMPS, questions: list[str], k: int = 5) -> list[list[list[str]]]:
    """Appendix C: for each question and latent, the likeliest tokens of its state before the projection."""
    with autocast(model.settings):
        ids = model.backbone.logits(think(model, questions)[0]).topk(k).indices  # (B, Nl, k)
    decode = model.backbone.text.backend.decode
    return [[[decode([token], skip_special_tokens=False) for token in top] for top in row] for row in ids.tolist()]


def collect(model: PMPS, problems: list[Problem], batch_size: int = 64) -> tuple[Tensor, Tensor]:
    """Every question's h_1 .. h_Nl and z_1 .. z_Nl, each (questions, Nl, D)."""
    questions = [problem.question for problem in problems]
    pieces = [think(model, questions[i : i + batch_size]) for i in range(0, len(questions), batch_size)]
    return torch.cat([states for states, _ in pieces]), torch.cat([latents for _, latents in pieces])


def similarity(latents: Tensor) -> dict[str, Any]:
    """Section 4.4, for latents (questions, Nl, D). Each summary averages over pairs of different latents."""
    unit = F.normalize(latents.cpu().double(), dim=-1)
    cosines = unit @ unit.mT  # (questions, Nl, Nl)
    index = torch.arange(latents.shape[1])
    odd, head, tail = index % 2 == 0, index < len(index) // 2, index >= (len(index) + 1) // 2  # the paper counts from 1
    blocks = {"mean": (index >= 0, index >= 0), "odd": (odd, odd), "even": (~odd, ~odd), "odd_even": (odd, ~odd)}
    blocks |= {"head": (head, head), "tail": (tail, tail)}

    result: dict[str, Any] = {"cosine": cosines.mean(dim=0).tolist()}
    each = {}  # every question's own summaries, (questions,)
    for name, (rows, columns) in blocks.items():
        pairs = rows[:, None] & columns & (index[:, None] != index)
        each[name] = cosines[:, pairs].mean(dim=1)
        result[name] = each[name].mean().item() if pairs.any() else None

    # The share of questions that show each collapse. Both need two latents on either side.
    alternates = torch.minimum(each["odd"], each["even"]) > each["odd_even"]
    for name, shows in ("odd_even_share", alternates), ("tail_share", each["tail"] > each["head"]):
        result[name] = shows.double().mean().item() if len(index) >= 4 else None

    # Effective rank: exp(entropy of the singular values). 1 if a question's latents are parallel, Nl if orthogonal.
    spectrum = F.normalize(torch.linalg.svdvals(unit), p=1, dim=-1)  # (questions, Nl)
    return result | {"effective_rank": torch.special.entr(spectrum).sum(dim=-1).exp().mean().item()}


@torch.no_grad()
def accuracy_with(model: PMPS, problems: list[Problem], latents: Tensor, batch_size: int = 64) -> float:
    """Accuracy when the student reads `latents` (questions, Nl, D) in place of those it would have made."""
    correct = 0
    for start in range(0, len(problems), batch_size):
        chosen, given = problems[start : start + batch_size], latents[start : start + batch_size]
        with autocast(model.settings):
            _, opened = model.backbone.read(model.backbone.text.questions([p.question for p in chosen]), model.bot)
            inputs = torch.cat([given, model.eot.expand(len(given), 1, -1)], dim=1)
            answers = answer_after(model.backbone, inputs, opened.cache, model.settings)
        correct += sum(is_correct(answer.text, problem) for answer, problem in zip(answers, chosen, strict=True))
    return correct / len(problems)


def interventions(model: PMPS, problems: list[Problem], latents: Tensor) -> dict[str, float]:
    """Ours. If accuracy survives the loss of the latents, the model is not using them."""
    order = torch.randperm(len(problems), generator=torch.Generator().manual_seed(0))
    other = torch.empty_like(order)
    other[order] = order.roll(1)  # one random cycle, so no question keeps its own
    variants = {"own": latents, "zeroed": torch.zeros_like(latents), "swapped": latents[other]}
    return {name: accuracy_with(model, problems, given) for name, given in variants.items()}


@torch.no_grad()
def process_states(model: PMPS, group: list[Example]) -> tuple[Tensor, ...]:
    """H_l, H_c and its mask, as the process loss gets them."""
    batch = Batch(group, group, len(group))
    with autocast(model.settings):
        thoughts = model.think([example.question for example in group])
        student, teacher = model.student(batch, thoughts)[1], model.teacher(batch, thoughts)[1]
        return model.process_states(batch, thoughts, student, teacher)


@torch.no_grad()
def prototype_view(model: PMPS, examples: list[Example]) -> dict[str, Any]:
    """The matching, the use of each prototype and its nearest CoT tokens, in groups as in training, at α = 0."""
    s, decode = model.settings, model.backbone.text.decode
    matchings, latent_scores, cot_scores, tokens = [], [], [], []
    for start in range(0, len(examples), s.group_size):
        group = examples[start : start + s.group_size]
        latent_states, cot_states, mask = process_states(model, group)
        latent, cot = model.head(latent_states, cot_states, mask)
        codes = (sinkhorn(x, m, s.epsilon, s.sinkhorn_iterations) for x, m in ((latent, None), (cot, mask)))
        weights = matching(next(codes), next(codes), mask, None, s.match_temperature)[0]  # (B, Nc, Nl)
        for example, row in zip(group, weights, strict=True):
            words = [decode([token]) for token in example.cot]
            matchings.append(
                {"question": example.problem.question, "tokens": words, "weights": row[: len(words)].tolist()}
            )
            tokens += words
        latent_scores.append(latent.flatten(0, 1))
        cot_scores.append(cot[mask])

    def usage(scores: list[Tensor]) -> list[float]:
        nearest = torch.cat(scores).argmax(dim=-1)
        return (nearest.bincount(minlength=len(model.head.prototypes)) / max(1, len(nearest))).tolist()

    ranked = torch.cat(cot_scores).argsort(dim=0, descending=True).T.tolist()  # (K, tokens)
    return {
        "matching": sorted(matchings[:32], key=lambda m: abs(len(m["tokens"]) - 14))[:3],  # a legible length
        "latent_usage": usage(latent_scores),
        "cot_usage": usage(cot_scores),
        "nearest_tokens": [list(dict.fromkeys(tokens[i] for i in row[:50]))[:5] for row in ranked],
    }
