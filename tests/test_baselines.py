"""Each comparison method's layout and defining property, then what every method must do."""

import dataclasses
import math
from array import array
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pmps import evaluate, train
from pmps.baselines import colar, colar_rl
from pmps.data.batches import Data
from pmps.data.problems import Problem
from pmps.data.toy import toy_split
from pmps.engine import packing
from pmps.errors import UserError
from pmps.methods import METHODS
from pmps.model import PMPS, pad
from pmps.run import checkpoint, report
from pmps.run.stages import divide

import reference
from helpers import (
    ARCHITECTURES,
    PROBLEMS,
    assert_matches,
    close,
    flags,
    losses,
    make_batch,
    make_model,
    read_json,
    read_lines,
    run_training,
    terms_and_gradients,
    write_problems,
)


@pytest.fixture(autouse=True)
def few_rollouts(monkeypatch):
    monkeypatch.setattr(colar_rl, "QUESTIONS", 2)


def make(method, architecture="gpt2", **changes):
    latents = {"cot": 0, "no-cot": 0, "icot": 0}.get(method, 4)
    model = make_model(
        architecture, **{"method": method, "latents": latents, "head_size": 8, "max_chain_tokens": 6} | changes
    )
    return model, make_batch(model)


def enter(model, batch, stage):
    model.enter(stage)
    return model.stage_data(Data(batch.examples, []), 0)


def plan(model, examples, total):
    return [(stage.name, stage.changes["max_steps"]) for stage in divide(model.stages(examples), total)]


def mean_cross_entropy(plain, rows):
    """For rows of (vectors before, target tokens), the mean over all targets."""
    total = sum(plain.cross_entropy(prefix, targets)[0] for prefix, targets in rows)
    return {"loss": total / sum(len(targets) for _, targets in rows)}


def assert_text_layout(model, batch, row):
    """`row(example)` gives the prompt's ids and the targets."""
    with reference.Plain(model.double().backbone) as plain:
        rows = [([plain.embed(prompt)], targets) for prompt, targets in map(row, batch.examples)]
        expected = mean_cross_entropy(plain, rows)
    assert_matches(model, batch, expected, size=4)


def test_cot_learns_the_whole_chain_and_no_cot_none_of_it():
    assert_text_layout(*make("cot"), lambda e: (e.question, e.solution + e.answer))
    assert_text_layout(*make("no-cot"), lambda e: (e.question, e.answer))


def test_icot_removes_tokens_from_the_left_and_keeps_both_separators(monkeypatch):
    model, batch = make("icot")
    eos = array("i", [model.backbone.text.eos])
    enter(model, batch, "removed5")
    example = batch.examples[2]
    extra = Counter(
        len(example.solution) - 5 + 1 + len(example.answer) - len(model.target(example, s)) for s in range(3000)
    )
    assert min(extra) == 0 and 1 - extra[0] / 3000 == pytest.approx(math.exp(-4), abs=0.008)
    monkeypatch.setattr("pmps.baselines.icot.SMOOTHING", 1e9)
    assert_text_layout(model, batch, lambda e: (e.question + eos, e.solution[5:] + eos + e.answer))
    enter(model, batch, "internalised")
    assert_text_layout(model, batch, lambda e: (e.question + eos, eos + e.answer))


def test_icot_removes_eight_tokens_an_epoch_up_to_39():
    model, batch = make("icot", epochs=10)
    long = batch.examples[0]._replace(solution=array("i", [1] * 60))
    assert plan(model, [long], 160) == [(f"removed{s}", 2) for s in range(39)] + [("internalised", 82)]
    few = plan(model, [long], 10)  # one batch an epoch: it jumps eight at a time
    assert few == [(f"removed{s}", 1) for s in (4, 11, 20, 27, 36)] + [("internalised", 5)]


