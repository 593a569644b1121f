"""Data by name or by file: the Hub's sets, the built-in task, and what a run loads before it starts."""

import functools
import hashlib
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from pmps.data.problems import Problem
from pmps.data.readers import numbered, read_file, to_problems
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


def load(
    source: str,
    split: str,
    columns: tuple[str, str, str] = ("", "", ""),
    skipped: Counter[str] | None = None,
    skip_bad_rows: bool = False,
) -> list[Problem]:
    """A named set's `split`, or a whole file. Only training may skip rows, and only into `skipped`."""
    if source in TOY:
        return toy_split(split, equations=source == "toy-equations")
    if source in HUB:
        splits = HUB[source].splits
        if split == "train" and split not in splits:
            raise UserError(f"{source} is a test set only: use it with --test, or train on another --data")
        rows = download(HUB[source].repository, HUB[source].config)[splits.get(split, splits["test"])]
        return to_problems(numbered(rows.to_list()), source, ("",) * 3, skipped)
    if not Path(source).is_file():
        raise UserError(f"{source} is neither a file nor one of the names {', '.join([*HUB, *TOY])}")
    return read_file(Path(source), columns, skipped if skip_bad_rows else None)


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


def load_tests(sources: tuple[str, ...], columns: tuple[str, str, str]) -> dict[str, list[Problem]]:
    """Test sets by the name that their results get. Files of one name are told apart by their folder."""
    paths = {source: Path(source).absolute() for source in sources}
    stems = Counter(path.stem for path in paths.values())
    tests = {}
    for source, path in paths.items():
        name = path.stem if stems[path.stem] == 1 or is_name(source) else f"{path.parent.name}-{path.name}"
        if name in tests:
            raise UserError(f"two test files would both be saved as {name}: rename {source}")
        tests[name] = load(source, "test", columns)
    return tests


def count_shared(train: list[Problem], held_out: dict[str, list[Problem]]) -> dict[str, int]:
    """For each held-out set that has any: how many of its questions occur in training, ignoring case and spacing."""

    def key(problem: Problem) -> str:
        return " ".join(problem.question.casefold().split())

    seen = {key(problem) for problems in held_out.values() for problem in problems}.intersection(map(key, train))
    counts = {name: sum(key(problem) in seen for problem in problems) for name, problems in held_out.items()}
    return {name: count for name, count in counts.items() if count}


def fingerprint(problems: list[Problem]) -> str:
    """Of the contents, so that a file may be moved or saved in another form."""
    digest = hashlib.sha256()
    for problem in problems:
        digest.update("\0".join([problem.question, *problem.steps, problem.answer, "\1"]).encode())
    return digest.hexdigest()
