"""The efficient step against the plain one, and the properties of the backbone beneath it."""

import pytest
import torch

from pmps import evaluate, train
from pmps.data.batches import Batches
from pmps.data.problems import Problem
from pmps.data.tokens import Text, tokenize
from pmps.engine import loading, packing
from pmps.engine.dropout import dropout
from pmps.engine.loading import set_precision
from pmps.engine.objective import pad_examples
from pmps.errors import UserError
from pmps.methods import METHODS
from pmps.model import encode_answer

import reference
from helpers import (
    ARCHITECTURES,
    PROBLEMS,
    assert_matches,
    close,
    make_batch,
    make_lm,
    make_model,
    make_tokenizer,
    terms_and_gradients,
    without_autocast,
)

QUESTIONS = [problem.question for problem in PROBLEMS]


@pytest.mark.parametrize("size", [8, 4], ids=["one micro-batch", "two micro-batches"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_step_equals_the_plain_reference(architecture, size):
    model = make_model(architecture, distill_weight=3.0).double()
    batch = make_batch(model)
    expected = reference.step_terms(model, batch.examples, 0.3)
    assert expected.keys() == {"loss", "ce_student", "ce_teacher", "distill", "proto", "c2l", "l2c"}
    assert_matches(model, batch, expected, size)


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "codi"},
        {"c2l": False},
        {"l2c": False},
        {"psa": False},
        {"prototypes": False},
        {"after_projection": True},
        {"detach_teacher": True},
        {"teacher_weight": 2.0},
        {"projection": False},
        {"latents": 1},
        {"lora_rank": 0},
        {"group_size": 1},
    ],
    ids=str,
)
def test_every_variant_equals_the_plain_reference(changes):
    model = make_model(**changes).double()
    batch = make_batch(model)
    assert_matches(model, batch, reference.step_terms(model, batch.examples, 0.3), size=4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_rows_split_into_blocks_give_the_same_step(architecture, monkeypatch):
    monkeypatch.setattr(packing, "SMALL_BLOCK", 0)
    model = make_model(architecture).double()
    long = [Problem("x" * 150, ("<<1+1=2>>", "<<2+1=3>>"), "3"), Problem("Long?", ("y" * 180, "z"), "1")]
    batch = make_batch(model, [*PROBLEMS[:3], *long, *PROBLEMS[3:]])
    assert len(model.think_about([e.question for e in batch.examples]).past.keys_values) > 1
    assert_matches(model, batch, reference.step_terms(model, batch.examples, 0.3))


@pytest.mark.parametrize("changes", [{}, {"prototypes": False}, {"method": "pccot", "iterations": 3}], ids=str)
def test_groups_batched_into_one_call_equal_the_plain_reference(changes, monkeypatch):
    model, real, calls = make_model(**changes).double(), torch.vmap, []
    monkeypatch.setattr(torch, "vmap", lambda function: calls.append(function) or real(function))
    batch = make_batch(model, [*PROBLEMS[:3], PROBLEMS[0], PROBLEMS[3], PROBLEMS[6], *PROBLEMS[4:6]])
    expected = reference.step_terms(model, batch.examples, 0.3, first_level=int("method" in changes))
    assert_matches(model, batch, expected)
    assert calls


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_recomputation_keeps_the_gradient_even_with_dropout(architecture):
    results, saved = [], []
    for recompute in (False, True):
        model, sizes = make_model(architecture, method="codi", recompute=recompute).train(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.numel()) or t, lambda t: t):
            results.append(terms_and_gradients(model, make_batch(model)))
        saved.append(sum(sizes))
    close(*results, 1e-6)
    assert saved[1] < saved[0] / 2


@pytest.mark.parametrize("chosen", [[1], [3], [1, 3, 6], [0]], ids=["one step", "no step", "only those", "alone"])
def test_short_chains_and_single_examples_are_finite(chosen):
    model = make_model().train()
    terms, gradients = terms_and_gradients(model, make_batch(model, [PROBLEMS[i] for i in chosen]))
    assert all(value.isfinite().all() for value in [*terms.values(), *gradients.values()])
    assert (terms["proto"] > 0) == (chosen == [0])


