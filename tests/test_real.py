"""Pretrained weights and the real data. docs/development.md lists the files that $PMPS_DATA must hold."""

import math
import random
import statistics

import pytest
import torch
from transformers import AutoTokenizer

import pmps
from pmps import evaluate, train
from pmps.data.problems import last_boxed
from pmps.data.scoring import is_correct
from pmps.data.tokens import Text, tokenize
from pmps.methods import METHODS
from pmps.model import ANSWER_PROMPT

from helpers import read_json, read_lines, write_problems

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = {
    "gsm8k_aug/train_first3000.txt": 3000,
    "gsm8k_aug/train_sample7500.json": 7500,
    "gsm8k_aug/train_no_aug_equations.txt": 6973,
    "gsm8k_aug/train_no_aug_nl.txt": 6973,
    "gsm8k_aug/valid.txt": 500,
    "gsm8k_aug/test.txt": 1319,
    "gsm8k/test.jsonl": 1319,
    "gsm_hard/gsmhardv2.jsonl": 1319,
    "svamp/SVAMP.json": 1000,
    "multiarith/MultiArith.json": 600,
    "multiarith/multiarith_test180_sdft.json": 180,
    "math/math500_test.jsonl": 500,
}


@pytest.fixture(autouse=True)
def both_cores():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("name", ROWS)
def test_every_real_file_loads_whole_trains_and_scores_its_own_answers(name, real, tmp_path):
    problems = pmps.read(real / name)
    assert len(problems) == ROWS[name]
    assert all(is_correct(f"{ANSWER_PROMPT} {p.answer}", p) for p in problems)
    method = "pmps" if any(p.steps for p in problems) else "no-cot"  # some benchmarks have no solutions
    short = f"--model tiny --method {method} --max-steps 1 --batch-size 8".split()
    train.main([*short, "--data", str(real / name), "--out", str(tmp_path)])
    rows = read_json(tmp_path / "config.json")["rows"]
    assert rows["trained"] + sum(rows["skipped"].values()) == ROWS[name]


def test_nearly_all_real_prose_leaves_the_teacher_a_chain(real):
    assert sum(not problem.cot for problem in pmps.read(real / "gsm8k_aug/train_no_aug_nl.txt")) < 100
    assert sum(not problem.cot for problem in pmps.read(real / "gsm8k_aug/train_first3000.txt")) == 504


def test_gsm8k_reads_as_gsm8k_aug_does_and_gives_the_papers_lengths(real):
    original, converted = (pmps.read(real / name) for name in ("gsm8k/test.jsonl", "gsm8k_aug/test.txt"))
    for ours, theirs in zip(original, converted, strict=True):
        assert ours.answer == theirs.answer
        assert (
            ours.steps == theirs.steps or not theirs.steps
        )  # with no equation we keep the lines, and it keeps nothing
    examples = tokenize(converted, Text(AutoTokenizer.from_pretrained("gpt2")))
    assert statistics.mean(6 + len(e.answer) for e in examples) == pytest.approx(12.24, abs=0.2)
    assert statistics.mean(len(e.solution + e.answer) for e in examples) == pytest.approx(30.76, abs=0.1)


@pytest.mark.parametrize("name", ["gpt2", SMOL])
def test_real_tokenizers_put_the_anchor_before_the_answer(name, real):
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = Text(tokenizer)
    for e in tokenize(pmps.read(real / "gsm_hard/gsmhardv2.jsonl"), text):
        assert text.decode(e.answer[: e.anchor + 1]).rstrip() == ANSWER_PROMPT
        assert text.decode(e.answer[e.anchor + 1 : e.anchor + 2]).strip()
    for e in tokenize(pmps.read(real / "gsm8k_aug/valid.txt"), text):
        assert list(e.solution) == tokenizer.encode(" ".join(e.problem.steps), add_special_tokens=False)
    assert text.eos not in text.ids(tokenizer.eos_token)


def test_math_solutions_score_against_their_own_answers_only(real):
    problems = pmps.read(real / "math/math500_test.jsonl")
    outputs = [f"{ANSWER_PROMPT} {last_boxed(' '.join(p.steps))}" for p in problems]
    assert sum(map(is_correct, outputs, problems)) == 500
    assert not any("\\boxed" in step for p in problems for step in p.cot_steps)
    random.Random(0).shuffle(outputs)
    assert sum(map(is_correct, outputs, problems)) <= 15


@pytest.mark.parametrize(
    ("model", "method", "name"),
    [("gpt2", method, "gsm8k_aug/train_first3000.txt") for method in METHODS]
    + [(SMOL, "pmps", "gsm8k_aug/train_first3000.txt"), ("gpt2", "pmps", "gsm8k_aug/train_no_aug_nl.txt")],
)
def test_pretrained_models_train_on_real_rows(model, method, name, real, tmp_path):
    problems = [p for p in pmps.read(real / name) if p.cot][:2]  # seen at every step, so the loss has to fall
    data, out = write_problems(tmp_path / "rows.txt", problems), tmp_path / "run"
    short = "--max-steps 6 --batch-size 2 --log-every 1 --max-answer-tokens 3 --max-chain-tokens 3 --epochs 1"
    short += " --lr 5e-4" * (method == "pmps") + " --latents 4" * (method in ("colar", "latent-sft"))
    short += " --removal-rate 2" * (method == "icot")
    train.main([*short.split(), "--model", model, "--method", method, "--data", str(data), "--out", str(out)])
    rows = read_lines(out / "metrics.jsonl")
    assert len(rows) == 6 and all(math.isfinite(row["loss"]) and row["grad_norm"] > 0 for row in rows)
    if method == "pmps":
        assert all(rows[-1][term] < rows[0][term] for term in ("ce_student", "ce_teacher"))
    evaluate.main([str(out), "--data", str(real / "gsm8k_aug/test.txt"), "--limit", "2"])
    assert read_json(out / "eval/test.json")["n"] == 2
