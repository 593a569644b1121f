"""Which of a row's columns hold the question, the steps and the answer. docs/data.md lists the names."""

import functools
from dataclasses import dataclass, field
from typing import Any

from pmps.data.problems import BadRow, Problem, clean_text, make_problem
from pmps.errors import UserError

# For each role, names in order of preference. Two columns of the same preference are ambiguous.
NAMES = {
    "question": [{"question"}, {"problem", "instruction", "squestion"}, {"input"}],
    "steps": [{"steps"}, {"cot", "chain", "solution", "reasoning", "rationale"}],
    "answer": [{"answer"}, {"target", "final_ans", "lsolutions", "output", "response"}, {"cot_answer", "answerkey"}],
    "options": [{"options", "choices"}],
    "body": [{"body"}],  # goes before the question, as in SVAMP
    "input": [{"input"}],  # goes after an instruction, as in Alpaca
}


def fold(name: object) -> str:
    return str(name).strip().casefold()


@dataclass
class Columns:
    """The column flags. Each applies to the files that have its column, and the usual names to the others."""

    question: str = ""
    steps: str = ""
    answer: str = ""
    seen: set[str] = field(default_factory=set)  # the roles whose flag some file has matched

    @property
    def flags(self) -> dict[str, str]:
        given = {"question": self.question, "steps": self.steps, "answer": self.answer}
        return {role: name for role, name in given.items() if name}

    def names_a_question(self, name: object) -> bool:
        """Whether this is the question's column, or the top of the dotted path to it."""
        flagged = {fold(self.question), fold(self.question).partition(".")[0]} - {""}
        return fold(name) in flagged.union(*NAMES["question"])

    def find(self, row: dict[str, Any]) -> dict[str, str]:
        """Each role's column. A dotted flag's value is added to `row` under that name."""
        flags = self.flags
        if any("." in name for name in flags.values()):
            row |= {path: value for path, value in paths(row).items() if path in flags.values()}
        found = find_columns(tuple(row), tuple(flags.items()))
        self.seen.update(role for role in flags if fold(found.get(role)) == fold(flags[role]))
        # Without an answer column, a worked solution may still end in "#### 18" or a box.
        for role in ["question"] if "steps" in found else ["question", "answer"]:
            if role not in found:
                wanted = repr(flags[role]) if role in flags else role
                raise UserError(f"no {wanted} column among {list(paths(row))[:40]}: name it with --{role}-column")
        return found

    def problem(self, row: dict[str, Any]) -> Problem:
        found = self.find(row)
        value = {role: row[name] for role, name in found.items()}
        question = clean_text(value["question"])
        if question and "body" in value:
            question = f"{clean_text(value['body'])} {question}"
        if question and "input" in value:
            question = f"{question}\n{clean_text(value['input'])}"
        try:
            return make_problem(question, value.get("steps"), value.get("answer"), value.get("options"))
        except BadRow as error:
            if str(error) == "no answer" and "answer" not in found:
                raise BadRow(f"no answer column among {list(paths(row))[:40]}: name it with --answer-column") from None
            raise

    def check(self, typed: set[str] | None = None) -> None:
        """Stop if a flag has matched no file. `typed` limits this to some settings, such as "steps_column"."""
        for role, name in self.flags.items():
            if role not in self.seen and (typed is None or f"{role}_column" in typed):
                raise UserError(f"no file has a column {name!r}: correct --{role}-column, or leave it out")


@functools.lru_cache(maxsize=64)
def find_columns(names: tuple[str, ...], flags: tuple[tuple[str, str], ...]) -> dict[str, str]:
    flagged = {role: fold(name) for role, name in flags if fold(name) in map(fold, names)}
    free = [name for name in names if fold(name) not in flagged.values()]
    found: dict[str, str] = {}
    for role, preferences in NAMES.items():
        if role == "answer" and {"options", "choices"} & set(map(fold, names)):  # elsewhere it is usually a verdict
            preferences = [*preferences, {"correct"}]
        candidates = ([name for name in free if fold(name) in known] for known in preferences)
        matches = [name for name in names if fold(name) == flagged.get(role)] or next(filter(None, candidates), [])
        if len(matches) > 1:
            advice = f", or use --{role}-column" if role in ("question", "steps", "answer") else ""
            raise UserError(f"the columns {matches} could each hold the {role}: keep one{advice}")
        if matches:
            found[role] = matches[0]
    if "question" in flagged:
        found.pop("body", None)
    if "input" in found and fold(found.get("question")) != "instruction":
        if fold(found["question"]) not in ("input", "question") and "question" not in flagged:
            both = [found["question"], found["input"]]
            raise UserError(f"the columns {both} could each hold the question: keep one, or use --question-column")
        del found["input"]
    return found


def paths(row: dict[Any, Any], depth: int = 6) -> dict[str, Any]:
    """Every column, and what lies inside nested ones by its dotted path, such as prompt.0.content."""
    found: dict[str, Any] = {}
    for name, value in row.items():
        nested = isinstance(value, list) and any(isinstance(item, dict | list) for item in value)
        if depth and (nested or (isinstance(value, dict) and value)):
            inner = paths(dict(enumerate(value)) if nested else value, depth - 1)
            found |= {f"{name}.{path}": item for path, item in inner.items()}
        else:
            found[str(name)] = value
    return found