@pytest.mark.parametrize(("epochs", "total", "last"), [(2, 195, 39), (1, 3, 1), (1, 1, 1)])
def test_a_short_icot_run_still_ends_without_a_chain(epochs, total, last):
    model, batch = make("icot", epochs=epochs)
    stages = plan(model, [batch.examples[0]._replace(solution=array("i", [1] * 60))], total)
    assert stages[-1] == ("internalised", last) and sum(steps for _, steps in stages) == total


@pytest.mark.parametrize(("level", "latents", "kept_from"), [(1, 2, 1), (2, 4, 2), (3, 4, 99)])
def test_coconut_trades_each_step_for_two_raw_states(level, latents, kept_from):
    model, batch = make("coconut")
    assert torch.equal(model.bot, model.backbone.table[model.backbone.text.ids("<<")[0]])
    enter(model.double(), batch, f"level{level}")
    with reference.Plain(model.backbone) as plain:
        thoughts = [plain.think(model, e.question, latents) for e in batch.examples]
        assert all(torch.equal(states, inputs) for _, states, inputs in thoughts)
        targets = [sum(e.steps[kept_from:], array("i")) + e.answer for e in batch.examples]
        expected = mean_cross_entropy(plain, [(t[0], target) for t, target in zip(thoughts, targets, strict=True)])
    assert_matches(model, batch, expected, size=4)


def test_coconut_starts_as_cot_and_restarts_its_optimiser_every_epoch():
    model, batch = make("coconut", latents=6)
    assert plan(model, batch.examples, 140) == [
        (f"level{k}", 7) for k in [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3] + [4] * 8
    ]
    assert not hasattr(model, "teacher")
    enter(model, batch, "level0")
    assert_text_layout(model, batch, lambda e: (e.question, e.solution + e.answer))


def test_sim_cot_decodes_each_step_from_its_latent_alone():
    model, _ = make("sim-cot", latents=2)
    batch = make_batch(model.double(), [*PROBLEMS, Problem("Long?", tuple("abcdef"), "1")])
    decode = model.backbone.text.decode
    assert [decode(slot) for slot in model.slots(batch.examples[-1])] == ["a", " b", " c d e"]
    expected = reference.step_terms(model, batch.examples, 0.3)
    by_slot = [[], [], []]
    with reference.Plain(model.backbone) as plain, reference.Plain(model.decoder) as decoder:
        for e in batch.examples:
            latents = plain.think(model, e.question, 3)[2]  # one more than is ever fed back
            for j, target in enumerate(model.slots(e)):
                logits = decoder.run(latents[j : j + 1], plain.embed(target))[0][:-1]
                by_slot[j].append(F.cross_entropy(logits, torch.tensor(list(target)), reduction="none"))
    expected["ce_steps"] = sum(torch.cat(slot).mean() for slot in by_slot) / 3
    expected["loss"] = expected["loss"] + expected["ce_steps"]
    assert all(p.requires_grad for p in model.decoder.parameters())
    assert_matches(model, batch, expected, size=2)


@pytest.mark.parametrize("weight", [0.0, 0.5])
def test_pccot_with_as_many_iterations_as_latents_is_the_sequential_model(weight):
    model, batch = make("pccot", iterations=4, proto_weight=weight)
    expected = reference.step_terms(model.double(), batch.examples, 0.3, first_level=1)
    assert ("proto" in expected) == bool(weight)
    assert_matches(model, batch, expected, size=4)


@pytest.mark.parametrize("iterations", [0, 2])
def test_pccot_settles_one_more_latent_per_iteration(iterations):
    model, batch = make("pccot", iterations=iterations)
    question = model.read_question(*pad([e.question for e in batch.examples], left=True))
    parallel, sequential = model.think(question).latents, PMPS.think(model, question).latents
    assert [torch.allclose(parallel[:, i], sequential[:, i], atol=1e-5) for i in range(4)] == [
        i < iterations for i in range(4)
    ]


