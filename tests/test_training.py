"""train.py and evaluate.py as users call them."""

import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pmps import evaluate, train
from pmps.data.batches import Data
from pmps.data.problems import Problem
from pmps.data.tokens import tokenize
from pmps.engine.hardware import choose_precision
from pmps.engine.loading import set_precision
from pmps.errors import UserError
from pmps.model import PMPS
from pmps.run import checkpoint
from pmps.run import folder as runs
from pmps.run.models import build_model, load_model
from pmps.run.stages import Part
from pmps.run.start import resolve
from pmps.settings import make_settings

from helpers import ONE_THREAD, PROBLEMS, ROOT, close, losses, read_json, read_lines, run_training, write_problems


@pytest.fixture(scope="module")
def run(tmp_path_factory, folder):
    root = tmp_path_factory.mktemp("finished")
    data = write_problems(root / "problems.txt")
    return run_training(root / "run", data, "--valid", data, "--latents", 3, "--precision", "float32", model=folder)


def test_a_run_records_what_it_did(run):
    config, rows = read_json(run / "config.json"), read_lines(run / "metrics.jsonl")
    assert config["format"] == 2 and config["settings"]["seed"] == 0 and len(config["data_hash"]) == 64
    assert {"pmps", "commit", "torch", "transformers", "peft"} <= config["versions"].keys() and config["hardware"][
        "name"
    ]
    assert config["rows"]["also_held_out"]["validation"] == 7
    logged = {"loss", "ce_student", "ce_teacher", "distill", "proto", "c2l", "l2c", "lr", "examples_per_second"}
    assert logged | {"alpha", "ln_k", "code_entropy", "prototype_usage"} <= rows[0].keys()
    assert ["valid_accuracy" in row for row in rows] == [False, True, False, True]  # two steps an epoch
    assert [row["alpha"] for row in rows] == pytest.approx([1 + math.cos(math.pi * t / 4) for t in range(4)])
    assert rows[0]["ln_k"] == pytest.approx(math.log(12))
    manual = (ROOT / "docs/analysis.md").read_text("utf-8")
    assert [key for key in rows[-1] if f"`{key}`" not in manual] == []
    predictions, result = read_lines(run / "eval/problems.jsonl"), read_json(run / "eval/problems.json")
    assert [(row["question"], row["target"]) for row in predictions] == [(p.question, p.answer) for p in PROBLEMS]
    assert result["n"] == 7 and result["interval"][0] <= result["accuracy"] <= result["interval"][1]


def test_one_seed_gives_the_same_losses_and_validation_changes_nothing(run, folder, data, tmp_path):
    same = ["--latents", 3, "--precision", "float32"]
    assert losses(run_training(tmp_path / "a", data, *same, model=folder)) == losses(run)
    assert (tmp_path / "a" / checkpoint.ADAPTER).read_bytes() == (run / checkpoint.ADAPTER).read_bytes()
    assert losses(run_training(tmp_path / "b", data, *same, "--seed", 1, model=folder)) != losses(run)


def test_the_learning_rate_warms_up_then_follows_a_cosine():
    rates = [train.learning_rate(step, 200, 1.0, 0.03, "cosine") for step in (0, 5, 6, 103, 199)]
    assert rates == pytest.approx([1 / 6, 1, 1, 0.5, 0], abs=1e-4)


def test_a_fresh_process_reloads_identical_latents_and_plain_peft_the_adapter(folder, tmp_path):
    settings = make_settings(model=str(folder), max_steps=3, latents=2, lr=0.05, precision="float32", out=str(tmp_path))
    model = build_model(settings)
    with runs.claim(settings, {}):
        train.fit(model, Part(Data(tokenize(PROBLEMS, model.backbone.text), []), settings, tmp_path))
    probe = "m.think_about(m.backbone.text.questions(['2+2?'])).latents"
    code = f"import pathlib; from pmps.run.models import load_model; m = load_model(pathlib.Path({str(tmp_path)!r}))"
    command = [sys.executable, "-c", f"{code}; print({probe}.tolist())"]
    fresh = json.loads(subprocess.check_output(command, cwd=ROOT, env=ONE_THREAD))

    ids = torch.arange(9)[None]
    ours = model.eval().backbone.logits(model.backbone.read(model.backbone.embed(ids)).levels[-1]).log_softmax(-1)
    base = AutoModelForCausalLM.from_pretrained(folder)
    assert not torch.allclose(base(ids).logits.log_softmax(-1), ours, atol=1e-2)
    close(PeftModel.from_pretrained(base, tmp_path / "adapter")(ids).logits.log_softmax(-1), ours, 1e-4)
    stored = load_file(tmp_path / checkpoint.WEIGHTS) | load_file(tmp_path / checkpoint.ADAPTER)
    assert sum(t.numel() for t in stored.values()) == sum(p.numel() for p in model.parameters() if p.requires_grad)
    set_precision(model, torch.float32, training=False)
    close(torch.tensor(fresh), eval(probe, {"m": model}), 1e-6)


