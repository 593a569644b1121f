"""Whether an output is right, and how sure an accuracy is."""

import math
import os
import re
import threading
from fractions import Fraction

from pmps.data.problems import Problem
from pmps.data.values import LONGEST_ANSWER, stated_value
from pmps.model import ANSWER_PROMPT


def final_answer(output: str) -> str:
    """What follows "The answer is:". An output that never gets that far has given no answer."""
    return output.partition(ANSWER_PROMPT)[2].strip()


def is_correct(output: str, problem: Problem) -> bool:
    return is_right_answer(final_answer(output), problem)


def is_right_answer(given: str, problem: Problem) -> bool:
    """An answer is right when it states one value, and that value is the target."""
    if not given.strip() or len(given) > LONGEST_ANSWER:
        return False
    latex = problem.latex or "\\" in problem.answer
    target, value = stated_value(problem.answer, may_lead_in=False), stated_value(given)
    if target is not None and value is not None:
        # Within 0.001, or 0.1% for targets below 1: large answers need every digit, and 0 is not 0.000002.
        # A boxed target is exact, so there the tolerance is a thousand times tighter.
        return abs(value - target) <= min(Fraction(1), abs(target)) / (10**6 if latex else 1000)
    if words(given, latex) == words(problem.answer, latex):
        return True
    # A date or a time is not a division, whatever a parser of mathematics makes of it.
    return (
        latex and not re.fullmatch(r"\d+(?:/\d+/|:)[\d:]+", problem.answer) and same_mathematics(given, problem.answer)
    )


def words(text: str, keep_case: bool) -> list[str]:
    """Without a closing full stop, or the brackets around an option's letter."""
    text = re.sub(r"^\((\w)\)$", r"\1", text.strip().rstrip("."))
    return (text if keep_case else text.casefold()).split()


def same_mathematics(given: str, target: str) -> bool:
    from math_verify import parse, verify

    # Its time limit needs an alarm signal. On Windows it would fail in silence, and every answer would be wrong.
    seconds = 5 if os.name == "posix" and threading.current_thread() is threading.main_thread() else None
    expected, actual = (parse(rf"$\boxed{{{text}}}$", parsing_timeout=seconds) for text in (target, given))
    return verify(expected, actual, timeout_seconds=seconds)


def interval(correct: int, n: int) -> tuple[float, float]:
    """Wilson's 95% interval, which stays sensible at 0% and 100%."""
    z = 1.959964
    centre = (correct + z**2 / 2) / (n + z**2)
    half = z / (n + z**2) * math.sqrt(correct * (n - correct) / n + z**2 / 4)
    return (centre - half if correct else 0.0), (centre + half if correct < n else 1.0)
