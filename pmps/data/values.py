"""Numbers in text: one spelling for each, and the value that a short answer states."""

import re
from decimal import Decimal
from fractions import Fraction

LONGEST_ANSWER = 1000  # characters

# 18, -3, .5, 15., 1,234.5, $5.00, -$3, 2e-06
NUMBER = (
    r"(?P<sign>[-−+]?[$€£]? ?[-−]?)"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]*)?|\.[0-9]+)"
    r"(?P<exponent>[eE][-+]?[0-9]{1,3})?"
)
# A number, a fraction (3/4) or a mixed number (1 1/2), with nothing around it but words and punctuation.
WORDS = r"(?:[^\W\d_²³½¼¾π]|[\s.,;:()\"'’*%$€£°]|(?<=[^\W\d])[-/](?=[^\W\d]))*"
VALUE = re.compile(
    rf"(?P<before>{WORDS}?(?:\b[^\W\d] ?= ?)?)(?<![^\W\d_]){NUMBER}"
    rf"(?:(?: (?P<numerator>[0-9]+))?/(?P<denominator>[0-9]+))?(?![^\W\d_]\b)(?P<after>{WORDS}!?)"
)
# Words that make the text mean something other than its number, as in "2 million", "not 5" or "5 pm".
CHANGES_THE_VALUE = re.compile(
    r"\b(?:not|or|than|minus|negative|plus|pi|sqrt|root|squared|cubed|half|dozen|hundred|thousand|[mb]illion"
    r"|trillion|zero|one|two|three|four|five|six|seven|eight|nine|ten|[ap]\.?m)\b",
    re.IGNORECASE,
)


def number_value(match: re.Match[str]) -> Decimal:
    value = Decimal(match["digits"].replace(",", "") + (match["exponent"] or ""))
    return value.copy_negate() if "-" in match["sign"] or "−" in match["sign"] else value


def clean_answer(text: str) -> str:
    """One spelling for each number, so 1,234 and $1234.00 train and score alike. Other text is kept."""
    match = re.fullmatch(NUMBER + r"\.?(?:\s?[$€£])?", text)
    if not match:
        return text
    plain = f"{number_value(match) or Decimal(0):f}"
    return plain.rstrip("0").rstrip(".") if "." in plain else plain


def without_latex(text: str) -> str:
    r"""Plain spellings of the LaTeX that only dresses a number up: 4{,}200, \frac{1}{2}, \$3, \boxed{5}."""
    text = re.sub(r"\\(?:!|left|right)|\\(?=[$%])", "", text.replace("{,}", ","))
    text = re.sub(r"(?<=\d)(?=\\[dt]?frac\{\d)", " ", text)  # a mixed number
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    return re.sub(r"\\(?:boxed|text)\{([^{}]*)\}", r"\1", text)


def stated_value(text: str, may_lead_in: bool = True) -> Fraction | None:
    """The value of `text`, exactly, if it states one and only one. A unit may follow, as in "7 mugs"."""
    match = VALUE.fullmatch(without_latex(text).strip()) if len(text) <= LONGEST_ANSWER else None
    if not match or CHANGES_THE_VALUE.search(f"{match['before']} {match['after']}"):
        return None
    if (match["before"].strip() and not may_lead_in) or int(match["denominator"] or 1) == 0:
        return None
    value, denominator = Fraction(number_value(match)), int(match["denominator"] or 1)
    if match["numerator"] is None:
        return value / denominator
    part = Fraction(int(match["numerator"]), denominator)
    return value - part if value < 0 else value + part
