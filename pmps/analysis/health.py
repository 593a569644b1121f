"""What a validation measures besides accuracy: whether the latents differ, and whether they are used."""

import random

import torch

from pmps.analysis import probes
from pmps.data.problems import Problem
from pmps.data.scoring import is_correct
from pmps.data.tokens import Example
from pmps.engine.decoding import decode
from pmps.engine.objective import PackedPMPS
from pmps.engine.reasoner import LatentReasoner, Reasoner

MOST_QUESTIONS = 512  # a larger validation set is sampled


@torch.no_grad()
def measure_health(model: Reasoner, problems: list[Problem], group_size: int) -> dict[str, float]:
    """The figures of docs/analysis.md whose names start with valid_, apart from the accuracy. Leaves dropout off."""
    if not isinstance(model, LatentReasoner) or not model.latents:
        return {}
    # In random order, so that a question's neighbour is unrelated to it.
    examples = probes.fitting(model, random.Random(0).sample(problems, min(len(problems), MOST_QUESTIONS)))
    if not examples:
        return {}
    model.eval()
    states, latents = probes.collect(model, [example.question for example in examples])
    figures = {"valid_swapped_accuracy": probes.accuracy_with(model, examples, latents.roll(1, dims=0))}
    if model.latents > 1 and states.isfinite().all():
        likeness = probes.similarity(states)
        figures |= {"valid_cosine": likeness["mean"], "valid_rank": likeness["effective_rank"]}
    if isinstance(model, PackedPMPS):
        figures["valid_teacher_accuracy"] = teacher_accuracy(model, examples)
        if model.proto_weight and any(example.cot_length for example in examples):
            figures |= process_losses(model, examples, group_size)
    return figures


def teacher_accuracy(model: PackedPMPS, examples: list[Example]) -> float:
    """The teacher writes its own chain, then the answer."""
    backbone, correct = model.backbone, 0
    # An untrained teacher may never stop, so it gets no more room than the longest true solution needs.
    longest = max(len(example.solution) for example in examples) or model.max_chain_tokens
    limit = min(longest, model.max_chain_tokens) + max(len(example.answer) for example in examples)
    for start in range(0, len(examples), probes.BATCH_SIZE):
        chosen = examples[start : start + probes.BATCH_SIZE]
        with backbone.autocast():
            written = decode(backbone, backbone.read_prompts([example.question for example in chosen]), limit)
        correct += sum(is_correct(backbone.text.decode(ids), e.problem) for ids, e in zip(written, chosen, strict=True))
    return correct / len(examples)


def process_losses(model: PackedPMPS, examples: list[Example], group_size: int) -> dict[str, float]:
    """L_proto at α = 0, with each chain against its own question's latents and against another's."""
    totals = {"valid_proto": 0.0, "valid_swapped_proto": 0.0}
    for group, own, cot_mask in probes.assignments(model, examples, group_size):
        swapped = own._replace(latent_scores=own.latent_scores.roll(1, 0), latent_codes=own.latent_codes.roll(1, 0))
        for name, assignment in zip(totals, (own, swapped), strict=True):
            losses = model.process_loss(assignment, cot_mask, 0.0)
            totals[name] += float(losses["c2l"] + losses["l2c"]) / 2 * sum(e.cot_length > 0 for e in group)
    return {name: total / sum(e.cot_length > 0 for e in examples) for name, total in totals.items()}
