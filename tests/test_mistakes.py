"""Ordinary mistakes and second commands: none may give a wrong result in silence, or lose a file."""

import json
import math
import os
import signal

import pytest
from safetensors.torch import load_file, save_file

from pmps import analyze, evaluate, train
from pmps.data import sources
from pmps.data.problems import Problem
from pmps.run import checkpoint, report

from helpers import PROBLEMS, flags, losses, read_json, read_lines, run_training, write_problems


def stop_at(monkeypatch, call):
    """Make the `call`-th update raise, as a kill would."""
    real, calls = train.Step.__call__, []

    def failing(*arguments):
        calls.append(1)
        if len(calls) == call:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(train.Step, "__call__", failing)
    return pytest.raises(SystemExit, match="130")


def test_a_dry_run_counts_the_rows_without_a_chain_shows_one_and_writes_nothing(data, tmp_path, capsys):
    run_training(tmp_path / "run", data, "--dry-run")
    printed, question = capsys.readouterr().out, PROBLEMS[0].question
    assert "The teacher has no chain in 3 rows" in printed and not (tmp_path / "run").exists()
    assert f"teacher: '{question}<<3*6=18>>The answer is: 16'" in printed
    assert f"student: '{question}<bot>[4 latents]<eot>The answer is: 16'" in printed


@pytest.mark.parametrize(
    ("method", "steps", "message"),
    [("pmps", "It is the owl", "needs a chain for its teacher"), ("cot", "", "no row of --data has one")],
)
def test_a_method_with_nothing_to_learn_from_stops(method, steps, message, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"question": "Which flies?", "steps": steps, "answer": "owl"}))
    with pytest.raises(SystemExit, match=message):
        run_training(tmp_path / "run", tmp_path / "a.jsonl", "--method", method)
    assert len(losses(run_training(tmp_path / "run", tmp_path / "a.jsonl", "--method", "no-cot"))) == 4


def test_a_column_flag_applies_to_the_files_that_have_the_column(data, tmp_path):
    (tmp_path / "odd.csv").write_text("frage,answer\nSay 1.,1\n")
    (tmp_path / "usual.csv").write_text("question,answer\nSay 2.,2\n")
    out = run_training(tmp_path / "run", data, "--question-column", "frage", "--test", *tmp_path.glob("*.csv"))
    assert [read_lines(out / f"eval/{name}.jsonl")[0]["question"] for name in ("odd", "usual")] == ["Say 1.", "Say 2."]
    evaluate.main([str(out), "--data", str(tmp_path / "usual.csv")])  # the run's own flag need not match here
    with pytest.raises(SystemExit, match="no file has a column 'frag'"):
        evaluate.main([str(out), "--data", str(tmp_path / "usual.csv"), "--question-column", "frag"])


def test_a_users_files_in_the_runs_folder_are_never_replaced(data, tmp_path):
    out = tmp_path / "run"
    (out / "eval").mkdir(parents=True)
    test, notes = write_problems(out / "eval/test.jsonl"), out / "README.md"
    notes.write_text("My notes")
    before = test.read_bytes()
    run_training(out, data, "--test", test)
    evaluate.main([str(out)])
    assert test.read_bytes() == before and notes.read_text() == "My notes"
    assert sorted(path.name for path in (out / "eval").iterdir()) == ["eval-test.json", "eval-test.jsonl", "test.jsonl"]

    predictions = out / "eval/eval-test.jsonl"  # nor are predictions, when they are what is being scored
    before = predictions.read_bytes()
    evaluate.main([str(out), "--data", str(predictions), "--answer-column", "target"])
    assert predictions.read_bytes() == before


def test_scoring_another_file_of_the_same_name_keeps_the_first_result(data, tmp_path):
    out, files = run_training(tmp_path / "run", data), []
    for name, problems in ("a", PROBLEMS), ("b", PROBLEMS), ("c", PROBLEMS[:2]):
        (tmp_path / name).mkdir()
        files.append(str(write_problems(tmp_path / name / "test.jsonl", problems)))
    for file in files * 2:
        evaluate.main([str(out), "--data", file])
    found = {path.stem: read_json(path)["source"] for path in out.glob("eval/*.json")}
    assert found == dict(zip(["test", "b-test", "c-test"], files, strict=True))


@pytest.mark.parametrize(("extra", "message"), [([], "already holds a run"), (["--resume"], "--lr was 0.003")])
def test_a_launch_that_is_overtaken_while_starting_leaves_the_other_run_alone(
    extra, message, data, tmp_path, monkeypatch
):
    out, describe = tmp_path / "run", report.describe_run

    def overtaken(*arguments):
        monkeypatch.setattr(report, "describe_run", describe)
        run_training(out, data)
        return describe(*arguments)

    monkeypatch.setattr(report, "describe_run", overtaken)
    with pytest.raises(SystemExit, match=message):
        run_training(out, data, "--lr", 0.5, *extra)
    assert read_json(out / "config.json")["settings"]["lr"] == 0.003


@pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_a_stage_is_saved_stops_the_run(number, data, tmp_path, monkeypatch):
    save, staged = checkpoint.save_weights, ["--method", "colar", "--max-steps", 10]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + number)):
        patch.setattr(checkpoint, "save_weights", lambda *arguments: signal.raise_signal(number) or save(*arguments))
        run_training(tmp_path / "run", data, *staged)
    assert [path.parent.name for path in (tmp_path / "run").rglob("*.safetensors")] == ["00-cot"]
    resumed = run_training(tmp_path / "run", data, *staged, "--resume")
    assert losses(resumed) == losses(run_training(tmp_path / "whole", data, *staged))


@pytest.mark.parametrize(("method", "said"), [("coconut", "end of 04-level1"), ("colar", "step 1 of 01-supervised")])
def test_an_unfinished_curriculum_is_scored_in_its_own_stage(method, said, data, tmp_path, monkeypatch, capsys):
    with stop_at(monkeypatch, 6):
        run_training(tmp_path / "run", data, "--method", method, "--max-steps", 20, "--save-every", 1, "--valid", data)
    evaluate.main([str(tmp_path / "run")])
    assert said in capsys.readouterr().out and read_json(tmp_path / "run/eval/problems.json")["n"] == 7
    analyze.main([str(tmp_path / "run")])
    assert (tmp_path / "run/analysis/curves.png").exists()


def test_latent_sft_says_so_while_it_cannot_answer_yet(data, tmp_path, monkeypatch):
    with stop_at(monkeypatch, 2):
        run_training(tmp_path / "run", data, "--method", "latent-sft", "--max-steps", 8)
    with pytest.raises(SystemExit, match="only its last stage learns to answer"):
        evaluate.main([str(tmp_path / "run"), "--ask", "2+2?"])


def test_latent_sft_counts_its_marks_in_a_rows_length(folder, tmp_path, capsys):
    long = [Problem("Long?", ("x" * length, "1"), "1") for length in (200, 135)]  # the model has 256 positions
    data = write_problems(tmp_path / "a.jsonl", [*PROBLEMS[:2], *long])
    run_training(tmp_path / "run", data, "--method", "latent-sft", "--latents", 4, "--max-steps", 8, model=folder)
    assert "Skipped 1 training rows: longer than 228 tokens" in capsys.readouterr().out


def test_a_run_resumes_with_moved_files_and_a_changed_reader_but_not_other_columns(tmp_path, monkeypatch, capsys):
    data, out = tmp_path / "a.csv", tmp_path / "run"
    data.write_text("question,steps,other,answer\nSix?,<<1+2=3>> <<3*2=6>>,<<2+2=4>> <<4+2=6>>,6\n")
    with stop_at(monkeypatch, 3):
        run_training(out, data, "--valid", data, "--save-every", 1)
    moved = str(data.rename(tmp_path / "b.csv"))
    resume = ["--resume", "--out", str(out), "--data", moved, "--valid", moved]
    with pytest.raises(SystemExit, match="differ from those it was trained on"):
        train.main([*resume, "--steps-column", "other"])
    monkeypatch.setattr(sources, "fingerprint", lambda problems: "as a later version reads them")
    train.main(resume)
    assert "read these rows differently" in capsys.readouterr().out and read_json(out / "eval/b.json")["n"] == 1


def test_a_damaged_log_line_costs_only_that_line(data, tmp_path, monkeypatch):
    out = tmp_path / "run"
    with stop_at(monkeypatch, 4):
        run_training(out, data, "--valid", data, "--save-every", 1)
    lines = (out / "metrics.jsonl").read_bytes().split(b"\n")
    (out / "metrics.jsonl").write_bytes(b"\n".join([lines[0], b'\0\xff{"st', b"[1]", *lines[2:]]))
    analyze.main([str(out)])
    train.main(flags(out, data, "--resume"))
    assert [step for step, _ in losses(out)] == [1, 3, 4]


def test_a_diverged_run_is_analysed_as_far_as_it_can_be(data, tmp_path, capsys):
    out = run_training(tmp_path / "run", data, "--valid", data)
    save_file({name: t * math.nan for name, t in load_file(out / checkpoint.WEIGHTS).items()}, out / checkpoint.WEIGHTS)
    analyze.main([str(out)])
    assert "it has diverged" in capsys.readouterr().out and (out / "analysis/curves.png").exists()
