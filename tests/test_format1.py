"""Run folders that version 0.1 (commit 334de3b) wrote. Their eval/ files hold the answers that it gave."""

import shutil

import pytest

from pmps import analyze, evaluate, train

from helpers import ROOT, read_json, read_lines

FINISHED = ["finished", "pccot", "sim-cot", "colar", "latent-sft", "staged-finished"]


@pytest.fixture(autouse=True)
def copied(tmp_path, monkeypatch):
    """The runs name their files by where those were then, so every command also has to give the new places."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format1", tmp_path / "format1"))
    for config in (tmp_path / "format1").glob("*/config.json"):
        config.write_text(config.read_text().replace("/tmp/format1", str(tmp_path / "gone")))
    return tmp_path / "format1"


def resume(name, data="problems.txt"):
    train.main(["--resume", "--out", name, "--model", "model", "--data", data, "--valid", data])


@pytest.mark.parametrize("name", [*FINISHED, "unfinished"])
def test_it_gives_the_same_answers(name, copied):
    def answers():
        return [(row["output"], row["length"]) for row in read_lines(copied / name / "eval/problems.jsonl")]

    before = answers()
    evaluate.main([name, "--model", "model", "--data", "problems.txt"])
    assert "source" in read_json(copied / name / "eval/problems.json")  # so it was written anew
    assert answers() == before and len(set(before)) > 1


def test_an_unfinished_run_resumes_under_the_new_loss_and_says_so_once(copied, capsys, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(train.Step, "__call__", lambda *_: exit(1))
        resume("unfinished")
    resume("unfinished")
    assert capsys.readouterr().out.count("continues under today's") == 1
    config, rows = read_json(copied / "unfinished/config.json"), read_lines(copied / "unfinished/metrics.jsonl")
    assert (config["format"], config["began_in_format"]) == (2, 1)
    assert [row["step"] for row in rows] == list(range(1, 81))
    assert rows[70]["ce_teacher"] == pytest.approx(rows[69]["ce_teacher"], rel=0.02)  # it went on from the checkpoint


def test_an_unfinished_staged_run_is_scored_and_resumes(copied, capsys):
    evaluate.main(["staged-unfinished", "--model", "model", "--data", "problems.txt"])
    assert "checkpoint at step 54 of 01-supervised" in capsys.readouterr().out
    resume("staged-unfinished")
    assert "continues under" not in capsys.readouterr().out
    # The fixture `colar` is the same run, finished by version 0.1 itself.
    resumed, whole = (read_lines(copied / name / "metrics.jsonl")[-1] for name in ("staged-unfinished", "colar"))
    assert resumed["step"] == 80 and resumed["loss"] == pytest.approx(whole["loss"], rel=1e-3)


def test_rows_that_are_read_better_now_resume_but_other_rows_do_not(copied, capsys):
    with pytest.raises(SystemExit, match="differ from those it was trained on"):
        resume("unfinished-prose")
    (copied / "edited.txt").write_text((copied / "problems.txt").read_text("utf-8").replace("Ann", "Bo"), "utf-8")
    with pytest.raises(SystemExit, match="differ from those it was trained on"):
        resume("unfinished", "edited.txt")
    resume("unfinished-prose", "prose.txt")
    assert "read these rows differently" in capsys.readouterr().out
    assert (copied / "unfinished-prose/weights.safetensors").exists()


def test_a_finished_run_keeps_its_record_and_its_analysis_says_which_loss_trained_it(copied, capsys):
    before = (copied / "finished/config.json").read_bytes()
    resume("finished")
    assert (copied / "finished/config.json").read_bytes() == before
    analyze.main(["finished", "--model", "model", "--data", "problems.txt"])
    assert "trained under version 0.1's loss" in capsys.readouterr().out
