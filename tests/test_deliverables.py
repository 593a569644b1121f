"""The wheel, the notebook and the benchmark, run as a user would run them."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from helpers import ROOT, command, flags

PUBLIC_NAMES = """
import importlib.util, sys
path = list(sys.path)
import pmps
from pmps.model import PMPS, collate
from pmps.prototypes import PrototypeHead, cross_prediction_loss, matching
from pmps.psa import annealed_alpha, positional_bias
from pmps.sinkhorn import sinkhorn

run, problems = pmps.load("run", latents=2), pmps.read("toy", split="test")[:3]
questions = [problem.question for problem in problems]
assert run.answer(questions)[0] == run.ask(questions[0]) and run.latents(questions).shape == (3, 2, 64)
assert pmps.is_correct(problems[0].answer, problems[0])
lm, tokenizer = pmps.tiny_model()
model = PMPS(lm, latents=6)
batch = collate([{"question": p.question, "cot": p.cot, "answer": p.answer} for p in problems], tokenizer)
model(**batch, progress=0.5)["loss"].backward()
assert len(model.generate(questions, tokenizer)) == 3 and model.states(**batch)[0].shape == (3, 6, 64)
assert sys.path == path and not any(map(importlib.util.find_spec, "train evaluate analyze psa".split()))
print(pmps.__file__)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("clone") / "source", ignore=ignored)


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    """Runs a program of a clean environment that has only what the wheel asks for. torch is the build in use here."""
    root = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "build", "--outdir", root, source], check=True)  # by way of the sdist
    (wheel,) = root.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"pmps"}
    venv.create(root / "env", with_pip=True)
    scripts = Path(sysconfig.get_path("scripts", "venv", {"base": root / "env"}))
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    clean["PATH"] = f"{scripts}{os.pathsep}{clean['PATH']}"

    def run(folder, program, *arguments, **variables):
        command = [scripts / program, *map(str, arguments)]
        return subprocess.check_output(command, cwd=folder, env=clean | variables, text=True)

    run(root, "pip", "install", "--quiet", "--no-compile", f"torch=={torch.__version__.split('+')[0]}", wheel)
    return run


def assert_usable(installed, folder, data):
    for name in ("model", "config", "data"):
        (folder / f"{name}.py").write_text("raise SystemExit('the user has a file of this name too')")
    installed(folder, "pmps", "train", *flags("run", data))
    assert "95% interval" in installed(folder, "pmps", "evaluate", "run", "--data", data)
    assert "effective rank" in installed(folder, "pmps", "analyze", "run", "--data", data)
    assert "site-packages" in installed(folder, "python", "-c", PUBLIC_NAMES)


@pytest.mark.slow
def test_the_wheel_works_beside_a_users_own_files(installed, data, tmp_path):
    assert_usable(installed, tmp_path, data)


@pytest.mark.slow
def test_the_notebook_runs_offline_from_the_wheel_and_its_models_learn(installed, tmp_path):
    import nbformat

    notebook = nbformat.read(ROOT / "tutorial.ipynb", 4)
    solutions = [code for cell in notebook.cells for code in re.findall(r"```python\n(.*?)```", cell.source, re.DOTALL)]
    learned = "assert 'site-packages' in pmps.__file__ and accuracy(models['PMPS'], test) > 0.6"  # chance is 0.2
    notebook.cells += [nbformat.v4.new_code_cell(code) for code in [*solutions, learned, "open('finished', 'w')"]]
    nbformat.write(notebook, tmp_path / "tutorial.ipynb")
    installed(tmp_path, "pip", "install", "--quiet", "--no-compile", "nbclient", "ipykernel")
    installed(tmp_path, "jupyter", "execute", "tutorial.ipynb", HF_HUB_OFFLINE="1")
    assert len(solutions) == 2 and (tmp_path / "finished").exists()


@pytest.mark.slow
def test_it_installs_from_a_git_url_too(installed, source, data, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "A copy"]):
        subprocess.run(["git", *arguments], cwd=source, check=True, capture_output=True)
    installed(tmp_path, "pip", "install", "--quiet", "--force-reinstall", "--no-deps", f"git+{source.as_uri()}")
    assert_usable(installed, tmp_path, data)


def test_the_root_holds_only_the_method():
    names = {path.stem for path in ROOT.glob("*.py")}
    assert names == {"sinkhorn", "prototypes", "psa", "model", "train", "evaluate", "analyze"}


def test_the_notebook_is_stored_with_its_outputs():
    stored = (ROOT / "tutorial.ipynb").read_bytes()
    assert len(stored) < 2e6 and stored.count(b"image/png") >= 10


@pytest.mark.slow
def test_the_benchmark_runs_offline_and_ends_in_json():
    small = ["--offline", "--batch-size", "2", "--steps", "1", "--questions", "2", "--parts", "train", "answer"]
    printed = subprocess.check_output(command("experiments/speed.py", *small), env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert {"train", "train_plain", "train_speedup", "latency_vs_cot"} <= json.loads(printed.splitlines()[-1]).keys()


def test_the_docs_links_and_flags_exist():
    sources = "".join(
        path.read_text("utf-8")
        for path in [*ROOT.glob("*.py"), *ROOT.glob("pmps/*.py"), *ROOT.glob("experiments/*.py")]
    )
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        assert [link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()] == []
        named = set(re.findall(r"(?<![\w-])--(?:no-)?([a-z][\w-]*)", text)) - {"nproc-per-node", "help", "deps"}
        assert [
            name for name in named if f"--{name}" not in sources and f" {name.replace('-', '_')}:" not in sources
        ] == []
