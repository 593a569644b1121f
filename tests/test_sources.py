"""The Hub's loaders, through the real `datasets` on local folders with the same splits and columns."""

import socket
import subprocess
import sys
import types

import pytest

from pmps import evaluate, train
from pmps.data import sources
from pmps.data.problems import Problem
from pmps.data.toy import toy_split
from pmps.engine import loading
from pmps.errors import UserError
from pmps.hub import offline_unless_reachable

from helpers import ONE_THREAD, ROOT, command, read_json, write_problems

datasets, pyarrow = pytest.importorskip("datasets"), pytest.importorskip("pyarrow")
pytest.importorskip("pyarrow.parquet")
STEPS = ("<<1+1=2>>", "<<2*3=6>>")
ROWS = {
    "gsm8k-aug": lambda q: {"question": q, "steps": list(STEPS), "answer": "6"},
    "gsm8k-aug-nl": lambda q: {"question": q, "steps": ["Add.", "Triple."], "answer": "6"},
    "gsm8k": lambda q: {"question": q, "answer": "First <<1+1=2>>2.\nThen <<2*3=6>>6.\n#### 6"},
    "gsm-hard": lambda q: {"input": q, "code": "return 6", "target": 6.0},
    "svamp": lambda q: {"ID": "1", "Body": q.split()[0], "Question": q.split()[1], "Answer": "6", "Type": "Sum"},
    "multiarith": lambda q: {"question": f" {q} ", "final_ans": "6"},
    "math": lambda q: {"problem": q, "solution": r"Add. So $\boxed{6}$.", "level": "Level 1", "type": "Algebra"},
}
SPLITS = dict.fromkeys(ROWS, ("train", "test")) | {"gsm-hard": ("train",)}
SPLITS |= dict.fromkeys(("gsm8k-aug", "gsm8k-aug-nl"), ("train", "validation", "test"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    for name, row in ROWS.items():
        config = "main" if name == "gsm8k" else "default"
        (tmp_path / name / config).mkdir(parents=True)
        card = f"---\nconfigs:\n- config_name: {config}\n  data_files:\n"
        for split in SPLITS[name]:
            rows = [row(f"{split} {i}?") for i in range(3)]
            rows += [rows[0] | {"answer": None}] * (name == "gsm8k-aug" and split == "train")
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / name / config / f"{split}.parquet")
            card += f"  - split: {split}\n    path: {config}/{split}.parquet\n"
        (tmp_path / name / "README.md").write_text(card + "---\n")
        monkeypatch.setitem(sources.HUB, name, sources.HUB[name]._replace(repository=str(tmp_path / name)))


def test_every_hub_set_loads(hub):
    for name in sources.HUB:
        problems = sources.load(name, "test")
        assert [(p.question, p.answer) for p in problems] == [(f"{SPLITS[name][-1]} {i}?", "6") for i in range(3)]
    tally = sources.Tally()
    assert sources.load("gsm8k-aug", "train", tally=tally)[0] == Problem("train 0?", STEPS, "6")
    assert tally.skipped == {"gsm8k-aug: no answer": 1}
    assert sources.load("gsm8k", "train")[0].steps == STEPS
    assert sources.load("gsm8k-aug-nl", "valid")[0] == Problem("validation 0?", ("Add.", "Triple."), "6")
    with pytest.raises(UserError, match="test set only"):
        sources.load("gsm-hard", "train")


def test_the_papers_run_needs_no_other_flag(hub, folder, tmp_path, monkeypatch, capsys):
    real = loading.load_pretrained
    monkeypatch.setattr(loading, "load_pretrained", lambda name: real(str(folder)))
    monkeypatch.chdir(tmp_path)
    train.main(["--model", "gpt2"])
    printed, out = capsys.readouterr().out, tmp_path / "runs/gpt2-pmps-seed0"
    assert printed.count("validation accuracy") == 40
    assert "batch 256, micro-batch" in printed and "group 32" in printed and "Skipped 1 training rows" in printed
    assert all(figure in printed for figure in ("paper's", "44.35%", "10.46%", "48.33%", "96.67%", "49.95%"))
    assert {path.stem for path in out.glob("eval/*.json")} == {"gsm8k-aug", "gsm-hard", "svamp", "multiarith"}
    stated = {"latents": 6, "prototypes_per_latent": 4, "proto_weight": 0.5, "alpha_max": 2, "distill_weight": 1}
    stated |= {"epsilon": 0.05, "sinkhorn_iterations": 3, "match_temperature": 0.3, "temperature": 0.1, "lr": 3e-3}
    stated |= {"weight_decay": 0.1, "warmup": 0.03, "clip": 2, "lora_rank": 128, "lora_alpha": 32, "lora_dropout": 0.1}
    assert stated.items() <= read_json(out / "config.json")["settings"].items()

    # The paper's figures belong to its own test sets, whole, and to a model trained on its data.
    mine = str(write_problems(tmp_path / "svamp.jsonl"))
    for flags in (["--data", mine], ["--limit", "2"], ["--latents", "3"]):
        evaluate.main([str(out), *flags, "--max-answer-tokens", "2"])
    train.main(["--model", "gpt2", "--data", mine, "--test", "svamp", "--max-steps", "1", "--out", "other"])
    assert "paper's" not in capsys.readouterr().out


def test_only_the_named_test_sets_lose_their_double_spaces(monkeypatch, tmp_path):
    rows = datasets.Dataset.from_list([{"question": "One.  Two?", "answer": "2"}])
    monkeypatch.setattr(sources, "download", lambda *_: {"train": rows, "test": rows})
    assert {sources.load(name, "test")[0].question for name in sources.BENCHMARKS} == {"One. Two?"}
    file = write_problems(tmp_path / "svamp.jsonl", sources.load("svamp", "train"))
    assert sources.load(str(file), "test")[0].question == "One.  Two?"


def test_the_users_offline_setting_holds_and_a_failed_connection_gives_its_cause(monkeypatch):
    monkeypatch.setattr("pmps.hub.connection_error", lambda: "certificate has expired")
    for offline, cause in (True, "is set"), (False, "certificate has expired"):
        library = types.SimpleNamespace(HF_HUB_OFFLINE=offline)
        with offline_unless_reachable("someone/rows", library) as obstacle:
            assert library.HF_HUB_OFFLINE and cause in obstacle
        assert offline == library.HF_HUB_OFFLINE


@pytest.mark.parametrize(("flags", "advice"), [([], "--data FILE"), (["--data", "toy"], "a folder")])
def test_an_unreachable_hub_is_one_line_and_nothing_is_substituted(flags, advice, tmp_path):
    with socket.socket() as closed:  # bound but not listening, so it refuses
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path / "hf")}
        hub["HF_HUB_OFFLINE"] = "0"
        done = subprocess.run(
            command("train.py", *flags), cwd=tmp_path, env=ONE_THREAD | hub, capture_output=True, text=True
        )
    assert done.returncode == 1 and "Traceback" not in done.stderr and not (tmp_path / "runs").exists()
    assert advice in done.stderr and "--model tiny" in done.stderr and "Retrying" not in done.stderr


def test_files_and_the_built_in_task_load_without_datasets(data, tmp_path):
    flags = f"--model tiny --data toy {data} --max-steps 1 --out {tmp_path / 'run'}".split()
    code = f"import sys; sys.modules['datasets'] = None; import train; train.main({flags})"
    assert b"44,370 training rows" in subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=ONE_THREAD)


def test_the_built_in_task_is_right_and_held_out():
    splits = {split: toy_split(split) for split in ("train", "valid", "test")}
    assert sources.count_shared(splits["train"], splits).keys() == {"train"}
    assert len(splits["test"]) == 1687 and not set(splits["test"]) & set(splits["valid"])
    for problem, written in zip(splits["test"], toy_split("test", equations=True), strict=True):
        q = problem.question
        assert problem.answer == problem.steps[-1] == str(eval(f"(({q[:3]}){q[3:5]}){q[5:7]}") % 5)
        assert written.question == q and written.steps[0] == f"<<{q[:3]}={problem.steps[0]}>>"
