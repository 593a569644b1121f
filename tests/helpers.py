"""Small random models, a few problems of our own, and shorthand for the tests."""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from pmps import train
from pmps.data.batches import MicroBatch
from pmps.data.problems import Problem
from pmps.data.tokens import tokenize
from pmps.engine import loading
from pmps.engine.gradients import Gradients
from pmps.run.models import build_model
from pmps.settings import make_settings

ROOT = Path(__file__).parents[1]
ARCHITECTURES = ["gpt2", "llama", "qwen2", "qwen3"]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}

PROBLEMS = [
    Problem("Ann has 3 bags of 6 eggs and eats 2. How many?", ("<<3*6=18>>", "<<18-2=16>>"), "16"),
    Problem("2 less 5?", ("<<2-5=-3>>",), "-3"),
    Problem("Add 1, 2, 3 and 4.", ("<<1+2=3>>", "<<3+3=6>>", "<<6+4=10>>"), "10"),
    Problem("Say 7.", (), "7"),
    Problem("Half of 5, twice, less 9?", ("<<5/2=2.5>>", "<<2.5*2=5>>", "<<5-9=-4>>"), "-4"),
    Problem("A café sells 40 teas at 30 each, twice.", ("<<40*30=1200>>", "<<1200*2=2400>>"), "2400"),
    Problem("1/4?", ("<<1/4=.25>>",), "0.25"),
]


def make_tokenizer(architecture):
    """GPT-2's kind joins a space to a digit. The others' leave it alone, but join it to a minus sign."""
    merges = [("Ġ", symbol) for symbol in ("0123456789-" if architecture == "gpt2" else "-")] + [("i", "s")]
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "<s>"]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if architecture == "llama":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(symbols) - 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")


def make_lm(architecture, **changes):
    tokenizer = make_tokenizer(architecture)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
    if architecture != "gpt2":
        shape |= {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4}
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "vocab_size": len(tokenizer)}
    config = transformers.AutoConfig.for_model(architecture, **shape | ids | {"initializer_range": 0.2} | changes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config), tokenizer


def stir(model):
    """LoRA starts with one factor at zero, which would hide most mistakes."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.copy_(torch.randn(parameter.shape) * 0.05)  # drawn on the host, so alike on any device
    return model


def make_model(architecture="gpt2", shape=None, **changes):
    """A small model with non-zero LoRA, in eval mode."""
    small = {"latents": 3, "lora_rank": 4, "lora_alpha": 8, "batch_size": 8, "group_size": 2, "prototype_dim": 8}
    settings = make_settings(**small | {"precision": "float32", "device": "cpu", "max_answer_tokens": 5} | changes)
    with mock.patch.object(loading, "load_pretrained", lambda _: make_lm(architecture, **shape or {})):
        model = stir(build_model(settings)).eval()
    model.settings = settings  # for the reference, which must not take them from the code under test
    return model


def make_batch(model, problems=PROBLEMS):
    examples = tokenize(problems, model.backbone.text)
    return MicroBatch(examples, examples, model.settings.group_size, seed=1, progress=0.3)


def gradients(model):
    found = {
        n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in model.named_parameters() if p.requires_grad
    }
    model.zero_grad()
    return found


def backward_of(model):
    def backward(part):
        with model.backbone.autocast():
            terms = model.loss(part)
        terms["loss"].backward()
        return terms

    return backward


def terms_and_gradients(model, batch, size=100):
    return Gradients(model, backward_of(model), size).compute(batch), gradients(model)


def assert_matches(model, batch, expected, size=100):
    """The model's terms and gradients equal those of the reference's `expected` terms."""
    expected["loss"].backward()
    expected_gradients = gradients(model)
    terms, actual_gradients = terms_and_gradients(model, batch, size)
    assert any(gradient.abs().max() > 1e-3 for gradient in expected_gradients.values())
    close({name: terms[name] for name in expected}, {name: value.detach() for name, value in expected.items()})
    close(actual_gradients, expected_gradients)


def without_autocast(monkeypatch):
    """For the meta device, which has none."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


def write_problems(path, problems=PROBLEMS):
    if path.suffix == ".jsonl":
        lines = [json.dumps({"question": p.question, "steps": p.steps, "answer": p.answer}) for p in problems]
    else:
        lines = [f"{p.question}||{' '.join(p.steps)} #### {p.answer}" for p in problems]
    path.write_text("\n".join(lines) + "\n", "utf-8")
    return path


def flags(out, data, *extra, model="tiny"):
    short = "--max-steps 4 --batch-size 4 --group-size 2 --log-every 1 --max-answer-tokens 4 --max-chain-tokens 6"
    return [*map(str, ["--model", model, "--out", out, "--data", data, *short.split(), *extra])]


def run_training(out, data, *extra, model="tiny"):
    train.main(flags(out, data, *extra, model=model))
    return out


def command(script, *arguments):
    return [sys.executable, str(ROOT / script), *map(str, arguments)]


def read_json(path):
    return json.loads(path.read_bytes())


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def losses(out):
    return [(row["step"], row["loss"]) for row in read_lines(out / "metrics.jsonl")]
