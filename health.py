"""What a validation measures besides accuracy: whether the latents differ, and whether they are used."""

import random
from statistics import mean

import torch

import probes
from data import Example, room, tokenize
from decoding import decode
from hardware import autocast
from model import PMPS
from problems import Problem
from scoring import is_correct

MOST_QUESTIONS = 512  # a larger validation set is sampled


@torch.no_grad()
def measure_health(model: PMPS, problems: list[Problem]) -> dict[str, float]:
    """The figures of docs/metrics.md whose names start with valid_, apart from the accuracy."""
    s = model.settings
    problems = random.Random(0).sample(problems, min(len(problems), MOST_QUESTIONS))
    examples = tokenize(problems, model.backbone.text, room(s, model.backbone.max_length))
    problems = [example.problem for example in examples]
    model.eval()
    states, latents = probes.collect(model, problems)
    likeness = probes.similarity(states)
    figures = {"valid_swapped_accuracy": probes.accuracy_with(model, problems, latents.roll(1, dims=0))}
    if likeness["mean"] is not None:
        figures |= {"valid_cosine": likeness["mean"], "valid_rank": likeness["effective_rank"]}
    if s.method != "coconut":
        figures["valid_teacher_accuracy"] = teacher_accuracy(model, examples)
    if s.proto_weight and any(example.cot for example in examples):
        figures |= process_losses(model, examples)
    model.train()
    return figures


def teacher_accuracy(model: PMPS, examples: list[Example]) -> float:
    """The teacher writes its own chain, then the answer."""
    s, backbone, correct = model.settings, model.backbone, 0
    # An untrained teacher may never stop, so it gets no more room than the longest true chain needs.
    longest = max(len(example.chain) for example in examples) or s.max_chain_tokens
    limit = min(longest, s.max_chain_tokens) + max(len(example.answer) for example in examples)
    for start in range(0, len(examples), 64):
        chosen = examples[start : start + 64]
        with autocast(s):
            written = decode(backbone, backbone(*backbone.embed_padded([e.question for e in chosen])), limit)
        correct += sum(is_correct(backbone.text.decode(ids), e.problem) for ids, e in zip(written, chosen, strict=True))
    return correct / len(examples)


def process_losses(model: PMPS, examples: list[Example]) -> dict[str, float]:
    """L_proto at α = 0, with each chain against its own question's latents and against another's."""
    losses: dict[str, list[float]] = {"valid_proto": [], "valid_swapped_proto": []}
    for start in range(0, len(examples), model.settings.group_size):
        group = examples[start : start + model.settings.group_size]
        latent_states, cot_states, cot_mask = probes.process_states(model, group)
        for shift, values in enumerate(losses.values()):
            c2l, l2c, _ = model.process_loss(latent_states.roll(shift, dims=0), cot_states, cot_mask, 0.0)
            values += [float(c2l + l2c) / 2] * sum(bool(example.cot) for example in group)
    return {name: mean(values) for name, values in losses.items()}