@pytest.mark.parametrize("rate", [1, 3])
def test_colar_merges_runs_of_embeddings_and_predicts_the_next(rate, monkeypatch):
    model, batch = make("colar")
    batch.seed = rate - 1
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    text, ce, errors = model.double().backbone.text, [], []
    with reference.Plain(model.backbone) as plain:
        for e in batch.examples:
            runs = [e.solution[i : i + rate] for i in range(0, len(e.solution), rate)]
            runs = [text.ids("#"), *runs, text.ids("#"), *([token] for token in e.answer)]
            vectors = torch.stack([plain.embed(run).sum(0) / math.sqrt(len(run)) for run in runs])
            logits, levels = plain.run(plain.embed(e.question + text.ids(f" Thinking speed: {rate}")), vectors)
            draws = np.random.default_rng([batch.seed, e.row]).random(len(runs))
            labels = torch.tensor([run[int(draw * len(run))] for run, draw in zip(runs, draws, strict=True)])
            ce.append(F.cross_entropy(logits[-len(runs) - 1 : -1], labels, reduction="none"))
            mean, std = model.gaussian(levels[-1, -len(runs) : -len(e.answer) - 1])
            errors.append((mean + std - vectors[1 : -len(e.answer)] / model.unit).square())
    expected = {"ce": torch.cat(ce).mean(), "latent": torch.cat(errors).mean()}
    assert_matches(model, batch, expected | {"loss": sum(expected.values())}, size=4)


def test_nucleus_sampling_keeps_the_likeliest_nine_tenths():
    logits = torch.tensor([0.04, 0.5, 0.3, 0.15, 0.01]).log().expand(9500, -1)
    counts = colar.nucleus(logits, [np.random.default_rng(0)] * 9500).bincount(minlength=5).tolist()
    assert counts == pytest.approx([0, 5000, 3000, 1500, 0], rel=0.06)


def test_grpo_scores_the_actions_that_were_drawn_and_moves_towards_reward(monkeypatch):
    model, batch = make("colar")
    verdicts = iter([True, False, False, False] * 4)
    monkeypatch.setattr(colar_rl, "is_correct", lambda *_: next(verdicts))
    examples = enter(model, batch, "rl").train
    rollouts, text = model.rollouts, model.backbone.text
    assert [r.advantage for r in rollouts[:2]] == pytest.approx([0.75 / 0.46291, -0.25 / 0.46291], abs=1e-4)

    with torch.no_grad(), reference.Plain(model.backbone) as plain:
        r = rollouts[3]
        prompt = plain.embed(model.prompts([r.example.question], 2)[0] + model.marker)
        logits, levels = plain.run(prompt, r.latents * model.unit, plain.embed(r.tokens))
        normal = torch.distributions.Normal(*model.gaussian(levels[-1, len(prompt) - 1 : -len(r.tokens) - 1]))
        tokens = -F.cross_entropy(logits[-len(r.tokens) - 1 : -1], torch.tensor(list(r.tokens)), reduction="none")
    close(r.old, torch.cat([normal.log_prob(r.latents).mean(-1), tokens[:1], tokens[1 + len(text.prompt) :]]), 1e-4)

    batch = dataclasses.replace(batch, examples=examples, whole=examples)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    before = model.loss(batch)
    assert before["loss"].item() == pytest.approx(-sum(r.advantage * len(r.old) for r in rollouts) / 32 / 16, abs=1e-5)
    before["loss"].backward()
    optimizer.step()
    assert model.loss(batch)["loss"] < before["loss"]

    # Once every ratio is past the clip on its favourable side, nothing is left to gain.
    model.rollouts = [r._replace(old=r.old - 5 * np.sign(r.advantage)) for r in rollouts]
    model.zero_grad()
    assert not any(g.any() for g in terms_and_gradients(model, batch)[1].values())