@pytest.mark.parametrize(
    ("architecture", "answer", "anchor"),
    [("gpt2", "16", ":"), ("gpt2", "-3", ":"), ("llama", "16", " "), ("llama", "-3", ":"), ("qwen2", "0.25", " ")],
)
def test_the_anchor_comes_from_the_tokenizer(architecture, answer, anchor):
    text = Text(make_tokenizer(architecture))
    ids, index = encode_answer(answer, text.tokenizer)
    assert text.decode([ids[index]]) == anchor
    assert text.decode(ids[index + 1 :]).strip() == answer
    assert ids[: len(text.prompt)] == list(text.prompt) and ids[-1] == text.eos


def test_teacher_and_student_anchors_hold_the_same_token():
    model = make_model("llama")  # its first level is the token's embedding alone
    batch = make_batch(model)
    expected = model.backbone.embed(torch.tensor([e.answer[e.anchor] for e in batch.examples]))
    for role in model.roles(pad_examples(batch.examples))[1:]:
        close(role.at_anchor[:, 0], expected, 0)


def test_the_teacher_lacks_the_last_step_and_only_the_question_opens_with_bos():
    text = Text(make_tokenizer("llama"))
    example = tokenize(PROBLEMS, text)[2]
    assert text.decode(example.question + example.cot + example.answer) == (
        "<s>Add 1, 2, 3 and 4.<<1+2=3>> <<3+3=6>>The answer is: 10"
    )


def test_a_special_tokens_name_stays_text():
    text = Text(make_tokenizer("gpt2"))
    (example,) = tokenize([Problem("a <|endoftext|> b", ("<|endoftext|>",), "<|endoftext|>")], text)
    assert text.eos not in example.question + example.solution + example.answer[:-1]
    assert text.decode(example.question) == "a <|endoftext|> b"


def test_no_work_is_done_twice():
    model = make_model()
    batch = make_batch(model)
    read, scored = [], []
    lm = model.backbone.lm.get_base_model()
    lm.transformer.h[0].register_forward_hook(lambda _, inputs, __: read.append(inputs[0].shape[1]))
    output, real = model.backbone.frozen_output, model.backbone.frozen_output.cross_entropy
    output.cross_entropy = lambda states, targets: scored.append(len(states)) or real(states, targets)
    model.loss(batch)
    assert len(read) == 3 + 2  # the question, all latents but the last, the student's answer, the teacher
    assert sum(read) == batch.count(lambda e: len(e.question) + 3 + 2 + len(e.cot) + 2 * (len(e.answer) - 1))
    assert sum(scored) == batch.count(lambda e: len(e.cot) + 2 * len(e.answer))


