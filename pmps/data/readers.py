"""Users' files as rows of named values: text, JSON, JSON Lines, CSV, TSV and Parquet. docs/data.md has the forms."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pmps.data.columns import Columns, find_columns, fold
from pmps.data.problems import BadRow
from pmps.data.values import clean_answer
from pmps.errors import UserError

Rows = Iterator[tuple[str, dict[str, Any] | BadRow]]  # each row with its place, such as "line 3"


def file_rows(path: Path, columns: Columns) -> Rows:
    zipped = path.suffix.lower() == ".gz"
    suffix = (path.with_suffix("") if zipped else path).suffix.lower()
    with path.open("rb") as file:
        opening = file.read(64)
    if not opening:
        raise UserError(f"{path} is empty")
    if opening.startswith(b"version https://git-lfs"):
        raise UserError(f"{path}, line 1: this is a Git LFS pointer, not the data; run `git lfs pull`")
    if suffix == ".parquet":
        return parquet_rows(path)
    if suffix not in (".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv"):
        raise UserError(f"{path}: save it as .txt, .json, .jsonl, .csv, .tsv or .parquet")
    try:
        with (gzip.open if zipped else open)(path, "rt", encoding="utf-8-sig") as text_file:
            text = text_file.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error})") from None
    if "\0" in text:
        raise UserError(f"{path} holds NUL bytes, so it is not UTF-8 text: save it as UTF-8")
    if suffix == ".txt":
        return text_rows(text)
    if suffix in (".csv", ".tsv"):
        return table_rows(text, path, "\t" if suffix == ".tsv" else ",", columns)
    return numbered(json_rows(text, path, columns))


def numbered(rows: Iterable[Any]) -> Rows:
    for number, row in enumerate(rows, 1):
        yield f"row {number}", row if isinstance(row, dict) else BadRow("not an object with named columns")


def text_rows(text: str) -> Rows:
    for number, line in enumerate(text.split("\n"), 1):
        question, _, rest = line.partition("||")
        steps, marker, answer = rest.rpartition("####")
        if line.count("||") > 1 or rest.count("####") > 1:
            yield f"line {number}", BadRow("more than one '||' or '####': put each problem on its own line")
        elif re.match(r"\s*-?[\d.,]+\s*\|", answer) and marker:
            yield f"line {number}", BadRow("a '|' after the answer: the line must end with '#### answer'")
        elif marker:
            yield f"line {number}", {"question": question, "steps": steps, "answer": answer}
        elif line.strip():
            missing = "no answer" if rest else "no '||'"
            yield f"line {number}", BadRow(f"{missing}: expected 'question||steps #### answer'")


def json_rows(text: str, path: Path, columns: Columns) -> Iterator[Any]:
    """A JSON array and JSON Lines are both a run of values, and either may be named .json."""
    decoder, next_value = json.JSONDecoder(), re.compile(r"\S")
    found, first = next_value.search(text), True
    while found:
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: invalid JSON ({error.msg})") from None
        except (RecursionError, ValueError) as error:
            cause = "a number of thousands of digits" if isinstance(error, ValueError) else "JSON nested too deeply"
            line = text.count("\n", 0, found.start()) + 1
            raise UserError(f"{path}, from line {line}: {cause}") from None
        found = next_value.search(text, end)
        if first and not found and isinstance(value, dict):
            value = rows_in_object(value, path, columns)
        yield from value if isinstance(value, list) else [value]
        first = False


def rows_in_object(whole: dict[str, Any], path: Path, columns: Columns) -> list[Any]:
    """A file that is one object may be one row, a table stored by column or by index, or a wrapper around its rows."""

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and any(map(columns.names_a_question, value))

    if is_row(whole):
        if "." in columns.question or not all(isinstance(value, list | dict) for value in whole.values()):
            return [whole]
        by_column = {name: dict(enumerate(v)) if isinstance(v, list) else v for name, v in whole.items()}
        keys = next(iter(by_column.values())).keys()
        if any(column.keys() != keys for column in by_column.values()):
            raise UserError(f"{path}: the columns {list(whole)} are not all of one length")
        return [{name: column[key] for name, column in by_column.items()} for key in keys]
    if whole and all(map(is_row, whole.values())):
        return list(whole.values())
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):  # pandas' orient="split"
        names = list(map(str, whole["columns"]))
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in whole["data"]]
    lists = [name for name, value in whole.items() if isinstance(value, list) and value and is_row(value[0])]
    if len(lists) > 1:
        raise UserError(f"{path} holds several lists of problems, {lists}: save each in a file of its own")
    return whole[lists[0]] if lists else [whole]


def table_rows(text: str, path: Path, usual: str, columns: Columns) -> Rows:
    """The header is the first line with a question column, and it shows the delimiter."""
    lines = text.split("\n")
    headers = (
        (index, delimiter)
        for index, line in enumerate(lines[:50])
        for delimiter in ",;\t|"
        if len(cells := next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))) > 1
        and any(map(columns.names_a_question, cells))
    )
    start, delimiter = next(headers, (0, usual))
    csv.field_size_limit(2**31 - 1)
    body = io.StringIO("\n".join(lines[start:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        header = next(reader)
        while header and not header[-1].strip():
            header.pop()
        try:
            find_columns(tuple(header), tuple(columns.flags.items()))  # a dict would hide two columns of one name
            found = columns.find(dict.fromkeys(header))
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from None
        line = start + reader.line_num + 1
        for cells in reader:
            row = dict(zip(header, (cell.strip() for cell in cells + [""] * len(header)), strict=False))
            value = row.get(found.get("answer", ""), "")
            if merges_rows(lines[line - 1 : start + reader.line_num], delimiter, len(header)):
                raise csv.Error("each line inside it looks like a row of its own")
            if any(cell.strip() for cell in cells[len(header) :]):
                yield f"line {line}", BadRow(f"more cells than columns: quote any text that holds a {delimiter!r}")
            elif cells[: len(header)] == header:  # files that were joined end to end
                pass
            elif fold(row[found["question"]]) in ("total", "sum", "grand total"):
                yield f"line {line}", BadRow("this looks like a spreadsheet's total, not a problem: delete the row")
            elif re.fullmatch(r"#(?:N/A|[A-Z/0]+[!?]|#+)", value):
                yield f"line {line}", BadRow(f"the answer {value} is a spreadsheet's error message")
            elif is_local_number(value, delimiter):
                yield f"line {line}", BadRow(f"the answer {value!r} is ambiguous: write it like 1234.5")
            else:
                yield f"line {line}", row
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: a quote is misplaced or never closed ({error})") from None


def merges_rows(lines: list[str], delimiter: str, columns: int) -> bool:
    """Whether a row's several lines each have all the columns, as when two stray quotes happen to pair up."""
    separator = re.escape(delimiter) + r"(?! |(?<=\d,)\d{3}\b)"  # not the commas of a sentence or of 1,234
    return len(lines) > 1 and all(len(re.findall(separator, line)) == columns - 1 for line in lines)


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