@pytest.mark.parametrize("file", [checkpoint.WEIGHTS, checkpoint.ADAPTER])
@pytest.mark.parametrize("fault", ["is missing", "is not part", "has shape", "damaged"])
def test_a_wrong_tensor_stops_the_load_and_is_named(run, tmp_path, file, fault):
    path = shutil.copytree(run, tmp_path / "run") / file
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name = "stray" if fault == "is not part" else min(tensors)
    tensors.pop(name, None)
    save_file(tensors if fault == "is missing" else tensors | {name: torch.zeros(1)}, path)
    if fault == "damaged":
        torch.save(tensors, path)  # a pickle is never opened
    with pytest.raises(UserError, match=fault if fault == "damaged" else f"{name} {fault}"):
        load_model(tmp_path / "run")


def test_evaluation_takes_its_settings_from_the_folder_wherever_it_is(run, tmp_path, capsys):
    moved = shutil.copytree(run, tmp_path / "moved")
    evaluate.main([str(moved), "--ask", "What is <|endoftext|> 2+2?"])
    lines = capsys.readouterr().out.split("\n")
    assert [line[:8] for line in lines[:4]] == ["latent 1", "latent 2", "latent 3", "The answ"]
    evaluate.main([str(moved), "--limit", "2"])
    assert [read_json(moved / f"eval/{name}.json")["n"] for name in ("problems", "problems-first2")] == [7, 2]


