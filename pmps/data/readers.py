"""Users' files: text, JSON, JSON Lines, CSV, TSV and Parquet. docs/data.md describes the forms."""

import csv
import functools
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pmps.data.problems import BadRow, Problem, clean_answer, make_problem
from pmps.errors import UserError

Rows = Iterator[tuple[str, dict[str, Any] | BadRow]]  # each row with its place, such as "line 3"

# The first name wins. Without it, exactly one of the others may be present.
COLUMNS = {
    "question": ("question", "problem", "input", "instruction", "squestion"),
    "steps": ("steps", "cot", "chain", "solution", "reasoning", "rationale"),
    "answer": ("answer", "target", "final_ans", "lsolutions", "output", "response"),
}


def fold(name: object) -> str:
    return str(name).strip().casefold()


@functools.lru_cache(maxsize=64)
def find_columns(names: tuple[str, ...], chosen: tuple[str, str, str]) -> tuple[str | None, ...]:
    """The columns of the question, steps and answer, and of SVAMP's body. `chosen` comes from the flags."""
    found: dict[str, str | None] = {}
    for (role, known), choice in zip(COLUMNS.items(), chosen, strict=True):
        matches = [name for name in names if fold(name) == (fold(choice) or known[0])]
        if not matches and not choice:
            matches = [name for name in names if fold(name) in known and fold(name) not in map(fold, chosen)]
        if len(matches) > 1:
            raise UserError(f"the columns {matches} could each hold the {role}: keep one, or use --{role}-column")
        # Without an answer column, a worked solution may still end in "#### 18" or a box.
        if not matches and (choice or role == "question" or (role == "answer" and not found["steps"])):
            wanted = repr(choice) if choice else role
            raise UserError(f"no {wanted} column among {list(names)}: name it with --{role}-column")
        found[role] = matches[0] if matches else None
    return *found.values(), next((name for name in names if fold(name) == "body" and not chosen[0]), None)


def to_problems(rows: Rows, source: str, chosen: tuple[str, str, str], skipped: Counter[str] | None) -> list[Problem]:
    """A bad row is an error, unless there is a `skipped` to count it in."""
    problems = []
    for place, row in rows:
        try:
            if isinstance(row, BadRow):
                raise row
            if all(value is None or value == "" for value in row.values()):
                continue
            columns = find_columns(tuple(row), chosen)
            question, steps, answer, body = (None if name is None else row[name] for name in columns)
            if body and question:
                question = f"{str(body).strip()} {str(question).strip()}"
            if columns[2] is None and not re.search(r"####|\\boxed|\\fbox", str(steps)):
                raise BadRow(f"no answer column among {list(row)}: name it with --answer-column")
            problems.append(make_problem(question, steps, answer))
        except (BadRow, UserError) as error:
            if skipped is None or isinstance(error, UserError):
                raise UserError(f"{source}, {place}: {error}") from None
            skipped[f"{source}: {error}"] += 1
    if not problems:
        raise UserError(f"{source} holds no usable rows" + (f": {next(iter(skipped))}" if skipped else ""))
    return problems


def numbered(rows: Iterable[Any]) -> Rows:
    for number, row in enumerate(rows, 1):
        yield f"row {number}", row if isinstance(row, dict) else BadRow("not an object with named columns")


def text_rows(text: str) -> Rows:
    for number, line in enumerate(text.split("\n"), 1):
        question, _, rest = line.partition("||")
        steps, marker, answer = rest.rpartition("####")
        if line.count("||") > 1 or rest.count("####") > 1:
            yield f"line {number}", BadRow("more than one '||' or '####': put each problem on its own line")
        elif marker:
            yield f"line {number}", {"question": question, "steps": steps, "answer": answer}
        elif line.strip():
            missing = "no answer" if rest else "no '||'"
            yield f"line {number}", BadRow(f"{missing}: expected 'question||steps #### answer'")


