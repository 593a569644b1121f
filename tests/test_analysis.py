import pytest
import torch

from experiments import compare
from pmps import analyze, evaluate
from pmps.analysis import probes
from pmps.data.problems import Problem
from pmps.data.tokens import tokenize

from helpers import PROBLEMS, flags, make_model, read_json, read_lines, run_training, write_problems


def test_the_summaries_tell_the_two_collapses_apart():
    axes = torch.eye(6)
    alternating = probes.similarity(axes[[0, 1, 0, 1, 0, 1]][None])
    assert [alternating[key] for key in ("odd", "even", "odd_even", "effective_rank")] == pytest.approx([1, 1, 0, 2])
    tail = probes.similarity(axes[[0, 1, 2, 3, 3, 3]][None])
    assert [tail[key] for key in ("head", "tail", "mean")] == pytest.approx([0, 1, 3 / 15])
    assert probes.similarity(axes[None])["effective_rank"] == pytest.approx(6)
    assert probes.similarity(axes[None, :1])["mean"] is None


@pytest.mark.parametrize("method", ["pmps", "pccot", "coconut"])
def test_feeding_a_questions_own_latents_gives_its_own_answer(method, monkeypatch):
    model = make_model(method=method, latents=4)
    for name, parameter in model.projection.named_parameters():  # or its biases make every question's latents alike
        parameter.data *= 0 if "bias" in name else 5
    answers = evaluate.generate(model, [problem.question for problem in PROBLEMS])
    problems = [Problem(p.question, (), answer.text) for p, answer in zip(PROBLEMS, answers, strict=True)]
    examples = tokenize(problems, model.backbone.text)
    monkeypatch.setattr(probes, "is_correct", lambda output, problem: output == problem.answer)
    accuracy = probes.interventions(model, examples, probes.collect(model, [e.question for e in examples])[1])
    assert accuracy["own"] == 1 and accuracy["zeroed"] < 1 and accuracy["swapped"] < 1


def test_analyze_writes_its_figures_and_numbers(data, tmp_path):
    folders = [run_training(tmp_path / m, data, "--valid", data, "--method", m) for m in ("pmps", "codi", "cot")]
    analyze.main([*map(str, folders), "--out", str(tmp_path / "out")])
    figures = {"similarity", "interventions", "top_tokens", "matchings", "prototypes", "curves"}
    assert {path.stem for path in (tmp_path / "out").glob("*.png")} == figures
    results = read_json(tmp_path / "out/analysis.json")
    assert results["cot"] == {} and "prototypes" not in results["codi"]
    view = results["pmps"]["prototypes"]
    assert sum(view["cot_usage"]) == pytest.approx(1) and len(view["nearest_tokens"]) == 16
    assert all(sum(row) == pytest.approx(1) for case in view["matching"] for row in case["weights"])
    assert results["pmps"]["accuracy"]["own"] == read_json(folders[0] / "eval/problems.json")["accuracy"]


def test_the_table_gives_mean_spread_and_each_seed():
    text = compare.table({"a": [{"toy, %": 90.0}, {"toy, %": 100.0}], "b": [{"toy, %": 20.0, "cosine of h": 0.5}]})
    assert text.splitlines()[2:] == ["| a | 95.0 ± 7.1 |  | 90.0, 100.0 |", "| b | 20.0 | 0.50 | 20.0 |"]


def test_the_shares_count_the_questions_that_show_each_collapse():
    axes = torch.eye(6)
    found = probes.similarity(torch.stack([axes[[0, 1, 0, 1, 0, 1]], *[axes[[0, 1, 2, 3, 3, 3]]] * 3]))
    assert (found["odd_even_share"], found["tail_share"]) == (0.25, 0.75)


def test_analyze_samples_its_questions_by_seed(data, tmp_path):
    out, shown = run_training(tmp_path / "run", data, "--valid", data), []
    for seed in "001":
        analyze.main([str(out), "--limit", "2", "--seed", seed])
        shown.append({case["question"] for case in read_json(out / "analysis/analysis.json")["run"]["top_tokens"]})
    assert shown[0] == shown[1] != shown[2] and shown[0] != {problem.question for problem in PROBLEMS[:2]}


def test_the_health_figures_of_a_model_that_has_learnt_its_rows(data, tmp_path, capsys):
    many = write_problems(tmp_path / "many.txt", PROBLEMS * 100)
    longer = [
        "--max-steps",
        150,
        "--batch-size",
        8,
        "--group-size",
        8,
        "--max-chain-tokens",
        60,
        "--max-answer-tokens",
        8,
    ]
    out = run_training(tmp_path / "run", many, "--valid", data, *longer)
    last = read_lines(out / "metrics.jsonl")[-1]
    assert last["valid_accuracy"] == last["valid_teacher_accuracy"] == 1
    assert last["valid_proto"] < last["valid_swapped_proto"] and last["valid_cosine"] < 1 < last["valid_rank"] <= 4
    assert "step 150: validation accuracy 100.0% (latents swapped " in capsys.readouterr().out


def test_steps_to_90_percent_count_from_when_it_stays_there():
    log = [{"step": 10 * i, "valid_accuracy": a} for i, a in enumerate([0.2, 0.95, 0.5, 0.9, 1.0], 1)]
    assert (compare.steps_to_reach(log, 0.9), compare.steps_to_reach(log[:3], 0.9)) == (40, None)
    rows = [{"toy, %": 99.0, compare.STEPS: 40}, {"toy, %": 50.0, compare.STEPS: None}]
    assert "| 40 (1 of 2 seeds) |" in compare.table({"a": rows})


def test_compare_skips_finished_runs_and_refuses_other_flags(data, tmp_path):
    arguments = ["pair", "--seeds", "0", *flags(tmp_path / "out", data, "--valid", data)]
    compare.main(arguments)
    weights = tmp_path / "out/pmps-seed0/weights.safetensors"
    written, text = weights.stat().st_mtime_ns, (tmp_path / "out/pair.md").read_text("utf-8")
    assert "| codi |" in text and "swapped" in text and (tmp_path / "out/pair.png").exists()
    compare.main(arguments)
    assert weights.stat().st_mtime_ns == written and (tmp_path / "out/pair.md").read_text("utf-8") == text
    with pytest.raises(SystemExit, match="--max-steps was 4, not 5"):
        compare.main([*arguments, "--max-steps", "5"])
