"""A problem, and how a row's raw values become one. Every source of data ends here."""

import ast
import re
import unicodedata
from decimal import Decimal
from typing import Any, NamedTuple


class Problem(NamedTuple):
    question: str
    steps: tuple[str, ...]  # the last one states the answer, so the teacher leaves it out
    answer: str
    prose: bool = False  # `steps` is one free text, cut only before the part that states the answer
    latex: bool = False  # the answer came from \boxed{}, and is compared as mathematics

    @property
    def cot_steps(self) -> tuple[str, ...]:
        return self.steps[:-1]

    @property
    def cot(self) -> str:
        """What the teacher reads."""
        return " ".join(self.cot_steps)


class BadRow(Exception):
    """A row that gives no problem. The reader adds which file and row."""


# 18, -3, .5, 15., 1,234.5, $5.00, -$3, 2e-06
NUMBER = (
    r"(?P<sign>[-−+]?[$€£]? ?[-−]?)"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]*)?|\.[0-9]+)"
    r"(?P<exponent>[eE][-+]?[0-9]{1,3})?"
)
EQUATION = re.compile(r"<<.*?>>", re.DOTALL)
QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
SENTENCE_END = re.compile(r"[.!?][$)\"']*(?=\s)|\\\]|\n")


def number_value(match: re.Match[str]) -> Decimal:
    negative = "-" in match["sign"] or "−" in match["sign"]
    return Decimal("-" * negative + match["digits"].replace(",", "") + (match["exponent"] or ""))


def clean_text(value: Any) -> str:
    if value is None or value != value:  # an empty cell may arrive as NaN
        return ""
    return unicodedata.normalize("NFC", str(value).replace("\r\n", "\n").replace("\xa0", " ")).strip()


def clean_answer(text: str) -> str:
    """One spelling for each number, so 1,234 and $1234.00 train and score alike. Other text is kept."""
    match = re.fullmatch(NUMBER + r"\.?(?:\s?[$€£])?", text)
    if not match:
        return text
    plain = f"{number_value(match) or Decimal(0):f}"
    return plain.rstrip("0").rstrip(".") if "." in plain else plain


def last_boxed(solution: str) -> tuple[str, int] | None:
    r"""What the last \boxed{} holds, and where the first one starts."""
    boxes = list(re.finditer(r"\\(?:boxed|fbox)\s*", solution))
    if not boxes:
        return None
    rest = solution[boxes[-1].end() :]
    if not rest.startswith("{"):  # $\boxed 2$
        return rest.partition("$")[0].strip(), boxes[0].start()
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):  # an escaped brace is matched, and counts for nothing
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[1 : brace.start()].strip(), boxes[0].start()
    raise BadRow(r"a \boxed{ that is never closed")


def cut_prose(text: str, before: int) -> tuple[str, ...]:
    """Cut free text in two, at the last end of a sentence before position `before`."""
    cut = max((end.end() for end in SENTENCE_END.finditer(text, 0, before)), default=0)
    return tuple(filter(None, (text[:cut].strip(), text[cut:].strip())))


def make_problem(question: Any, chain: Any, answer: Any) -> Problem:
    """`chain` may be a list of steps, text with <<equations>>, lines, prose, or None."""
    if isinstance(answer, list) and len(answer) == 1:  # MultiArith's lSolutions
        answer = answer[0]
    if isinstance(question, list | dict) or isinstance(answer, list | dict) or isinstance(chain, dict):
        raise BadRow("a list or object where one value belongs")
    question, answer = clean_text(question), clean_text(answer)
    if not isinstance(chain, list):
        chain = clean_text(chain)
        if re.fullmatch(rf"\[\s*(?:{QUOTED}[,\s]*)*\]", chain):  # a list that was saved into one cell
            chain = [ast.literal_eval(step) for step in re.findall(QUOTED, chain)]

    # The answer may close a worked solution, in either column.
    for solution in (answer, chain):
        if isinstance(solution, str) and "####" in solution:
            reasoning, _, final = solution.rpartition("####")
            chain = reasoning.strip() if not chain or chain == solution else chain
            answer = final.strip() if not answer or answer == solution else answer
    answer = re.sub(r"^the answer is:?\s*", "", answer, flags=re.IGNORECASE)
    boxed = last_boxed(answer)
    if boxed:
        chain, answer = chain or answer, boxed[0]
    in_chain = last_boxed(chain) if isinstance(chain, str) else None

    prose = False
    if isinstance(chain, list):
        if any(isinstance(step, list | dict) for step in chain):
            raise BadRow("a step that is not text")
        steps = tuple(filter(None, map(clean_text, chain)))
    elif in_chain:
        steps, answer, prose = cut_prose(chain, in_chain[1]), answer or in_chain[0], True
    elif "<<" in chain and EQUATION.search(chain):
        steps = tuple(EQUATION.findall(chain))
    elif "\n" in chain:
        steps = tuple(filter(None, map(str.strip, chain.split("\n"))))
    else:
        steps, prose = cut_prose(chain, len(chain)), bool(chain)
    if not question:
        raise BadRow("no question")
    if not answer:
        raise BadRow("no answer")
    return Problem(question, steps, clean_answer(answer), prose, latex=bool(boxed or in_chain))