def test_latent_sft_encodes_without_earlier_marks_and_decodes_each_segment_from_its_latent():
    model, batch = make("latent-sft", compression=3)
    enter(model.double(), batch, "both")
    total = count = 0
    with reference.Plain(model.backbone) as plain, reference.Plain(model.encoder) as encoder:
        for e in batch.examples:
            prompt, segments, latents = e.question + model.open, model.segments(e), []
            for i in range(len(segments)):  # the i-th [C], with the earlier ones cut out but their positions kept
                seen = sum(segments[: i + 1], array("i"))
                positions = [*range(len(prompt)), *(len(prompt) + j + j // 3 for j in range(len(seen)))]
                inputs = torch.cat([encoder.embed(prompt + seen), model.compress[None]])[None]
                options = {
                    "position_ids": torch.tensor([[*positions, positions[-1] + 1]]),
                    "output_hidden_states": True,
                }
                state = encoder.lm(
                    inputs_embeds=inputs, attention_mask=torch.ones(inputs.shape[:2]), **options
                ).hidden_states[-1][0, -1]
                top, ids = (model.backbone.table @ state).topk(10)
                latents.append((top.softmax(0) @ model.backbone.table[ids])[None])
            total = total + plain.cross_entropy([plain.embed(prompt), *latents], model.close + e.answer)[0]
            count += len(model.close + e.answer)
            for i, segment in enumerate(segments[1:]):  # it follows z_i, and may see nothing before that
                inputs = torch.cat([plain.embed(prompt), *latents[: i + 1], plain.embed(segment)])[None]
                sees = torch.ones(inputs.shape[1], inputs.shape[1]).tril()
                sees[-len(segment) :, : -len(segment) - 1] = 0
                logits = plain.lm(inputs_embeds=inputs, attention_mask=sees.log().double()[None, None]).logits[0]
                total = total + F.cross_entropy(
                    logits[-len(segment) - 1 : -1], torch.tensor(list(segment)), reduction="sum"
                )
                count += len(segment)
    assert_matches(model, batch, {"loss": total / count}, size=4)


def test_latent_sft_learns_to_generate_its_noisy_targets():
    model, batch = make("latent-sft")
    enter(model.double(), batch, "generator")
    rows, kl = [], 0
    with reference.Plain(model.backbone) as plain:
        for e in batch.examples:
            ids, noisy = model.targets[e.row][0], model.perturbed(e, batch.seed)
            assert len(ids) == math.ceil(len(e.solution) / 2)
            assert not (ids.gather(1, noisy.argmax(1, keepdim=True)) == model.close[0]).any()
            prefix = [plain.embed(e.question + model.open), (model.backbone.table[ids] * noisy[..., None]).sum(1)]
            rows.append((prefix, model.close + e.answer))
            if len(ids):
                prediction = plain.run(*prefix)[0][-len(ids) - 1 : -1].log_softmax(-1).gather(1, ids)
                kl = kl + (noisy * (noisy.log() - prediction)).sum(1).mean() / len(batch.examples)
        expected = {"kl": kl, "loss": mean_cross_entropy(plain, rows)["loss"] + kl}
    assert_matches(model, batch, expected, size=4)


def test_latent_sft_trains_the_encoder_then_the_decoder_then_both():
    model, batch = make("latent-sft")
    training = []
    for stage in model.stages(batch.examples):
        enter(model, batch, stage.name)
        training.append({name.split(".")[0] for name, p in model.named_parameters() if p.requires_grad})
    assert training == [{"encoder", "compress"}, {"backbone"}, {"encoder", "compress", "backbone"}, {"backbone"}]


@pytest.mark.parametrize("method", ["sim-cot", "coconut"])
def test_methods_that_need_steps_refuse_prose(method, tmp_path):
    (tmp_path / "prose.txt").write_text("Two and two?||Add them. That makes 4. #### 4\n")
    with pytest.raises(SystemExit, match="needs step boundaries"):
        run_training(tmp_path / "run", tmp_path / "prose.txt", "--method", method)
    skipped, prose = Counter(), Problem("?", ("Text.",), "1", prose=True)
    assert report.usable_problems([*PROBLEMS, prose], method, skipped) == PROBLEMS
    assert skipped == {"prose without step boundaries": 1}
    with pytest.raises(UserError):
        report.usable_problems([PROBLEMS[3]], method, skipped)


@pytest.mark.parametrize("architecture", ARCHITECTURES[:2])
@pytest.mark.parametrize("method", METHODS)
def test_an_answer_is_the_same_alone_and_in_a_batch(method, architecture, monkeypatch):
    model, _ = make(method, architecture)
    if method in ("colar", "latent-sft"):  # make the closing token likely, so that rows stop at different times
        closing = model.marker[0] if method == "colar" else model.close[0]
        lift = F.one_hot(torch.tensor(closing), len(model.backbone.table)) * (4.5 if method == "colar" else 2.0)
        model.backbone.frozen_output.register_forward_hook(lambda _, __, logits: logits + lift)
    questions = [problem.question for problem in PROBLEMS]
    answers = evaluate.generate(model, questions)
    assert answers == evaluate.generate(model, questions, batch_size=1) and len(set(answers)) > 1
    monkeypatch.setattr(packing, "SMALL_BLOCK", 0)
    assert answers == evaluate.generate(model, questions)


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_without_chains_trains_in_every_stage(method):
    model, _ = make(method, precision="bfloat16")
    data = Data(make_batch(model, [PROBLEMS[3]]).examples, [])
    for stage in model.stages(data.train) or [None]:
        if stage:
            enter(model, make_batch(model, [PROBLEMS[3]]), stage.name)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model.loss(make_batch(model, [PROBLEMS[3]]))["loss"]
        loss.backward()
        assert loss.isfinite() and all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@pytest.mark.parametrize(
    "extra",
    [[method] for method in METHODS] + [["colar", "--rl-rounds", "2"], ["pccot", "--proto-weight", "0.5"]],
    ids=" ".join,
)
def test_every_method_survives_interruption_resume_and_evaluation(extra, folder, data, tmp_path, monkeypatch):
    extra = ["--method", *extra, "--max-steps", 8, "--save-every", 1, "--valid", data, "--head-size", 8]
    extra += ["--precision", "float32", "--lora-rank", 4, "--removal-rate", 0.1]
    extra += ["--latents", 2] * (extra[1] not in ("cot", "no-cot", "icot"))
    whole = run_training(tmp_path / "whole", data, *extra, model=folder)

    step, calls = train.Step.__call__, []

    def failing(*arguments):
        calls.append(1)
        if len(calls) % 4 == 0:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(train.Step, "__call__", failing)
    pieces = tmp_path / "pieces"
    for _ in range(5):
        try:
            train.main(flags(pieces, data, *extra, "--resume", model=folder))
            break
        except SystemExit as stop:
            assert stop.code == 130
    assert len(calls) > 8 and losses(pieces) == losses(whole)
    assert [step for step, _ in losses(whole)] == list(range(1, 13 if "--rl-rounds" in extra else 9))
    assert (pieces / checkpoint.WEIGHTS).read_bytes() == (whole / checkpoint.WEIGHTS).read_bytes()
    assert not list(pieces.glob("[0-9]*/*.safetensors"))
    evaluate.main([str(pieces), "--batch-size", "2"])
    assert read_lines(pieces / "eval/problems.jsonl") == read_lines(whole / "eval/problems.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_overfits_16_examples(method, tmp_path):
    data = write_problems(tmp_path / "rows.jsonl", toy_split("test")[:16])
    flags = f"--model tiny --method {method} --batch-size 16 --max-steps 600".split()
    train.main([*flags, "--data", str(data), "--test", str(data), "--out", str(tmp_path / "run")])
    assert read_json(tmp_path / "run/eval/rows.json")["accuracy"] == 1
