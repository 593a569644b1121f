"""Measurements on a trained model's latents: Section 4.4, Appendix C, and one check of our own."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pmps.data.problems import Problem
from pmps.data.scoring import is_correct
from pmps.data.tokens import Example, Ids, tokenize
from pmps.engine.objective import PackedPMPS, pad_examples
from pmps.engine.reasoner import LatentReasoner, Reasoner
from pmps.errors import UserError
from pmps.model import Assignment, Thoughts, pad
from pmps.prototypes import matching

BATCH_SIZE = 64


def fitting(model: Reasoner, problems: list[Problem]) -> list[Example]:
    return [example for example in tokenize(problems, model.backbone.text) if model.length(example) <= model.room]


@torch.no_grad()
def collect(model: LatentReasoner, questions: list[Ids]) -> tuple[Tensor, Tensor]:
    """Every question's h_1 .. h_Nl and z_1 .. z_Nl, each (questions, Nl, D)."""
    states, latents = [], []
    for start in range(0, len(questions), BATCH_SIZE):
        chosen = questions[start : start + BATCH_SIZE]
        with model.backbone.autocast():
            thoughts = model.think_about(chosen)
            states.append(model.student(thoughts, *pad([[0]] * len(chosen))).process_states)  # no answer is read
        latents.append(thoughts.latents)
    return torch.cat(states), torch.cat(latents)


@torch.no_grad()
def top_tokens(model: LatentReasoner, questions: list[str], k: int = 5) -> list[list[list[str]]]:
    """Appendix C: for each question and latent, the likeliest tokens of its state h_i."""
    states, _ = collect(model, model.backbone.text.questions(questions))
    with model.backbone.autocast():
        ids = model.backbone.logits(states).topk(k).indices  # (B, Nl, k)
    decode = model.backbone.text.backend.decode
    return [[[decode([token], skip_special_tokens=False) for token in top] for top in row] for row in ids.tolist()]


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
def accuracy_with(model: LatentReasoner, examples: list[Example], latents: Tensor) -> float:
    """Accuracy when the student reads `latents` (questions, Nl, D) in place of those it would have made."""
    correct = 0
    for start in range(0, len(examples), BATCH_SIZE):
        chosen, given = examples[start : start + BATCH_SIZE], latents[start : start + BATCH_SIZE]
        with model.backbone.autocast():
            past = model.read_question(*pad([example.question for example in chosen], left=True)).past
            answers = model.answer_after(Thoughts(torch.empty(0), past, given, [], past))
        correct += sum(is_correct(answer.text, e.problem) for answer, e in zip(answers, chosen, strict=True))
    return correct / len(examples)


def interventions(model: LatentReasoner, examples: list[Example], latents: Tensor) -> dict[str, float]:
    """Not in the paper. If accuracy survives the loss of the latents, the model is not using them."""
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(0))
    other = torch.empty_like(order)
    other[order] = order.roll(1)  # one random cycle, so no question keeps its own
    variants = {"own": latents, "zeroed": torch.zeros_like(latents), "swapped": latents[other]}
    return {name: accuracy_with(model, examples, given) for name, given in variants.items()}


@torch.no_grad()
def assignments(
    model: PackedPMPS, examples: list[Example], group_size: int
) -> Iterator[tuple[list[Example], Assignment, Tensor]]:
    """Each group's examples, their scores and codes, and the mask of their CoT tokens, as in training."""
    for start in range(0, len(examples), group_size):
        group = examples[start : start + group_size]
        with model.backbone.autocast():
            latent_states, cot_states, cot_mask = model.states(**pad_examples(group)._asdict())
        cot_mask = model.backbone.send(cot_mask)
        yield group, model.assign(latent_states, cot_states, cot_mask), cot_mask


def prototype_view(model: PackedPMPS, examples: list[Example], group_size: int) -> dict[str, Any]:
    """The matching at α = 0, the use of each prototype, and its nearest CoT tokens."""
    matchings, latent_scores, cot_scores, tokens = [], [], [], []
    for group, assignment, mask in assignments(model, examples, group_size):
        weights, _ = matching(assignment.latent_codes, assignment.cot_codes, mask, None, model.match_temperature)
        for example, row in zip(group, weights, strict=True):  # row: (Nc, Nl)
            words = [model.backbone.text.decode([token]) for token in example.cot]
            question = example.problem.question
            matchings.append({"question": question, "tokens": words, "weights": row[: len(words)].tolist()})
            tokens += words
        latent_scores.append(assignment.latent_scores.flatten(0, 1))
        cot_scores.append(assignment.cot_scores[mask])

    def usage(scores: list[Tensor]) -> list[float]:
        nearest = torch.cat(scores).argmax(dim=-1)
        return (nearest.bincount(minlength=len(model.head.prototypes)) / max(1, len(nearest))).tolist()

    ranked = torch.cat(cot_scores).argsort(dim=0, descending=True).T.tolist()  # (K, tokens)
    return {
        "latents": f"{'after' if model.ablation.after_projection else 'before'} the projection",
        "matching": sorted(matchings[:32], key=lambda m: abs(len(m["tokens"]) - 14))[:3],  # a legible length
        "latent_usage": usage(latent_scores),
        "cot_usage": usage(cot_scores),
        "nearest_tokens": [list(dict.fromkeys(tokens[i] for i in row[:50]))[:5] for row in ranked],
    }


def measure(model: Reasoner, problems: list[Problem], group_size: int) -> dict[str, Any]:
    """Every number of analysis.json that applies to this model's method."""
    if not isinstance(model, LatentReasoner) or not model.latents:
        return {}
    examples = fitting(model, problems)
    if not examples:
        raise UserError(f"every question is longer than the model's {model.room} tokens: give other --data")
    states, latents = collect(model, [example.question for example in examples])
    if not states.isfinite().all():
        return {"diverged": True}
    shown = sorted((e.problem for e in examples), key=lambda problem: not 2 <= len(problem.steps) <= 4)[:2]
    tops = top_tokens(model, [problem.question for problem in shown])
    result = {
        "n": len(examples),
        "too_long": len(problems) - len(examples),
        "before_projection": similarity(states),
        "after_projection": similarity(latents),
        "accuracy": interventions(model, examples, latents),
        "top_tokens": [{**p._asdict(), "tokens": top} for p, top in zip(shown, tops, strict=True)],
    }
    has_chains = any(example.cot_length for example in examples)
    if isinstance(model, PackedPMPS) and model.proto_weight and model.ablation.prototypes and has_chains:
        result["prototypes"] = prototype_view(model, examples, group_size)
    return result


def headline(result: dict[str, Any]) -> str:
    if not result:
        return "no fixed set of latents, so only its training curves are drawn"
    if result.get("diverged"):
        return "it has diverged (its latents are not finite), so only its training curves are drawn"
    states, accuracy = result["before_projection"], result["accuracy"]
    cosine = "" if states["mean"] is None else f"mean cosine {states['mean']:.2f}, "
    return (
        f"{cosine}effective rank {states['effective_rank']:.2f} (before the projection); accuracy on {result['n']} "
        f"questions {accuracy['own']:.1%}, latents zeroed {accuracy['zeroed']:.1%}, swapped {accuracy['swapped']:.1%}"
    )
