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
from pmps.run import checkpoint, parallel
from pmps.run.files import write_json
from pmps.settings import Settings, flag, make_settings

FORMAT = 2  # docs/runs.md describes it
VERSION = "0.2.0"


def read_config(run: Path) -> dict[str, Any]:
    try:
        config = json.loads((run / "config.json").read_bytes())
        written = config["format"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{run} is not a run's folder: it has no config.json written by train.py") from None
    if written not in (1, FORMAT):
        raise UserError(f"{run} has format {written} and this code reads formats 1 to {FORMAT}: upgrade it")
    return config


def read_settings(run: Path, **changes: Any) -> Settings:
    return make_settings(**read_config(run)["settings"] | {"out": str(run)} | changes)


def has_progress(run: Path) -> bool:
    patterns = ("*.safetensors", "metrics.jsonl", "*/*.safetensors", "*/metrics.jsonl")
    return any(any(run.glob(pattern)) for pattern in patterns)


def stage_folders(run: Path) -> list[Path]:
    """00-NAME, 01-NAME and so on, in order."""
    found = [path for path in run.glob("[0-9][0-9]*-*/") if path.name.partition("-")[0].isdigit()]
    return sorted(found, key=lambda path: int(path.name.partition("-")[0]))


def check_free(out: Path) -> None:
    """Stop if a new run would overwrite something. A run that failed before its first step has nothing to lose."""
    config = out / "config.json"
    if has_progress(out) or (config.exists() and b'"data_hash"' not in config.read_bytes()):
        raise UserError(f"{out} already holds a run or a model: continue it with --resume, or choose another --out")


def check_settings(out: Path, given: dict[str, Any], also: tuple[str, ...] = ()) -> None:
    """Stop if the values `given` would change the objective of the run in `out`."""
    saved = vars(read_settings(out))
    fixed = [item.name for item in dataclasses.fields(Settings) if not item.metadata.get("free")]
    if "model" in given:
        given = given | {"model": make_settings(model=given["model"]).model}  # by its full name
        # A model may move. check_base_model compares its weights, if the run has recorded them.
        was, now = Path(saved["model"]), Path(given["model"])
        if (was.is_absolute() and not was.exists()) or (now.is_absolute() and read_config(out).get("model_hash")):
            fixed.remove("model")
    changed = [name for name in (*fixed, *also) if given.get(name, saved[name]) != saved[name]]
    if changed:
        differences = "; ".join(f"{flag(name)} was {saved[name]}, not {given[name]}" for name in changed)
        raise UserError(f"cannot resume {out}: {differences}. Keep those, or choose another --out")


def check_base_model(run: Path, fingerprint: str, name: str) -> None:
    config = read_config(run)
    if config.get("model_hash") not in (None, "", fingerprint):
        raise UserError(f"{name} has other weights than {config['settings']['model']} had when {run} was trained on it")


def check_data(settings: Settings, facts: dict[str, Any], reading_may_differ: bool) -> None:
    """Stop unless the training rows are the run's own. A newer version may read the same rows a little differently."""
    config, out = read_config(Path(settings.out)), settings.out
    if config["data_hash"] == facts["data_hash"]:
        return
    if "rows_hash" in config:
        same_rows = config["rows_hash"] == facts["rows_hash"]
    else:  # format 1 has only the number of rows
        counts = [rows["trained"] + sum(rows["skipped"].values()) for rows in (config["rows"], facts["rows"])]
        same_rows = reading_may_differ and counts[0] == counts[1]
    if not same_rows or read_settings(Path(out)).columns() != settings.columns():
        raise UserError(
            f"cannot resume {out}: the rows of --data {' '.join(settings.data)} differ from those it was trained on "
            f"({' '.join(config['settings']['data'])} as it was then). Restore them and their column flags, "
            "or choose another --out"
        )
    print(f"{out} began under a version that read these rows differently, and continues with today's reading")


@contextmanager
def claim(settings: Settings, facts: dict[str, Any], reading_may_differ: bool = False) -> Iterator[None]:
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
        # Checked under the lock, because another run may have come and gone while this one was starting up.
        resuming = settings.resume and has_progress(out)
        if resuming:
            check_settings(out, vars(settings))
            check_base_model(out, facts["model_hash"], settings.model)
            check_data(settings, facts, reading_may_differ)
        else:
            check_free(out)
        if not checkpoint.is_finished(out):  # a finished run keeps the record of how it was trained
            began = read_config(out) if resuming else {"format": FORMAT}
            if began["format"] == 1 and settings.proto_weight:
                print(f"{out} began under version 0.1's process loss, and continues under today's: see CHANGELOG.md")
            config = {"format": FORMAT, "began_in_format": began.get("began_in_format", began["format"])}
            config |= {"settings": dataclasses.asdict(settings)}
            write_json(out / "config.json", config | facts | {"versions": versions()})
        parallel.wait()
        yield


def versions() -> dict[str, str | None]:
    """With the commit of the clone that this code runs from, marked if it has been edited."""
    root, commit = Path(__file__).parents[2], None
    if (root / ".git").exists() and (root / "psa.py").exists() and shutil.which("git"):
        described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=root, capture_output=True, text=True)
        commit = described.stdout.strip() or None
    libraries = {name: version(name) for name in ("torch", "transformers", "peft")}
    return {"pmps": VERSION, "commit": commit, "python": platform.python_version(), **libraries}
