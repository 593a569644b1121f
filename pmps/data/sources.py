"""Data by name or by file: the Hub's sets, the built-in task, and what a run loads before it starts."""

import functools
import hashlib
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from pmps.data.columns import Columns
from pmps.data.problems import BadRow, Problem
from pmps.data.readers import Rows, file_rows, numbered
from pmps.data.toy import toy_split
from pmps.errors import UserError
from pmps.hub import offline_unless_reachable

BENCHMARKS = ("gsm8k-aug", "gsm-hard", "svamp", "multiarith")  # the paper's Table 1


class HubSet(NamedTuple):
    repository: str
    splits: dict[str, str]  # our "train", "valid" and "test" -> its names
    config: str | None = None
    tests: tuple[str, ...] = ()  # scored after training on it; empty means itself


_TWO = {"train": "train", "test": "test"}
_THREE = {**_TWO, "valid": "validation"}
HUB = {
    "gsm8k-aug": HubSet("whynlp/gsm8k-aug", _THREE, tests=BENCHMARKS),
    "gsm8k-aug-nl": HubSet("whynlp/gsm8k-aug-nl", _THREE, tests=BENCHMARKS),
    "gsm8k": HubSet("openai/gsm8k", _TWO, "main"),
    "gsm-hard": HubSet("reasoning-machines/gsm-hard", {"test": "train"}),  # its only split is a test set
    "svamp": HubSet("ChilleD/SVAMP", _TWO),
    "multiarith": HubSet("ChilleD/MultiArith", _TWO),
    "math": HubSet("DigitalLearningGmbH/MATH-lighteval", _TWO, "default"),
}
TOY = ("toy", "toy-equations")


def is_name(source: str) -> bool:
    return source in HUB or source in TOY


class Tally:
    """Kept while the training rows are read: those left out, by reason, and a hash of all of them as stored."""

    def __init__(self, skip_bad_rows: bool = False) -> None:
        self.skip_bad_rows = skip_bad_rows
        self.skipped: Counter[str] = Counter()
        self.digest = hashlib.sha256()


class TestSet(NamedTuple):
    source: str  # a name, or an absolute path
    problems: list[Problem]
    whole: bool = True  # not cut short by --limit


def load(source: str, split: str, columns: Columns | None = None, tally: Tally | None = None) -> list[Problem]:
    """A named set's `split`, or a whole file. Only training, which has a `tally`, may skip bad rows."""
    if source in TOY:
        problems = toy_split(split, equations=source == "toy-equations")
        if tally:
            tally.digest.update(fingerprint(problems).encode())
        return problems
    if source in HUB:
        splits = HUB[source].splits
        if split == "train" and split not in splits:
            raise UserError(f"{source} is a test set only: use it with --test, or train on another --data")
        rows = download(HUB[source].repository, HUB[source].config)[splits.get(split, splits["test"])]
        problems = to_problems(numbered(rows.to_list()), source, Columns(), tally, skip=tally is not None)
        if split == "test" and source in BENCHMARKS:  # CODI's test script removes their double spaces
            problems = [problem._replace(question=re.sub("  +", " ", problem.question)) for problem in problems]
        return problems
    if not Path(source).is_file():
        raise UserError(f"{source} is neither a file nor one of the names {', '.join([*HUB, *TOY])}")
    columns = columns or Columns()
    return to_problems(file_rows(Path(source), columns), source, columns, tally, bool(tally and tally.skip_bad_rows))


def to_problems(rows: Rows, source: str, columns: Columns, tally: Tally | None, skip: bool) -> list[Problem]:
    problems, first_fault = [], ""
    for place, row in rows:
        try:
            if isinstance(row, BadRow):
                raise row
            if all(value is None or value == "" for value in row.values()):
                continue
            if tally:
                tally.digest.update(ascii(row).encode())
            problems.append(columns.problem(row))
        except (BadRow, UserError, RecursionError) as error:
            fault = "values nested too deeply" if isinstance(error, RecursionError) else error
            if not skip or not tally or isinstance(error, UserError):
                raise UserError(f"{source}, {place}: {fault}") from None
            tally.skipped[f"{source}: {fault}"] += 1
            first_fault = first_fault or f": {fault}"
    if not problems:
        raise UserError(f"{source} holds no usable rows{first_fault}")
    return problems


@functools.cache
def download(repository: str, config: str | None) -> Any:
    import datasets

    with offline_unless_reachable(repository, datasets.config) as obstacle:
        try:
            return datasets.load_dataset(repository, config)
        except OSError as error:
            cause = obstacle or f"{type(error).__name__}: {error}".splitlines()[0]
            raise UserError(
                f"cannot get {repository} from the Hugging Face Hub ({cause}), and it is not cached. "
                "Use your own copy with --data FILE, or try the offline task with train.py --model tiny"
            ) from error


def complete(data: tuple[str, ...], valid: str, test: tuple[str, ...]) -> dict[str, Any]:
    """Fill in --valid and --test, and make paths absolute so that the run's folder can find its files."""
    first = data[0]
    if all(map(is_name, data)):
        valid = valid or (first if first in TOY or "valid" in HUB[first].splits else "")
        test = test or (HUB[first].tests if first in HUB else ()) or (first,)
    test = test or ((valid,) if valid else ())

    def absolute(source: str) -> str:
        return str(Path(source).absolute()) if Path(source).is_file() and not is_name(source) else source

    return {"data": tuple(map(absolute, data)), "valid": absolute(valid), "test": tuple(map(absolute, test))}


def load_tests(sources: tuple[str, ...], columns: Columns) -> dict[str, TestSet]:
    """Test sets by the name that their results get. Files of one name are told apart by their folder."""
    paths = {source: Path(source).absolute() for source in sources}
    stems = {source: Path(path.name.removesuffix(".gz")).stem for source, path in paths.items()}
    tests = {}
    for source, path in paths.items():
        alone = list(stems.values()).count(stems[source]) == 1
        name = stems[source] if alone or is_name(source) else f"{path.parent.name}-{path.name}"
        if name in tests:
            raise UserError(f"two test files would both be saved as {name}: rename {source}")
        tests[name] = TestSet(source if is_name(source) else str(path), load(source, "test", columns))
    return tests


def count_shared(train: list[Problem], held_out: dict[str, list[Problem]]) -> dict[str, int]:
    """For each held-out set that has any: how many of its questions occur in training, ignoring case and spacing."""

    def key(problem: Problem) -> str:
        return " ".join(problem.question.casefold().split())

    seen = {key(problem) for problems in held_out.values() for problem in problems}.intersection(map(key, train))
    counts = {name: sum(key(problem) in seen for problem in problems) for name, problems in held_out.items()}
    return {name: count for name, count in counts.items() if count}


def only_equations(problems: list[Problem]) -> bool:
    """Whether these are rows like GSM8K-Aug's, which every version has read in the same way."""
    return all(
        all(step.startswith("<<") for step in p.steps) and "\n" not in p.question and not p.latex for p in problems
    )


def fingerprint(problems: list[Problem]) -> str:
    """Of the problems as read, so that a file may be moved or saved in another form."""
    digest = hashlib.sha256()
    for problem in problems:
        closing = [] if problem.closing == 1 else [str(problem.closing)]
        digest.update("\0".join([problem.question, *problem.steps, problem.answer, *closing, "\1"]).encode())
    return digest.hexdigest()