def json_values(text: str) -> Iterator[Any]:
    """A JSON array and JSON Lines are both a run of values, and either may be named .json."""
    decoder, space, end = json.JSONDecoder(), re.compile(r"\s*"), 0
    while (start := space.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        value, end = decoder.raw_decode(text, start)
        yield from value if isinstance(value, list) else [value]


def table_rows(text: str, path: Path, chosen: tuple[str, str, str]) -> Rows:
    """The header is the first line with a question column, and it shows the delimiter."""
    names = {fold(chosen[0])} if chosen[0] else set(COLUMNS["question"])
    lines = text.split("\n")
    headers = (
        (index, delimiter)
        for index, line in enumerate(lines[:50])
        for delimiter in ",;\t|"
        if len(cells := next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))) > 1
        and names & set(map(fold, cells))
    )
    start, delimiter = next(headers, (0, "\t" if path.suffix.lower() == ".tsv" else ","))
    csv.field_size_limit(2**31 - 1)
    body = io.StringIO("\n".join(lines[start:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        header = next(reader)
        while header and not header[-1].strip():
            header.pop()
        try:
            question, _, answer, _ = find_columns(tuple(header), chosen)
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from None
        line = start + reader.line_num + 1
        for cells in reader:
            row = dict(zip(header, (cell.strip() for cell in cells + [""] * len(header)), strict=False))
            value = row.get(answer or "", "")
            if any(cell.strip() for cell in cells[len(header) :]):
                yield f"line {line}", BadRow(f"more cells than columns: quote any text that holds a {delimiter!r}")
            elif cells[: len(header)] == header:  # files that were joined end to end
                pass
            elif fold(row.get(question or "")) in ("total", "sum", "grand total"):
                yield f"line {line}", BadRow("this looks like a spreadsheet's total, not a problem: delete the row")
            elif is_local_number(value, delimiter):
                yield f"line {line}", BadRow(f"the answer {value!r} is ambiguous: write it like 1234.5")
            else:
                yield f"line {line}", row
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: a quote is misplaced or never closed ({error})") from None


def is_local_number(value: str, delimiter: str) -> bool:
    """2,5 or 1 234,5 or (3): a spreadsheet's number in a style that we would misread as text."""
    if delimiter == ";" and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", value):  # a thousand, where commas are decimal
        return True
    local = r"[-−$€£\s]*\d+(?:[.,'’\s]\d+)+[\s$€£]*|\([$€£]?\d[\d.,]*\)|\d[\d.,]*-"
    return bool(re.fullmatch(local, value)) and not re.fullmatch(r"-?\d+(\.\d+)?", clean_answer(value))


def parquet_rows(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        return numbered(pyarrow.parquet.read_table(path).to_pylist())
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a readable Parquet file: {str(error).splitlines()[0]}") from None


def read_file(
    path: Path, chosen: tuple[str, str, str] = ("", "", ""), skipped: Counter[str] | None = None
) -> list[Problem]:
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        opening = file.read(64)
    if not opening:
        raise UserError(f"{path} is empty")
    if opening.startswith(b"version https://git-lfs"):
        raise UserError(f"{path}, line 1: this is a Git LFS pointer, not the data; run `git lfs pull`")
    if suffix == ".parquet":
        return to_problems(parquet_rows(path), str(path), chosen, skipped)
    if suffix not in (".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv"):
        raise UserError(f"{path}: save it as .txt, .json, .jsonl, .csv, .tsv or .parquet")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UserError(f"{path} holds NUL bytes, so it is not UTF-8 text: save it as UTF-8")
        if suffix == ".txt":
            return to_problems(text_rows(text), str(path), ("", "", ""), skipped)
        rows = table_rows(text, path, chosen) if suffix in (".csv", ".tsv") else numbered(json_values(text))
        return to_problems(rows, str(path), chosen, skipped)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: invalid JSON ({error.msg})") from None
