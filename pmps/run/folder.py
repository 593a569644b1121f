"""A run's folder: its config.json, and the rules that keep one run from overwriting another."""

import dataclasses
import json
import platform
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pmps.errors import UserError
from pmps.run import parallel
from pmps.run.checkpoint import is_finished
from pmps.run.files import write_json
from pmps.settings import Settings, flag, make_settings

FORMAT = 2  # docs/runs.md describes it
VERSION = "0.2.0"


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        written = config["format"]
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{folder} is not a run's folder: it has no config.json written by train.py") from None
    if written not in (1, FORMAT):
        raise UserError(f"{folder} has format {written} and this code reads formats 1 to {FORMAT}: upgrade it")
    return config


def read_settings(folder: Path, **changes: Any) -> Settings:
    return make_settings(**read_config(folder)["settings"] | {"out": str(folder)} | changes)


def resolve(given: dict[str, Any]) -> Settings:
    """The settings for the flags `given`. With --resume, those left out keep the run's values."""
    out = Path(given.get("out") or make_settings(**given).out)
    config = out / "config.json"
    if given.get("resume") and (config.exists() or has_progress(out)):
        check_settings(out, given)
        return read_settings(out, **given)
    # A run that failed before its first step has nothing to lose, and may be replaced.
    if has_progress(out) or (config.exists() and b'"data_hash"' not in config.read_bytes()):
        raise UserError(f"{out} already holds a run or a model: continue it with --resume, or choose another --out")
    return make_settings(**given)


def check_settings(out: Path, given: dict[str, Any], also: tuple[str, ...] = ()) -> None:
    """Stop if the values `given` would change the objective of the run in `out`."""
    saved = vars(read_settings(out))
    fixed = [item.name for item in dataclasses.fields(Settings) if not item.metadata.get("free")]
    if "model" in given:
        given = given | {"model": make_settings(model=given["model"]).model}  # by its full name
    changed = [name for name in (*fixed, *also) if given.get(name, saved[name]) != saved[name]]
    if changed:
        differences = "; ".join(f"{flag(name)} was {saved[name]}, not {given[name]}" for name in changed)
        raise UserError(f"cannot resume {out}: {differences}. Keep those, or choose another --out")


def has_progress(folder: Path) -> bool:
    patterns = ("*.safetensors", "metrics.jsonl", "*/*.safetensors", "*/metrics.jsonl")
    return any(any(folder.glob(pattern)) for pattern in patterns)


def stage_folders(run: Path) -> list[Path]:
    """00-NAME, 01-NAME and so on, in order."""
    found = [path for path in run.glob("[0-9][0-9]*-*/") if path.name.partition("-")[0].isdigit()]
    return sorted(found, key=lambda path: int(path.name.partition("-")[0]))


def check_data(settings: Settings, data_hash: str) -> None:
    out = Path(settings.out)
    if settings.resume and has_progress(out) and (config := read_config(out))["data_hash"] != data_hash:
        raise UserError(
            f"cannot resume {out}: the rows of --data {' '.join(settings.data)} differ from those it was trained on "
            f"({' '.join(config['settings']['data'])} as it was then). Restore them, or choose another --out"
        )


def commit() -> str | None:
    """The commit of the clone that this code runs from, marked if it has been edited. None when installed."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not (root / "psa.py").exists() or not shutil.which("git"):
        return None
    described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=root, capture_output=True, text=True)
    return described.stdout.strip() or None


@contextmanager
def claim(settings: Settings, data_hash: str, facts: dict[str, Any]) -> Iterator[None]:
    """Hold the folder against a second process, and record the run in it."""
    out = Path(settings.out)
    if parallel.rank() > 0:
        parallel.wait()
        yield
        return
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock", timeout=0).acquire()
    except Timeout:
        raise UserError(f"another process is training in {out}: stop it, or choose another --out") from None
    with lock:
        if not is_finished(out):  # a finished run keeps the record of how it was trained
            record(settings, data_hash, facts)
        parallel.wait()
        yield


def record(settings: Settings, data_hash: str, facts: dict[str, Any]) -> None:
    out = Path(settings.out)
    if has_progress(out) and read_config(out)["format"] == 1 and settings.proto_weight:
        print(f"{out} began under version 0.1's process loss, and continues under today's: see CHANGELOG.md")
    versions = {"pmps": VERSION, "commit": commit()}
    versions |= {name: version(name) for name in ("torch", "transformers", "peft")}
    config = {"format": FORMAT, "settings": dataclasses.asdict(settings), "data_hash": data_hash, **facts}
    write_json(out / "config.json", config | {"versions": {"python": platform.python_version(), **versions}})
