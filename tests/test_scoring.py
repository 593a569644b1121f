import random
from decimal import Decimal
from fractions import Fraction

import pytest

from pmps.data.problems import Problem, clean_answer
from pmps.data.scoring import interval, is_correct, parse_number


@pytest.mark.parametrize(
    ("given", "target", "right"),
    [
        ("$29.00.", "29", True),
        ("1,234", "1234", True),
        ("-3", "3", False),
        ("3", "-3", False),
        ("-$3", "-3", True),
        ("none", "3", False),
        ("", "0", False),
        ("1/0", "1", False),
        ("3/4", "0.75", True),
        (".75", "3/4", True),
        ("18 eggs in 3 bags", "18", True),
        ("18 eggs in 3 bags", "3", False),
        ("9867631", "9867630", False),
        ("9000000000001", "9000000000000", False),
        ("3.3333", "3.3333333333", True),
        ("3.3", "3.3333333333", False),
        ("0", "0.0000020107", False),
        ("2.0107e-06", "0.0000020107", True),
        ("5:45", "5:45", True),
        ("5", "5:45", False),
        ("Yes.", "yes", True),
    ],
)
def test_answers_are_compared_as_numbers(given, target, right):
    assert is_correct(f"<<1+1=2>>The answer is: {given}", Problem("?", (), target)) == right


def test_a_chain_that_never_reaches_an_answer_is_wrong():
    assert not is_correct("<<2*9=18>> <<18", Problem("?", (), "18"))


@pytest.mark.parametrize(
    ("given", "target", "right"),
    [("0.5", r"\frac{1}{2}", True), (r"3\sqrt{2}", "3", False), ("1+x", "x+1", True), (r"\frac{", "1", False)],
)
def test_boxed_answers_are_compared_as_mathematics(given, target, right):
    assert is_correct(f"The answer is: {given}", Problem("?", (), target, latex=True)) == right


@pytest.mark.parametrize("seed", range(10))
def test_any_spelling_of_a_number_parses_to_it(seed):
    rng = random.Random(seed)
    for _ in range(200):
        value = Decimal(rng.randint(-(10 ** rng.randint(1, 13)), 10 ** rng.randint(1, 13))).scaleb(-rng.randint(0, 3))
        digits = rng.choice(["{:f}", "{:,f}", "{:.5f}", "{:,.3f}", "{:e}"]).format(abs(value))
        sign, money = rng.choice("-−") * (value < 0), rng.choice(["", "$", "€"])
        spelled = rng.choice([sign + money, money + sign]) + digits
        assert Decimal(clean_answer(spelled)) == value and clean_answer(spelled) == clean_answer(f"{value:f}")
        assert parse_number(
            rng.choice(["", "about "]) + spelled + rng.choice(["", ".", " eggs", ", or 7"])
        ) == Fraction(value)
        assert not is_correct(f"The answer is: {spelled}", Problem("?", (), clean_answer(f"{value + 1:f}")))


def test_no_output_crashes_the_parser():
    rng = random.Random(0)
    for _ in range(5000):
        text = "".join(rng.choices("0019-−+$.,/e ٣²x", k=rng.randint(0, 9)))
        assert isinstance(parse_number(text), Fraction) or "/0" in text or not set(text) & set("019")
        assert clean_answer(clean_answer(text)) == clean_answer(text)


def test_wilsons_interval():
    assert interval(50, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert interval(10, 10)[1] == 1
