"""Where scores are saved: eval/NAME.json and eval/NAME.jsonl, which only a new score of the same questions replaces."""

import itertools
import json
from pathlib import Path
from typing import Any

from pmps.data.sources import TestSet
from pmps.run.files import read_lines, write_json, write_lines


def result_paths(run: Path, name: str) -> tuple[Path, Path]:
    return run / "eval" / f"{name}.json", run / "eval" / f"{name}.jsonl"


def save_result(run: Path, name: str, summary: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    summary_path, rows_path = result_paths(run, name)
    write_lines(rows_path, rows)
    write_json(summary_path, summary)


def result_name(run: Path, name: str, test: TestSet, reading: list[str]) -> str:
    """`name`, or the first variant of it that overwrites nothing. `reading` are the files being scored."""
    inputs = {Path(source).resolve() for source in reading}
    variant = (
        f"{Path(test.source).parent.name}-{name}".lstrip("-") if test.whole else f"{name}-first{len(test.problems)}"
    )
    for candidate in itertools.chain([name], [variant], (f"{variant}-{number}" for number in itertools.count(2))):
        paths = result_paths(run, candidate)
        if not any(path.exists() for path in paths):
            break
        if not inputs & {path.resolve() for path in paths} and is_result_for(test, *paths):
            break
    return candidate


def is_result_for(test: TestSet, summary_path: Path, rows_path: Path) -> bool:
    """Whether these files are an earlier score of the same source or questions, or of the first few of those."""
    try:
        summary, rows = json.loads(summary_path.read_bytes()), read_lines(rows_path)
        scored, ours = [row["question"].split() for row in rows], summary["n"] == len(rows) and "accuracy" in summary
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return False  # they are someone else's files
    if test.whole and summary.get("source") == test.source:
        return ours
    # Another file's score is kept even if its questions are the same, since its answers may not be.
    elsewhere = summary.get("source", test.source) != test.source and Path(summary["source"]).exists()
    return ours and not elsewhere and scored == [problem.question.split() for problem in test.problems[: len(rows)]]
