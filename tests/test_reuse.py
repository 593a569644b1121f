"""What users do with a trained run: load it, share it, continue it, and score it in other ways."""

import re
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

import pmps
from pmps import analyze, evaluate, train
from pmps.run import checkpoint

from helpers import PROBLEMS, ROOT, close, losses, make_lm, read_json, read_lines, run_training, write_problems

QUESTIONS = [problem.question for problem in PROBLEMS]
SMALL = ["--latents", 2, "--lora-rank", 4, "--precision", "float32"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, folder):
    root = tmp_path_factory.mktemp("trained")
    data = write_problems(root / "problems.txt")
    return run_training(root / "run", data, "--valid", data, *SMALL, "--keep-every", 2, "--lr", 0.05, model=folder)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def test_the_api_gives_the_answers_of_evaluate(run):
    loaded, rows = pmps.load(run), read_lines(run / "eval/problems.jsonl")
    answers = loaded.answer(QUESTIONS)
    assert answers == [row["output"].removeprefix("The answer is:").strip() for row in rows]
    assert loaded.ask(QUESTIONS[2]) == answers[2] and loaded.answer([]) == []
    assert loaded.latents(QUESTIONS).shape == (7, 2, 16)
    close(pmps.load(run, latents=5).latents(QUESTIONS)[:, :2], loaded.latents(QUESTIONS))
    assert [pmps.is_correct(given, PROBLEMS[0]) for given in ("16", "The answer is: 16", "17")] == [True, True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: pmps.load(run, lr=1), "lr cannot change"),
        (lambda run: pmps.load(run, latents=0), "1 or more"),
        (lambda run: pmps.load(run, device="abacus"), "--device must be one of"),
        (lambda run: pmps.load(run, compression=3), "only colar"),
        (lambda run: pmps.load(run / "eval"), "not a run's folder"),
        (lambda run: pmps.load(run).answer("2+2?"), "a list of questions"),
        (lambda run: pmps.load(run).ask("x" * 300), "longer than"),
        (lambda run: pmps.read("toy", split="dev"), "split must be"),
    ],
)
def test_the_api_names_a_mistake(run, call, message):
    with pytest.raises(pmps.UserError, match=message):
        call(run)


