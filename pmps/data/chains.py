"""A written solution's steps, and where the teacher has to stop reading them.

A teacher that has read the answer only copies it. So a list of steps, or of <<equations>>, loses its last
item, as in CODI. Any other text loses its closing part: the last step that states the answer, any such steps
directly before it, and whatever follows. A text that never states the answer is kept whole.
"""

import itertools
import re
from typing import NamedTuple

from pmps.data.values import NUMBER, number_value, stated_value, without_latex

ONLY_EQUATIONS = re.compile(r"<<.*>>", re.DOTALL)
EQUATION = re.compile(r"<<.*?>>", re.DOTALL)
# Within prose an equation hugs its brackets and stays inside a clause, which 1 << 3 and 8 >> 1 do not.
EQUATION_IN_PROSE = re.compile(r"<<(?! )(?:(?![.,;] [A-Za-z])[^\n])*?(?<! )>>")
BOX = re.compile(r"\\(?:boxed|fbox)\s*")
SENTENCE_END = re.compile(r"(?<!\bM[rs])(?<!\bMrs)(?<!\bDr)[.!?][$)\"']*(?=\s)|\\\]|\\end\{align\*?\}|(?=\n)")
EQUATION_END = re.compile(
    r"=\s*-?[$€£]?\.?\d[^\s=+*^\\]*(?!\S)"  # a result,
    r"(?:(?: +[^\sA-Z=+*×÷\\–-][^\s=+*\\]*)*(?= +[A-Z][a-z]+\b(?! *[-+*/=]))"  # its unit, and a new sentence;
    r"|(?!(?: +[a-z/']+)* *(?:[-+*/×÷=^\\–]|(?:x|times|plus|minus)\b))(?=(?:(?! [A-Z])[^=])*=))"  # or a new equation
)
# A number that stands by itself, and so may be a result: not the 2 of 2x, x^2, 2 + 3 or \sqrt{2}.
LONE_NUMBER = re.compile(
    rf"(?<![\w^{{/.,*+×÷)])(?<![*+×÷] ){NUMBER}(?![\d^}}]|[.,]\d|[a-z]\b|\\[a-z]|\s*[-+*/×÷]\s*[\d$(])"
)


class Chain(NamedTuple):
    steps: tuple[str, ...]
    closing: int  # how many steps at the end the teacher does not read
    prose: bool = False  # free text with no boundaries of its own: `steps` is only the part kept and the closing part


def read_chain(solution: list[str] | str, answer: str) -> Chain:
    if isinstance(solution, list) or not solution:
        return Chain(tuple(solution), 1)
    if "<<" in solution and not BOX.search(solution):
        pattern = EQUATION if ONLY_EQUATIONS.fullmatch(solution) else EQUATION_IN_PROSE
        if equations := pattern.findall(solution):
            return Chain(tuple(equations), 1)
    cut = closing_start(solution, answer)
    prose = "\n" not in solution or bool(BOX.search(solution))
    kept, closing = ([part] if prose else part.split("\n") for part in (solution[:cut], solution[cut:]))
    kept, closing = ([step.strip() for step in part if step.strip()] for part in (kept, closing))
    return Chain((*kept, *closing), len(closing), prose)


def closing_start(text: str, answer: str) -> int:
    """Where the closing part begins, or the end of the text if there is none."""
    steps = [(start, end) for start, end in step_spans(text) if re.search(r"\w", text[start:end])]
    if box := BOX.search(text):  # the first box, since some solutions go on to find the same answer another way
        last = next(i for i, (_, end) in enumerate(steps) if end > box.start())
    else:
        stating = (i for i in reversed(range(len(steps))) if states(text[slice(*steps[i])], answer))
        last = next(stating, len(steps))
        if last == len(steps):
            return len(text)
    while last > 0 and states(text[slice(*steps[last - 1])], answer):
        last -= 1
    return steps[last][0] if last else 0


def step_spans(text: str) -> list[tuple[int, int]]:
    """A step ends at the end of a line, a sentence or an equation."""
    ends = [0, *(end.end() for end in SENTENCE_END.finditer(text)), len(text)]
    for start, end in list(itertools.pairwise(ends)):
        ends += [result.end() for result in EQUATION_END.finditer(text, start, end)]
    return list(itertools.pairwise(sorted(set(ends))))


def states(step: str, answer: str) -> bool:
    """Whether the answer is the step's result, after its last "=", or its conclusion, if it has no result."""
    step = without_latex(step)
    working, _, result = step.rpartition("=")
    if not re.search(r"\d|\\", result):  # as in 20 = x
        working, result = "", step
    # A number from the working may come up again after the result: "100 - 20 = 80 are left after losing 20".
    operands = {number_value(number) for number in re.finditer(NUMBER, working.replace("-", " "))}
    numbers = [number_value(number) for number in LONE_NUMBER.finditer(result)]
    if stated_value(answer, may_lead_in=False) in [*numbers[:1], *(set(numbers) - operands)]:
        return True
    if re.fullmatch(r"-?[\d.]+", answer):
        return False
    if letter := re.fullmatch(r"\(?([A-Z])\)?", answer):  # an option, which "A van" and "I see" are not
        return bool(re.search(rf"\b{letter[1]}\b(?!(?<=[AI]) (?!is\b)[a-z])", step))
    spelled = r"\s*".join(map(re.escape, "".join(without_latex(answer).split())))
    return bool(re.search(rf"(?<!\w){spelled}(?!\w)", result.replace("dfrac", "frac"), re.IGNORECASE))
