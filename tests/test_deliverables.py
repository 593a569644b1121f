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

from helpers import ROOT, command, flags


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(data, tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, source], check=True)  # by way of the sdist
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"pmps"}

    # A clean environment with only what the wheel asks for. torch is pinned to the build in use here.
    venv.create(tmp_path / "env", with_pip=True)
    scripts = Path(sysconfig.get_path("scripts", "venv", {"base": tmp_path / "env"}))
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments):
        return subprocess.check_output([scripts / program, *map(str, arguments)], cwd=tmp_path, env=clean, text=True)

    run("pip", "install", "--quiet", "--no-compile", f"torch=={sys.modules['torch'].__version__.split('+')[0]}", wheel)
    (tmp_path / "model.py").write_text("raise SystemExit('the user has a model.py too')")
    run("pmps", "train", *flags("run", data))
    assert "95% interval" in run("pmps", "evaluate", "run", "--data", data)
    assert "effective rank" in run("pmps", "analyze", "run", "--data", data)
    code = "from pmps.sinkhorn import sinkhorn; import pmps.psa, pmps.prototypes, importlib.util as u;"
    assert run("python", "-Ic", code + "print(any(map(u.find_spec, 'model train evaluate data'.split())))") == "False\n"


@pytest.mark.slow
def test_the_notebook_runs_offline_and_its_model_learns(monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = nbformat.read(ROOT / "tutorial.ipynb", 4)
    solutions = [code for cell in notebook.cells for code in re.findall(r"```python\n(.*?)```", cell.source, re.DOTALL)]
    learned = "assert evaluate.summarize(evaluate.predict(model, test))['accuracy'] > 0.6"  # no-cot stays under 0.5
    notebook.cells += [nbformat.v4.new_code_cell(code) for code in [*solutions, learned]]
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": ROOT}}).execute()
    assert len(solutions) == 2 and all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")


def test_the_notebook_is_stored_with_its_outputs():
    stored = (ROOT / "tutorial.ipynb").read_bytes()
    assert len(stored) < 2e6 and stored.count(b"image/png") >= 10


@pytest.mark.slow
def test_the_benchmark_runs_offline_and_ends_in_json():
    small = ["--offline", "--batch-size", "2", "--steps", "1", "--questions", "2", "--parts", "train", "answer"]
    printed = subprocess.check_output(command("experiments/speed.py", *small), env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert {"train", "train_plain", "train_speedup", "latency_vs_cot"} <= json.loads(printed.splitlines()[-1]).keys()


def test_the_docs_links_and_flags_exist():
    sources = "".join(path.read_text("utf-8") for path in [*ROOT.glob("*.py"), *ROOT.glob("experiments/*.py")])
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        assert [link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()] == []
        named = set(re.findall(r"(?<![\w-])--(?:no-)?([a-z][\w-]*)", text)) - {"nproc-per-node", "help"}
        assert [
            name for name in named if f"--{name}" not in sources and f" {name.replace('-', '_')}:" not in sources
        ] == []