def test_a_run_loads_by_hub_id_and_carries_a_model_card(run, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--someone--eggs", "0" * 40
    shutil.copytree(run, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert pmps.load("someone/eggs").answer(QUESTIONS) == pmps.load(run).answer(QUESTIONS)
    with pytest.raises(pmps.UserError, match="neither a folder nor a run on .* is set"):
        pmps.load("someone/else")
    card = huggingface_hub.ModelCard((run / "README.md").read_text("utf-8"))
    assert "pmps" in card.data.tags and "| problems | 7 |" in card.text


def test_another_number_of_latents_is_scored_under_its_own_name(run):
    before = (run / "eval/problems.jsonl").read_bytes()
    evaluate.main([str(run), "--latents", "5"])
    assert (run / "eval/problems.jsonl").read_bytes() == before
    assert read_json(run / "eval/problems-latents5.json")["mean_length"] > 5 + len("The answer is:") - 2


def test_colar_is_scored_at_another_compression_and_reports_its_caps(data, tmp_path, capsys):
    out = run_training(tmp_path / "run", data, "--valid", data, "--method", "colar", "--latents", 2)
    evaluate.main([str(out), "--compression", "4"])
    result, printed = read_json(out / "eval/problems-compression4.json"), capsys.readouterr().out
    assert result["hit_latent_cap"] > 0 and result["hit_token_cap"] > 0
    assert f"{result['hit_latent_cap']} of 7 questions ran out of latents" in printed and "were cut off" in printed
    assert read_lines(out / "eval/problems-compression4.jsonl") != read_lines(out / "eval/problems.jsonl")


def test_kept_weights_open_like_a_run(run, tmp_path):
    assert sorted(path.name for path in run.glob("step-*")) == ["step-2", "step-4"]
    assert (run / "step-4" / checkpoint.ADAPTER).read_bytes() == (run / checkpoint.ADAPTER).read_bytes()
    assert not torch.allclose(pmps.load(run / "step-2").latents(QUESTIONS), pmps.load(run).latents(QUESTIONS))
    evaluate.main([str(run / "step-2")])
    analyze.main([str(run / "step-2")])
    assert read_json(run / "step-2/eval/problems.json")["n"] == 7 and (run / "step-2/analysis/curves.png").exists()


def test_weights_kept_during_a_curriculum_remember_their_stage(data, tmp_path):
    out = run_training(tmp_path / "run", data, "--method", "coconut", "--max-steps", 20, "--keep-every", 5)
    assert [pmps.load(out / f"step-{step}").model.latents for step in (5, 10, 20)] == [2, 4, 4]
    assert [step for step, _ in losses(out / "step-10")] == list(range(1, 11))


def test_init_from_continues_with_the_runs_settings_on_other_data(run, tmp_path, capsys):
    other, out = write_problems(tmp_path / "other.txt", PROBLEMS[:5]), tmp_path / "more"
    train.main(["--init-from", str(run), "--data", str(other), "--max-steps", "1", "--lr", "1e-9", "--out", str(out)])
    settings, printed = read_json(out / "config.json")["settings"], capsys.readouterr().out
    assert (settings["latents"], settings["lora_rank"], settings["batch_size"], settings["valid"]) == (2, 4, 4, "")
    assert "backbone (16)" in printed and "New tensors: none" in printed
    for name in (checkpoint.WEIGHTS, checkpoint.ADAPTER):
        close(load_file(out / name), load_file(run / name), 1e-6)


def test_init_from_with_another_method_says_what_is_new(folder, data, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cot = run_training(tmp_path / "cot", data, "--method", "cot", "--lora-rank", 4, model=folder)
    train.main(["--init-from", str(cot), "--method", "pmps", "--max-steps", "1"])
    assert "New tensors: bot (1), eot (1), projection (6), head (6)" in capsys.readouterr().out
    (out,) = tmp_path.glob("runs/*-pmps-seed0-from-cot")
    settings = read_json(out / "config.json")["settings"]
    assert (settings["latents"], settings["lora_rank"], settings["lr"]) == (6, 4, 3e-3)
    for flags in (["--lora-rank", "8"], ["--lora-rank", "0"], ["--lora-alpha", "1"]):
        with pytest.raises(SystemExit, match="does not fit"):
            train.main(["--init-from", str(cot), *flags])


def test_a_moved_model_can_be_named_but_another_model_is_refused(folder, data, tmp_path):
    here = shutil.copytree(folder, tmp_path / "here")
    out = run_training(tmp_path / "run", data, "--valid", data, *SMALL, model=here)
    expected, moved = pmps.load(out).answer(QUESTIONS), here.rename(tmp_path / "moved")
    assert pmps.load(out, model=moved).answer(QUESTIONS) == expected
    train.main(["--resume", "--out", str(out), "--model", str(moved), "--valid", str(shutil.copy(data, moved))])
    for part in make_lm("gpt2", initializer_range=0.1):
        part.save_pretrained(tmp_path / "other")
    for command, flags in (evaluate, [str(out)]), (train, ["--resume", "--out", str(out)]):
        with pytest.raises(SystemExit, match="has other weights"):
            command.main([*flags, "--model", str(tmp_path / "other")])


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_manuals_snippet_loads_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train.main(["--model", "tiny", "--max-steps", "1", "--valid", "toy", "--max-answer-tokens", "2"])
    names = {}
    exec(snippets("docs/api.md")[0], names)
    assert names["states"].shape == (100, 4, 64) and len(names["answers"]) == 100 and names["fewer"].model.latents == 2


def test_the_manuals_snippet_of_the_process_loss_trains_both_sides():
    torch.manual_seed(0)
    latents, teacher = torch.randn(4, 6, 768, requires_grad=True), torch.randn(4, 20, 768, requires_grad=True)
    column = torch.arange(20)
    mask = (column >= torch.tensor([[3], [7], [5], [9]])) & (column < torch.tensor([[9], [15], [5], [10]]))
    names = {"latent_states": latents, "teacher_states": teacher, "cot_mask": mask, "step": 3, "total_steps": 10}
    names["loss"] = torch.zeros(())
    exec(snippets("docs/api.md")[-1], names)
    names["loss"].backward()
    assert latents.grad.abs().sum(-1).all() and teacher.grad[mask].abs().sum(-1).all()
    assert not teacher.grad[~mask].any()
    assert names["head"].prototypes.grad.any()