def test_test_files_of_one_name_keep_separate_results(run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved")
    for name in "ab":
        (tmp_path / name).mkdir()
    evaluate.main([str(moved), "--data", *(str(write_problems(tmp_path / name / "test.txt")) for name in "ab")])
    assert (moved / "eval/a-test.txt.json").exists() and (moved / "eval/b-test.txt.json").exists()


def test_long_rows_are_counted_in_training_and_wrong_in_evaluation(folder, tmp_path, capsys):
    data = write_problems(tmp_path / "a.txt", [*PROBLEMS, Problem("x" * 300, (), "1"), Problem("x" * 225, (), "1")])
    out = run_training(tmp_path / "run", data, "--valid", data, "--max-answer-tokens", 40, model=folder)
    printed = capsys.readouterr().out
    assert "Skipped 2 training rows: longer than 226 tokens" in printed and "1 of 9 questions are too long" in printed
    assert "Warning: 7 questions of validation are also in the training data" in printed
    assert read_json(out / "eval/a.json")["n"] == 9
    too_long, barely = read_lines(out / "eval/a.jsonl")[-2:]
    assert not too_long["correct"] and "longer" in too_long["error"]
    assert 225 + barely["length"] + 2 <= 257  # decoding stops at the model's last position


def test_a_non_finite_loss_names_its_term_and_step_and_is_never_saved(data, tmp_path, monkeypatch):
    real, calls = PMPS.distillation, []

    def poisoned(*arguments):
        calls.append(1)
        return {"distill": real(*arguments)["distill"] * (math.nan if len(calls) == 5 else 1)}  # two groups a step

    monkeypatch.setattr(PMPS, "distillation", poisoned)
    with pytest.raises(SystemExit, match=r"distill.* not finite at step 3"):
        run_training(tmp_path / "run", data, "--max-steps", 9, "--save-every", 2, "--log-every", 100)
    saved = load_file(tmp_path / "run" / checkpoint.CHECKPOINT)
    assert saved["step"] == 2 and all(tensor.isfinite().all() for tensor in saved.values())


def test_a_run_is_never_overwritten_or_resumed_with_other_settings(data, tmp_path):
    out = run_training(tmp_path / "run", data)
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    with pytest.raises(SystemExit, match=r"--resume.*--out"):
        run_training(out, data)
    with pytest.raises(SystemExit, match=r"--seed was 0, not 4; --lr was 0\.003, not 0\.1"):
        run_training(out, data, "--resume", "--lr", 0.1, "--seed", 4)
    with pytest.raises(SystemExit, match=r"rows of --data .*other.txt differ"):
        run_training(out, write_problems(tmp_path / "other.txt", PROBLEMS[1:]), "--resume")
    busy = runs.read_settings(out, out=str(tmp_path / "busy"))
    with runs.claim(busy, {"data_hash": ""}), pytest.raises(SystemExit, match="another process"):
        run_training(tmp_path / "busy", data)
    assert before == {path: path.read_bytes() for path in out.rglob("*.*")}


def test_resume_takes_the_flags_left_out_from_the_run(data, tmp_path):
    out = run_training(tmp_path / "run", data)
    assert resolve({"out": str(out), "resume": True, "micro_batch_size": 2}).group_size == 2
    with pytest.raises(UserError, match="--model was tiny, not .*gpt2; --method was pmps, not cot"):
        resolve({"out": str(out), "resume": True, "model": "gpt2", "method": "cot"})


def test_a_slow_run_is_saved_by_the_clock(data, tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr(train, "LONGEST_UNSAVED", -1)
    monkeypatch.setattr(checkpoint, "save_checkpoint", lambda *arguments: saved.append(arguments[-1]))
    run_training(tmp_path / "run", data)
    assert saved == [1, 2, 3, 4]


def test_a_folder_named_like_a_preset_is_used(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy = shutil.copytree(folder, tmp_path / "Llama-3.2-1B-Instruct")
    assert make_settings(model=copy.name).model == str(copy.resolve())


def test_a_models_folder_is_not_taken_for_a_run(folder, data):
    with pytest.raises(SystemExit, match="already holds"):
        run_training(folder, data)
    with pytest.raises(SystemExit, match="not a run's folder"):
        evaluate.main([str(folder)])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method magic", "invalid choice: 'magic'"),
        ("--latents 0", "needs --latents of 1 or more"),
        ("--temperature -1", "--temperature must be above 0"),
        ("--lr nan", "--lr must be above 0"),
        ("--warmup 3", "--warmup must be 0 or more and below 1"),
        ("--method codi --proto-weight 1", "has no process loss"),
        ("--method cot --latents 2", "has no latents"),
        ("--micro-batch-size 3", "multiple of --group-size"),
        ("--group-size 5", "exceeds --batch-size"),
        ("--data nowhere.csv", "neither a file nor one of the names"),
        ("--max-length 3", "longer than 3 tokens"),
        ("--model nobody/nothing", "cannot load --model"),
        ("--model ./no/such/folder", "cannot load --model"),
        ("--latent 3", "unrecognized arguments"),
    ],
)
def test_a_bad_setting_is_one_line(flags, message, data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("pmps.hub.connection_error", lambda: "no network")
    with pytest.raises(SystemExit) as stop:
        run_training(tmp_path / "run", data, *flags.split())
    text = capsys.readouterr().err if stop.value.code == 2 else stop.value.code
    assert message in text and "\n" not in text.strip() and not (tmp_path / "run").exists()


def failing_with(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_gated_model_says_how_to_get_in_but_a_bad_file_is_found_first(data, tmp_path, monkeypatch):
    gated = OSError("You are trying to access a gated repo.\nMake sure to have access to it")
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", failing_with(gated))
    monkeypatch.setattr("pmps.hub.connection_error", lambda: "")
    with pytest.raises(SystemExit, match=r"Llama-3\.2-1B-Instruct is gated.*hf auth login"):
        run_training(tmp_path / "run", data, model="llama-3.2-1b")
    (tmp_path / "empty.csv").touch()
    with pytest.raises(SystemExit, match=r"empty\.csv is empty"):
        run_training(tmp_path / "run", data, "--test", tmp_path / "empty.csv", model="llama-3.2-1b")


def test_precision_follows_the_hardware(monkeypatch):
    for native, dtype in (False, torch.float32), (True, torch.bfloat16):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda native=native: {"avx512_bf16": native})
        assert choose_precision("auto", torch.device("cpu")) == dtype


def test_presets():
    llama = make_settings(model="meta-llama/Llama-3.2-1B-Instruct")
    assert (llama.latents, llama.proto_weight, llama.alpha_max, llama.distill_weight) == (8, 0.3, 6, 20)
    assert (llama.batch_size, llama.lr, llama.epochs) == (512, 8e-4, 10)
    qwen = make_settings(model="qwen2.5-0.5b", method="codi", lr=1.0)
    assert (qwen.model, qwen.latents, qwen.proto_weight, qwen.lr) == ("Qwen/Qwen2.5-0.5B-Instruct", 6, 0, 1)
    for method in ("codi", "sim-cot"):
        assert make_settings(model="llama-3.2-1b", method=method).latents == 6
    for method in ("cot", "coconut", "colar", "latent-sft", "codi", "sim-cot"):  # Appendix B: "across all experiments"
        assert (make_settings(method=method).weight_decay, make_settings(method=method).warmup) == (0.1, 0.03)
    assert make_settings(model="gpt2").model == "openai-community/gpt2"
    assert (
        make_settings(model="distilgpt2").lr == 3e-3 and make_settings(model="HuggingFaceTB/SmolLM2-135M").latents == 8
    )
    assert make_settings(model="Qwen/Qwen2.5-0.5B").model == "Qwen/Qwen2.5-0.5B"  # the base model is not swapped
    assert make_settings(model="tiny", epochs=2).max_steps == 0


def test_help_shows_the_chosen_presets_defaults(capsys):
    with pytest.raises(SystemExit):
        train.main(["--model", "tiny", "--help"])
    assert "(default: 5000)" in " ".join(capsys.readouterr().out.split())


def test_tensorboard_gets_the_logged_values(data, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    out = run_training(tmp_path / "run", data, "--tracker", "tensorboard")
    logged = events.EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in logged] == losses(out)