@pytest.mark.parametrize(("architecture", "method"), [("llama", "pmps"), *(("gpt2", method) for method in METHODS)])
def test_a_step_never_reads_from_the_device(architecture, method, monkeypatch):
    # Tensors on the meta device have no values: reading one, or taking a shape from one, raises.
    latents = 2 if "latents" in METHODS[method].takes else 0
    model = make_model(architecture, method=method, latents=latents, head_size=8, micro_batch_size=8).train().to("meta")
    if method == "latent-sft":
        model.enter("both")
    without_autocast(monkeypatch)
    monkeypatch.setattr(packing, "SMALL_BLOCK", 0)
    monkeypatch.setattr(train, "make_optimizer", lambda model, _: torch.optim.AdamW(model.parameters()))
    terms = train.Step(model, model.settings)(make_batch(model, [*PROBLEMS, Problem("x" * 150, ("a", "b"), "1")]), 0.1)
    assert len(terms) >= 3 and all(value.is_meta for value in terms.values())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_decoding_equals_full_recomputation_alone_and_in_a_batch(architecture, monkeypatch):
    model = make_model(architecture)
    text = model.backbone.text
    expected = []
    with torch.no_grad(), reference.Plain(model.backbone) as plain:
        for question in text.questions(QUESTIONS):
            prefix, written = plain.think(model, question, 3)[0], list(text.prompt)
            for _ in range(5):
                written.append(int(plain.run(*prefix, plain.embed(written))[0][-1].argmax()))
            expected.append(written)
    text.eos = expected[0][-4]  # make some rows finish early, and leave the batch
    start = len(text.prompt)
    expected = [row[: row.index(text.eos, start) + 1] if text.eos in row[start:] else row for row in expected]
    assert len(set(map(len, expected))) > 1
    answers = evaluate.generate(model, QUESTIONS)
    assert answers == [(text.decode(row), 3 + len(row), row[-1] != text.eos, False) for row in expected]
    assert answers == evaluate.generate(model, QUESTIONS, batch_size=1)
    monkeypatch.setattr(packing, "SMALL_BLOCK", 0)  # finished rows and long ones get blocks of their own
    assert answers == evaluate.generate(model, QUESTIONS)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_merged_and_unmerged_lora_agree(architecture):
    model = make_model(architecture)
    batch = make_batch(model)
    before = model.loss(batch)
    set_precision(model, torch.float32, training=False)
    assert not any("lora" in name for name, _ in model.named_parameters())
    close(model.loss(batch), before, 1e-4)


def test_bfloat16_leaves_trained_weights_and_optimiser_state_in_float32():
    model, exact = make_model(precision="bfloat16"), make_model()
    update, batch = train.Step(model, model.settings), make_batch(model)
    terms, optimizer = update(batch, 0.1), update.optimizer
    assert terms["loss"].item() == pytest.approx(exact.loss(batch)["loss"].item(), rel=0.02)
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    assert {value.dtype for state in optimizer.state.values() for value in state.values()} == {torch.float32}
    assert model.backbone.table.dtype == torch.bfloat16


def test_weight_decay_skips_vectors_and_prototypes():
    model = make_model()
    decayed, others = (set(group["params"]) for group in train.make_optimizer(model, 0.1).param_groups)
    assert {model.bot, model.eot, model.head.prototypes, model.head.gain, model.projection[0].bias} <= others
    assert all(p in decayed for name, p in model.named_parameters() if "lora_" in name or name == "head.expand.weight")


def test_our_dropout_drops_and_scales_like_torchs():
    torch.manual_seed(0)
    x = torch.ones(999, 201, requires_grad=True)
    y = dropout(x, 0.1)
    y.sum().backward()
    assert (y == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert y.unique().tolist() == pytest.approx([0, 1 / 0.9], abs=1e-4)
    assert torch.equal(x.grad, y) and not torch.equal(dropout(x, 0.1), y)


def test_groups_are_random_and_the_same_for_any_micro_batch_or_device_count():
    examples = tokenize(PROBLEMS * 3, Text(make_tokenizer("gpt2")))
    steps = list(Batches(examples, 8, 2, seed=0, epochs=2).after(0))
    assert [len(batch.examples) for batch in steps] == [8, 8, 5] * 2
    orders = [[e.row for batch in epoch for e in batch.examples] for epoch in (steps[:3], steps[3:])]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(21)) and orders[0] != orders[1]
    assert list(Batches(examples, 8, 2, seed=0, epochs=2).after(4)) == steps[4:]
    assert list(Batches(examples, 8, 2, seed=1, epochs=2).after(0)) != steps

    def groups(size, world):
        parts = [part for rank in range(world) for part in steps[2].share(rank, world).split(size)]
        return sorted([e.row for e in group.examples] for part in parts for group in part.split(2))

    assert groups(8, 1) == groups(2, 1) == groups(4, 2) == groups(2, 8)


def test_other_architectures_are_checked_as_they_load():
    assert loading.checked_backbone(*make_lm("mistral", sliding_window=100), "mistral").max_length == 100
    for lm in make_lm("granite", logits_scaling=4.0), make_lm("bloom"):
        with pytest.raises(UserError, match="does not support"):
            loading.checked_backbone(*lm, "other")
