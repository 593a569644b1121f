"""A problem, and how a row's raw values become one. Every source of data ends here."""

import json
import re
import string
import unicodedata
from typing import Any, NamedTuple

from pmps.data.chains import BOX, read_chain
from pmps.data.values import LONGEST_ANSWER, clean_answer
from pmps.errors import UserError


class Problem(NamedTuple):
    question: str
    steps: tuple[str, ...]  # the whole written solution
    answer: str
    prose: bool = False  # `steps` is one free text, cut only before its closing part
    latex: bool = False  # the answer came from \boxed{}, and is compared as mathematics
    closing: int = 1  # how many steps at the end state the answer, and are kept from the teacher

    @property
    def cot_steps(self) -> tuple[str, ...]:
        return self.steps[: len(self.steps) - self.closing]

    @property
    def cot(self) -> str:
        """What the teacher reads."""
        return " ".join(self.cot_steps)


class BadRow(Exception):
    """A row that gives no problem. The reader adds which file and row."""


QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
ESCAPE = re.compile(r"""\\(?:[\\'"/]|u[0-9a-f]{4}|n(?!e\b|eq|u\b|ot|abla|mid))""")  # but not LaTeX's \neq or \nu
# A marker and the rest of the text's last line. A "####" further up is a heading.
FINAL_ANSWER = re.compile(r"(?P<marker>####|\b[Tt]he (?:final )?answer is\b:?)\s*(?P<answer>(?:(?!####)[^\n])*)\Z")


def make_problem(question: Any, solution: Any, answer: Any, options: Any = None) -> Problem:
    """`solution` may be a list of steps, text with <<equations>>, lines, prose, or None."""
    if isinstance(answer, list) and len(answer) == 1:  # MultiArith's lSolutions
        answer = answer[0]
    question = clean_text(question)
    if not question:
        raise BadRow("no question")
    if options := option_lines(options):
        question, answer = "\n".join([question, *options]), option_letter(answer, options)
    solution = as_list(solution)

    # Either column may hold a worked solution that closes with the answer.
    worked, answer, latex = split_answer(clean_text(answer))
    if isinstance(solution, str) and solution:
        solution, closes_with, boxed = split_answer(solution, unmarked_is_answer=False)
        answer, latex = answer or closes_with, latex or boxed
    if not answer:
        raise BadRow("no answer")
    if len(answer) > LONGEST_ANSWER:
        raise BadRow(
            f"an answer of more than {LONGEST_ANSWER:,} characters; close a worked solution with '#### ANSWER'"
        )
    answer = clean_answer(answer)
    chain = read_chain(solution or worked, answer)
    return Problem(question, chain.steps, answer, chain.prose, latex, chain.closing)


def clean_text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise BadRow("a list or object where one value belongs")
    if value is None or value != value:  # an empty cell may arrive as NaN
        return ""
    text = unicodedata.normalize("NFC", str(value).replace("\r\n", "\n").replace("\xa0", " ")).strip()
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise BadRow("half of a character, such as an emoji that was cut in two: delete it")
    return text


def as_list(value: Any) -> list[str] | str:
    """A list of texts if `value` is a list, or a list that was saved into one cell. Otherwise the text."""
    if not isinstance(value, list):
        text = clean_text(value)
        if not text.startswith("[") or not re.fullmatch(rf"\[\s*(?:{QUOTED}[,\s]*)*\]", text):
            return text
        value = [item[1:-1] for item in re.findall(QUOTED, text)]
        if "\\" not in ESCAPE.sub("", text):  # a program escaped it. Any other backslash was typed, and is LaTeX.
            value = [json.loads('"' + re.sub(r"""\\.|\"""", as_json, item) + '"', strict=False) for item in value]
    return [text for text in map(clean_text, value) if text]


def as_json(match: re.Match[str]) -> str:
    return {"\\'": "'", '"': '\\"'}.get(match[0], match[0])


def split_answer(text: str, unmarked_is_answer: bool = True) -> tuple[str, str, bool]:
    r"""The solution in `text`, the answer that it closes with, and whether that stood in a \boxed{}."""
    solution, answer, marked = re.sub(r"</?think>", " ", text).strip(), "", False
    while match := FINAL_ANSWER.search(solution):  # some solutions close with both markers
        answer, marked = answer or match["answer"].strip(), True
        if match["marker"].startswith("the") or BOX.search(match["answer"]):
            break  # the middle of a sentence, or a box: it stays, as the solution's closing part
        solution = solution[: match.start()].strip()
    if (boxed := last_boxed(solution)) is not None:
        only_the_box = re.fullmatch(r"(?:[Tt]he answer is:?)?[\s$]*\\(?:boxed|fbox).*", solution)
        return "" if only_the_box else solution, boxed if BOX.search(answer) or not answer else answer, True
    if marked:
        return solution, answer, False
    return ("", solution, False) if unmarked_is_answer else (solution, "", False)


def last_boxed(solution: str) -> str | None:
    r"""What the last \boxed{} holds."""
    boxes = list(BOX.finditer(solution))
    if not boxes:
        return None
    rest = solution[boxes[-1].end() :]
    if not rest.startswith("{"):  # $\boxed 2$
        return rest.partition("$")[0].strip()
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):  # an escaped brace is matched, and counts for nothing
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[1 : brace.start()].strip()
    raise BadRow(r"a \boxed{ that is never closed")


def option_lines(options: Any) -> list[str]:
    """A multiple-choice question's options, one per line and each with its letter."""
    if isinstance(options, dict):  # {"label": [..], "text": [..]}, or {"A": .., "B": ..}
        labelled = zip(options["label"], options["text"], strict=False) if {"label", "text"} <= set(options) else None
        return [f"({label}) {clean_text(text)}" for label, text in labelled or options.items()]
    texts = [clean_text(text) for text in options] if isinstance(options, list) else as_list(options)
    if isinstance(texts, str):
        return [texts] if texts else []
    if len(texts) > len(string.ascii_uppercase):
        raise BadRow("more options than letters")
    lettered = list(zip(string.ascii_uppercase, texts, strict=False))
    if all(re.match(rf"\(?{letter} ?[).:]", text, re.IGNORECASE) for letter, text in lettered):
        return texts
    return [f"({letter}) {text}" for letter, text in lettered]


def option_letter(answer: Any, options: list[str]) -> Any:
    """An answer that is given as one option's text becomes its letter."""
    text, by_text = clean_text(answer), {}
    for option in options:
        if match := re.fullmatch(r"\(?(\w) ?[).:]\s*(.*)", option, re.DOTALL):
            by_text[match[2]] = match[1]
    if text in by_text.values() or not by_text:
        return answer
    could_count = text in map(str, range(len(options) + 1))  # the options, from 0 or from 1
    if could_count and (isinstance(answer, int) or text not in by_text):
        raise UserError(f"the answer {text} could stand for more than one of the options: give its letter")
    return by_text.get(text, answer)
