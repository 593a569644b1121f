"""model.py on a stock transformers model: against the reference, and as four files in someone else's project."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from pmps import evaluate
from pmps.data.tokens import Text, tokenize
from pmps.engine.loading import Lora, add_lora
from pmps.engine.objective import pad_examples
from pmps.model import PMPS, Backbone, Batch, Counts, collate
from pmps.settings import make_settings

import reference
from helpers import ARCHITECTURES, ONE_THREAD, PROBLEMS, ROOT, close, gradients, make_lm, make_model, stir

ROWS = [{"question": p.question, "cot": p.cot, "answer": p.answer} for p in PROBLEMS]
QUESTIONS = [p.question for p in PROBLEMS]


def stock_model(architecture, rank=4, dtype=torch.float32, **changes):
    lm, tokenizer = make_lm(architecture, **changes)
    model = stir(PMPS(add_lora(lm, Lora(rank, 8)), latents=3, prototype_dim=8, distill_weight=3.0)).to(dtype).eval()
    model.settings = make_settings(latents=3, group_size=2, distill_weight=3.0)
    return model, tokenizer


def assert_equals_the_reference(model, tokenizer, level=-1, tolerance=1e-5):
    expected = reference.step_terms(model, tokenize(PROBLEMS, Text(tokenizer)), 0.3, level=level)
    expected["loss"].backward()
    expected_gradients = gradients(model)
    terms = model(**collate(ROWS, tokenizer), progress=0.3, group_size=2)
    terms["loss"].backward()
    close((terms, gradients(model)), (expected, expected_gradients), tolerance)


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_stock_model_equals_the_reference(architecture, rank):
    assert_equals_the_reference(*stock_model(architecture, rank, torch.float64))


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.5}),
        ("gemma2", {"final_logit_softcapping": 1.0, "attn_logit_softcapping": None}),
        ("gpt_neox", {}),
    ],
)
def test_other_families_equal_the_reference_too(architecture, changes):
    assert_equals_the_reference(*stock_model(architecture, 0, **changes), tolerance=1e-4)


def test_one_line_supervises_a_middle_layer():
    model, tokenizer = stock_model("gpt2", dtype=torch.float64)
    model.supervised_level = 1
    assert_equals_the_reference(model, tokenizer, level=1)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_collate_gives_the_tensors_that_train_py_uses(architecture):
    _, tokenizer = make_lm(architecture)
    close(collate(ROWS, tokenizer), pad_examples(tokenize(PROBLEMS, Text(tokenizer)))._asdict(), 0)


def test_parts_of_a_batch_add_up_under_its_counts():
    model, tokenizer = stock_model("gpt2")
    whole = collate(ROWS, tokenizer)
    counts = Counts.of(Batch(**whole))
    parts = [model(**collate(rows, tokenizer), group_size=2, counts=counts)["loss"] for rows in (ROWS[:4], ROWS[4:])]
    close(sum(parts), model(**whole, group_size=2)["loss"])


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_generate_and_states_agree_with_the_engine(architecture):
    packed, (stock, tokenizer) = make_model(architecture), stock_model(architecture)
    assert not stock.load_state_dict(packed.state_dict(), strict=False).missing_keys
    expected = [answer.text.removeprefix("The answer is:").strip() for answer in evaluate.generate(packed, QUESTIONS)]
    assert stock.generate(QUESTIONS, tokenizer, max_tokens=5) == expected and len(set(expected)) > 1
    batch = collate(ROWS, tokenizer)
    (latents, cot, mask), (packed_latents, packed_cot, _) = stock.states(**batch), packed.states(**batch)
    assert latents.shape == (7, 3, 16) and mask.sum(1).tolist() == [len(tokenizer.tokenize(p.cot)) for p in PROBLEMS]
    close((latents, cot[mask]), (packed_latents, packed_cot[mask]))


def test_a_bfloat16_language_model_trains_without_autocast():
    lm, tokenizer = make_lm("llama")
    model = PMPS(lm.bfloat16(), latents=2)
    model(**collate(ROWS, tokenizer))["loss"].backward()
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients(model).values())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_that_drops_its_cache_is_refused():
    lm, tokenizer = make_lm("llama")
    lm.gradient_checkpointing_enable()
    with pytest.raises(ValueError, match="gradient checkpointing"):
        PMPS(lm).train()(**collate(ROWS, tokenizer))


def test_the_latents_see_the_question():
    backbone = Backbone(make_lm("gpt2")[0]).eval()
    past = backbone.read(backbone.embed(torch.tensor([[1, 2], [3, 2]]))).past
    first, second = backbone.read(torch.ones(2, 1, 16), past=past).levels[-1]
    assert not torch.allclose(first, second, atol=1e-3)


def test_the_readmes_loop_trains(monkeypatch):
    lm, tokenizer = make_lm("gpt2")
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda _: lm)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: tokenizer)
    before, names = lm.transformer.h[0].attn.c_attn.weight.clone(), {}
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    exec(snippet, names)
    assert names["model"].backbone.lm is lm and not torch.equal(before, lm.transformer.h[0].attn.c_attn.weight)


# Runs the Trainer snippet of docs/api.md, stops it half-way, and resumes it.
PROJECT = """
import sys, shutil, peft, torch, transformers
sys.modules["pmps"] = None
from model import PMPS, collate
rows, snippet = {rows!r} * 4, {snippet!r}
for name in "gpt2", "llama":
    for with_peft in False, True:
        finals = []
        for resume in False, True:
            torch.manual_seed(0)
            lm = transformers.AutoModelForCausalLM.from_pretrained(name)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            if with_peft:
                lm = peft.get_peft_model(lm, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
            model, seen = PMPS(lm, latents=2), []
            before = model.eval()(**collate(rows, tokenizer))["loss"].item()
            model.register_forward_pre_hook(lambda _, __, given: seen.append(given.get("progress")), with_kwargs=True)
            code = snippet.replace('"my-run"', '"my-run", max_steps=6, save_steps=3, use_cpu=True')
            exec(code.replace(".train()", ".train('my-run/checkpoint-3')") if resume else code)
            assert seen == [step / 6 for step in range(3 if resume else 0, 6)], seen
            finals.append(model.eval()(**collate(rows, tokenizer))["loss"].item())
        assert finals[0] < before and abs(finals[0] - finals[1]) < 1e-5, (before, finals)
        assert len(model.generate(["2+2?", "Say 7."], tokenizer, max_tokens=2)) == 2
        ids = torch.tensor([[5, 6, 7]])
        assert lm.generate(input_ids=ids, max_new_tokens=1, do_sample=False)[0, -1] == lm(ids).logits[0, -1].argmax()
        shutil.rmtree("my-run")
        print("trained", name, with_peft)
"""


def test_four_copied_files_train_save_and_resume_under_trainer(tmp_path):
    for name in ("model", "prototypes", "psa", "sinkhorn"):
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    for architecture in ("gpt2", "llama"):
        for part in make_lm(architecture):
            part.save_pretrained(tmp_path / architecture)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"), re.DOTALL)
    (snippet,) = (block for block in blocks if "Trainer" in block)
    (tmp_path / "project.py").write_text(PROJECT.format(rows=ROWS, snippet=snippet), "utf-8")
    done = subprocess.run([sys.executable, "-E", "project.py"], cwd=tmp_path, env=ONE_THREAD, capture_output=True)
    assert done.returncode == 0 and done.stdout.count(b"trained") == 4, done.stderr.decode()[-3000:]
