"""Whether an output is right, and how sure an accuracy is."""

import math
import re
from fractions import Fraction

from pmps.data.problems import NUMBER, Problem, number_value
from pmps.model import ANSWER_PROMPT

VALUE = re.compile(NUMBER + r"(?:/(?P<denominator>[0-9]+))?")


def parse_number(text: str, whole: bool = False) -> Fraction | None:
    """The first number in `text`, exactly. With `whole`, only if nothing else is there."""
    match = VALUE.fullmatch(text) if whole else VALUE.search(text)
    if not match or int(match["denominator"] or 1) == 0:
        return None
    return Fraction(number_value(match)) / int(match["denominator"] or 1)


def is_correct(output: str, problem: Problem) -> bool:
    """Judge what follows "The answer is:". An output that never gets that far is wrong."""
    given = output.partition(ANSWER_PROMPT)[2].strip()
    if not given:
        return False
    if problem.latex or "\\" in problem.answer:
        return same_mathematics(given, problem.answer)
    target, value = parse_number(problem.answer, whole=True), parse_number(given)
    if target is None:
        return given.casefold().rstrip(".").split() == problem.answer.casefold().rstrip(".").split()
    # Within 0.001, or 0.1% for targets below 1: large answers need every digit, and 0 is not 0.000002.
    return value is not None and abs(value - target) <= min(Fraction(1), abs(target)) / 1000


def same_mathematics(given: str, target: str) -> bool:
    from math_verify import parse, verify

    return given == target or verify(parse(rf"$\boxed{{{target}}}$"), parse(rf"$\boxed{{{given}}}$"))


def interval(correct: int, n: int) -> tuple[float, float]:
    """Wilson's 95% interval, which stays sensible at 0% and 100%."""
    z = 1.959964
    centre = (correct + z**2 / 2) / (n + z**2)
    half = z / (n + z**2) * math.sqrt(correct * (n - correct) / n + z**2 / 4)
    return (centre - half if correct else 0.0), (centre + half if correct < n else 1.0)
