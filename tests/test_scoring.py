import random
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction

import pytest

from pmps.data.problems import Problem, make_problem
from pmps.data.scoring import interval, is_correct
from pmps.data.values import clean_answer, stated_value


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
        ("18 eggs in 3 bags", "18", False),
        ("18 eggs", "18", True),
        ("x = 18", "18", True),
        ("45, in all,", "45", True),
        (r"\frac{5}{6}", "5", False),
        (r"\frac{1}{4}", "0.25", True),
        (r"3\sqrt{5}", "3", False),
        (r"-\sqrt{3}", "3", False),
        ("3^20", "3", False),
        ("3²", "3", False),
        ("3x", "3", False),
        ("3 million", "3", False),
        ("not 3", "3", False),
        ("10:15", "10", False),
        ("2 1/4", "2", False),
        ("2 1/4", "2.25", True),
        ("21 or 22", "21", False),
        ("7{,}500", "7500", True),
        ("9", "9 (pens)", True),
        ("9 pens", "9 (pens)", True),
        ("8", "9 (pens)", False),
        ("35", "35%", True),
        ("60", "60 km/h", True),
        ("5 am", "5 pm", False),
        ("66", "Route 66", False),
        ("(C)", "C", True),
        ("C", "(C)", True),
        ("(A)", "C", False),
        pytest.param("9" * 100_000, "9", False, id="100,000 digits"),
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


@pytest.mark.parametrize(
    ("given", "boxed", "right"),
    [
        ("5e-7", "5e-7", True),
        ("0.000006", "5e-7", False),
        ("10/20/2011", "02/04/2011", False),
        ("02/04/2011", "02/04/2011", True),
        (r"\frac{1}{1001}", r"\frac{1}{1000}", False),
        ("21 or 22", "21", False),
        ("2 1/4", "2", False),
    ],
)
def test_a_boxed_target_is_exact(given, boxed, right):
    assert is_correct(f"The answer is: {given}", make_problem("?", None, rf"\boxed{{{boxed}}}")) == right


def test_mathematics_is_compared_without_an_alarm_signal_too():
    problem = Problem("?", (), "x+1", latex=True)
    with ThreadPoolExecutor(1) as pool:  # as on Windows, there is no alarm outside the main thread
        assert pool.submit(is_correct, "The answer is: 1+x", problem).result()


@pytest.mark.parametrize("seed", range(10))
def test_any_spelling_of_a_number_parses_to_it(seed):
    rng = random.Random(seed)
    for _ in range(200):
        value = Decimal(rng.randint(-(10 ** rng.randint(1, 13)), 10 ** rng.randint(1, 13))).scaleb(-rng.randint(0, 3))
        digits = rng.choice(["{:f}", "{:,f}", "{:.5f}", "{:,.3f}", "{:e}"]).format(abs(value))
        sign, money = rng.choice("-−") * (value < 0), rng.choice(["", "$", "€"])
        spelled = rng.choice([sign + money, money + sign]) + digits
        assert Decimal(clean_answer(spelled)) == value and clean_answer(spelled) == clean_answer(f"{value:f}")
        assert stated_value(
            rng.choice(["", "about "]) + spelled + rng.choice(["", ".", " eggs", ", in total"])
        ) == Fraction(value)
        assert not is_correct(f"The answer is: {spelled}", Problem("?", (), clean_answer(f"{value + 1:f}")))


def test_no_output_crashes_the_parser():
    rng = random.Random(0)
    for _ in range(5000):
        text = "".join(rng.choices("0019-−+$.,/e ٣²x", k=rng.randint(0, 9)))
        assert stated_value(text) is None or set(text) & set("019")
        assert clean_answer(clean_answer(text)) == clean_answer(text)


def test_wilsons_interval():
    assert interval(50, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert interval(10, 10)[1] == 1
