"""Files as people save them give the same problems as a clean one, or a message that names the cause."""

import csv
import gzip
import io
import json
import random
import re

import pytest

import pmps
from pmps.data import sources
from pmps.data.problems import Problem, make_problem
from pmps.errors import UserError

pyarrow = pytest.importorskip("pyarrow")  # it comes with `datasets`, which the GPU tests do without
pytest.importorskip("pyarrow.parquet")
EXPECTED = [
    Problem('Zoë buys 2 "crêpes", at $617; total?', ("<<2*617=1234>>",), "1234"),
    Problem("Ten, halved, twice less 0?", ("<<10/2=5>>", "<<5-0=5>>"), "5"),
    Problem("Say -0.5.", (), "-0.5"),
]
ROWS = [{"question": p.question, "steps": list(p.steps), "answer": p.answer} for p in EXPECTED]
TEXT = "".join(f"{p.question}||{' '.join(p.steps)} #### {p.answer}\n" for p in EXPECTED)


def table(delimiter=",", header=("question", "steps", "answer"), answers=None, steps=" ".join):
    out = io.StringIO()
    answers = answers or [p.answer for p in EXPECTED]
    rows = [(p.question, steps(list(p.steps)), answer) for p, answer in zip(EXPECTED, answers, strict=True)]
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(tmp_path, name, content, **columns):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return pmps.read(tmp_path / name, **columns)


FILES = {
    "clean.txt": TEXT,
    "decomposed accents.txt": TEXT.replace("ë", "e\u0308"),
    "no-break spaces.txt": TEXT.replace(" ", "\xa0"),
    "clean.json": json.dumps(ROWS, indent=2),
    "clean.jsonl": lines(ROWS),
    "lines named.json": lines(ROWS),
    "numbers.jsonl": lines(row | {"answer": value} for row, value in zip(ROWS, [1234, 5.0, -5e-1], strict=True)),
    "gsm8k.jsonl": lines(
        {"question": p.question, "answer": "".join(f"So {s}it is.\n" for s in p.steps) + f"#### {p.answer}"}
        for p in EXPECTED
    ),
    "wrapped.json": json.dumps({"version": 2, "tags": ["maths"], "examples": ROWS}),
    "lists by column.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas.json": json.dumps({name: {i: row[name] for i, row in enumerate(ROWS)} for name in ROWS[0]}),
    "pandas by index.json": json.dumps(dict(enumerate(ROWS))),
    "pandas split.json": json.dumps({"columns": list(ROWS[0]), "data": [list(row.values()) for row in ROWS]}),
    "clean.csv": table(),
    "CAPITALS.CSV": table(header=("Question", " COT", "Answer ")),
    "public names.csv": table(header=("input", "solution", "target")),
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "money.csv": table(answers=["1,234", "$5.00", "−$0.50"]),
    "python lists.csv": table(steps=repr),
    "json lists.csv": table(steps=json.dumps),
    "title.csv": "My questions\n\n" + table(),
    "excel.csv": "sep=;\n" + table(";").replace("\n", ";;\n") + ";;;;\n",
    "joined.csv": table().replace("\nSay", "\nquestion,steps,answer\nSay"),
}
SAVED = {
    "as is": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "windows": lambda text: text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n  \n") + "\n",
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_problems(name, saved, tmp_path):
    assert read(tmp_path, name, SAVED[saved](FILES[name])) == EXPECTED


@pytest.mark.parametrize("name", ["clean.txt", "clean.jsonl", "wrapped.json", "semicolons.csv", "tabs.tsv"])
def test_a_gzipped_file_gives_the_same_problems(name, tmp_path):
    assert read(tmp_path, f"{name}.gz", gzip.compress(FILES[name].encode())) == EXPECTED


def test_dotted_flags_reach_into_nested_columns(tmp_path):
    rows = [{"chat": [{"text": r["question"]}], "truth": {"how": r["steps"], "value": r["answer"]}} for r in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    columns = {"question_column": "chat.0.text", "steps_column": "truth.how", "answer_column": "truth.value"}
    assert pmps.read(tmp_path / "a.parquet", **columns) == EXPECTED
    assert read(tmp_path, "one row.json", json.dumps(rows[0]), **columns) == EXPECTED[:1]
    with pytest.raises(UserError, match=re.escape("['chat.0.text', 'truth.how', 'truth.value']")):
        pmps.read(tmp_path / "a.parquet")


def test_a_column_flag_that_matches_nothing_is_an_error(tmp_path):
    with pytest.raises(UserError, match="no file has a column 'wrok'"):
        read(tmp_path, "a.csv", table(), steps_column="wrok")


def test_parquet(tmp_path):
    rows = [row | {"answer": float(row["answer"])} for row in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert pmps.read(tmp_path / "a.parquet") == EXPECTED


def test_flags_name_other_columns(tmp_path):
    columns = {"question_column": "frage", "steps_column": "Weg", "answer_column": "LÖSUNG"}
    assert read(tmp_path, "a.csv", table(";", ("Frage", "Weg", "Lösung")), **columns) == EXPECTED


@pytest.mark.parametrize(
    "row",
    [
        {"Body": "Tom has 3.", "Question": "And 4 more?", "Equation": "( 3.0 + 4.0 )", "Answer": 7.0},
        {"sQuestion": " Tom has 3. And 4 more? ", "lSolutions": [7.0], "lEquations": ["X=3+4"]},
        {"instruction": "Tom has 3. And 4 more?", "output": "The answer is 7"},
        {"input": "Tom has 3. And 4 more?", "code": "return 7", "target": 7.0},
        {"question": "Tom has 3. And 4 more?", "final_ans": "7"},
    ],
)
def test_the_public_benchmarks_columns(row, tmp_path):
    assert read(tmp_path, "a.json", json.dumps([row])) == [Problem("Tom has 3. And 4 more?", (), "7")]


@pytest.mark.parametrize(
    ("solution", "steps", "prose"),
    [
        ("Half is $2.50. Twice that is 5. So 5.", ("Half is $2.50.", "Twice that is 5. So 5."), True),
        ("It is 5.", ("It is 5.",), True),
        ("Halve it\n\nDouble it", ("Halve it", "Double it"), False),
        (["Halve it.", " ", 5], ("Halve it.", "5"), False),
        ("['Halve it.' \"It's 5.\"]", ("Halve it.", "It's 5."), False),
        (r"['\frac{10}{2} \times \nu', '5']", (r"\frac{10}{2} \times \nu", "5"), False),
        (repr([r"\frac{10}{2}", 'it\'s\n"5"']), (r"\frac{10}{2}", 'it\'s\n"5"'), False),
        (json.dumps([r"\theta é", "5"]), (r"\theta é", "5"), False),
        (float("nan"), (), False),
    ],
)
def test_steps_as_prose_lines_or_a_list(solution, steps, prose):
    assert make_problem("?", solution, 5)[:4] == ("?", steps, "5", prose)


@pytest.mark.parametrize(
    ("solution", "answer", "cot"),
    [
        (["7*2=14", "Now check.", "Done."], "14", "7*2=14 Now check."),
        ("So <<7*2=14>>14 hats, and <<14-5=9>>9 left.", "9", "<<7*2=14>>"),
        ("Hats: 7*2=14 Red hats: 14/2=7 14-7+2=9 hats", "9", "Hats: 7*2=14 Red hats: 14/2=7"),
        ("He earns 6*3=$18/day So he has 18*2=$36", "36", "He earns 6*3=$18/day"),
        ("It is 3 rows * 4 = 12 seats - 2 seats = 10 seats", "10", ""),
        ("Mr. Lee has 7*2=14. Mrs. Lee has 14-5=9.", "9", "Mr. Lee has 7*2=14."),
        (
            "He has 90 - 10 = 80 after losing 10 of them. Each gets 80/8 = 10.",
            "10",
            "He has 90 - 10 = 80 after losing 10 of them.",
        ),
        ("2+2=4\n4*3=12\n12/3=4\nSo there are 4.\nCheck: 4*3=12", "4", "2+2=4 4*3=12"),
        ("7*2=14\n14-5=9\nThe answer is 9.", "9", "7*2=14"),
        ("6 3 0 + 0 2 4 0", "6 5 4 0", "6 3 0 + 0 2 4 0"),
        ("Double it.\nTake five away.", "9", "Double it. Take five away."),
        ("First 2 << 2 = 8.\nThen 8 >> 2 = 2.\nAdd one to get 3.", "3", "First 2 << 2 = 8. Then 8 >> 2 = 2."),
        ("First 2<<2 = 8. Then 8>>2 = 2. Add one to get 3.", "3", "First 2<<2 = 8. Then 8>>2 = 2."),
        ("Both swim. A whale is larger.\nIt is the Whale", "whale", "Both swim."),
        ("A car is fast.\nSo A is right.", "A", "A car is fast."),
    ],
)
def test_the_teacher_reads_up_to_the_part_that_states_the_answer(solution, answer, cot):
    assert make_problem("?", solution, answer).cot == cot


@pytest.mark.parametrize(
    ("row", "cot"),
    [
        ({"response": "He has 7*2=14.\nThen 14-5=9.\nThe answer is: 9"}, "He has 7*2=14."),
        ({"response": "He has 7*2=14.\nThen 14-5=9.\n#### 9\nThe answer is: 9"}, "He has 7*2=14."),
        ({"output": "He has 7*2=14. So the answer is 9."}, "He has 7*2=14."),
        ({"output": "He has 7*2=14.\nThe final answer is: $\\boxed{9}$"}, "He has 7*2=14."),
        (
            {"solution": "#### First\n7*2=14.\n#### Then\nHe loses 5.\nSo $\\boxed{9}$."},
            "#### First\n7*2=14.\n#### Then\nHe loses 5.",
        ),
        ({"cot": "<think><<7*2=14>> <<14-5=9>></think>", "cot_answer": "\\boxed{9}"}, "<<7*2=14>>"),
        ({"solution": "7*2=14\n14-5=9\n#### 9", "correct": True}, "7*2=14"),
    ],
)
def test_a_worked_solution_gives_its_chain_and_its_answer(row, cot, tmp_path):
    (problem,) = read(tmp_path, "a.jsonl", lines([{"question": "?"} | row]))
    assert (problem.cot, problem.answer) == (cot, "9")


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"options": ["A)cod", "B)owl"], "rationale": "Wings.\nSo it is B", "correct": "B"}, "Flies?\nA)cod\nB)owl"),
        ({"choices": ["cod", "owl"], "answer": "B"}, "Flies?\n(A) cod\n(B) owl"),
        ({"choices": "['cod', 'owl']", "answer": "owl"}, "Flies?\n(A) cod\n(B) owl"),
        ({"choices": {"text": ["cod", "owl"], "label": ["A", "B"]}, "answerKey": "B"}, "Flies?\n(A) cod\n(B) owl"),
        ({"options": {"A": 40, "B": 60}, "answer": 60}, "Flies?\n(A) 40\n(B) 60"),
    ],
)
def test_the_question_includes_its_options(row, question, tmp_path):
    (problem,) = read(tmp_path, "a.jsonl", lines([{"question": "Flies?"} | row]))
    assert (problem.question, problem.answer) == (question, "B")


@pytest.mark.parametrize(("given", "question"), [("", "Add them."), ("4 and 5", "Add them.\n4 and 5")])
def test_an_input_follows_its_instruction(given, question, tmp_path):
    row = {"instruction": "Add them.", "input": given, "output": "That makes 9. The answer is 9.", "answer": "9.0"}
    assert read(tmp_path, "a.json", json.dumps([row])) == [Problem(question, (), "9")]


def test_a_quoted_question_may_span_lines(tmp_path):
    (problem,) = read(tmp_path, "a.csv", 'question,answer\n"Ann has 1,200, Bo 3.\nSum?",1203\n')
    assert (problem.question, problem.answer) == ("Ann has 1,200, Bo 3.\nSum?", "1203")


@pytest.mark.parametrize(
    ("solution", "kept", "answer"),
    [
        (r"Halve it. So $x=\boxed{\frac{1}{2}}$. Done.", ("Halve it.",), r"\frac{1}{2}"),
        (r"We get \[x=1.\] First $\boxed{1}$. No: $\boxed{\{2\}}$", (r"We get \[x=1.\]",), r"\{2\}"),
        (r"It is $\boxed 2$.", (), "2"),
    ],
)
def test_a_math_solution_keeps_its_answer_from_the_teacher(solution, kept, answer, tmp_path):
    (problem,) = read(tmp_path, "a.jsonl", lines([{"problem": "?", "solution": solution, "level": "Level 1"}]))
    assert (problem.cot_steps, problem.answer, problem.prose, problem.latex) == (kept, answer, True, True)
    assert " ".join(problem.steps) == solution


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
BROKEN = [
    ("a.txt", "", " is empty"),
    ("a.json", " \n", " holds no usable rows"),
    ("a.csv", "question,answer\n", " holds no usable rows"),
    ("a.txt", LFS, ", line 1: this is a Git LFS pointer"),
    ("a.parquet", LFS, ", line 1: this is a Git LFS pointer"),
    ("a.parquet", TEXT, " is not a readable Parquet file"),
    ("a.xlsx", "PK", ": save it as .txt"),
    ("a.txt", TEXT + "Why?||<<1=1>>\n", ", line 4: no answer"),
    ("a.txt", TEXT + "Why?||<<1=1>> #### \n", ", line 4: no answer"),
    ("a.txt", TEXT + "||<<1=1>> #### 1\n", ", line 4: no question"),
    ("a.txt", "Why? #### 1\n", ", line 1: no '||'"),
    ("a.txt", TEXT.replace("\n", ""), ", line 1: more than one '||'"),
    ("a.txt", ("Ok?|| #### 1\n" + TEXT).encode("cp1252"), ", line 2: not UTF-8"),
    ("a.csv", table().encode("utf-16"), ", line 1: not UTF-8"),
    ("a.csv", "question,answer\na,1\n".encode("utf-16-le"), " holds NUL bytes"),
    ("a.jsonl", lines(ROWS) + '{"question": "cut', ", line 4: invalid JSON"),
    ("a.json", '["just text"]', ", row 1: not an object"),
    ("a.jsonl", lines([ROWS[0], {"question": "?", "answer": None}]), ", row 2: no answer"),
    ("a.jsonl", lines([{"question": "?", "answer": [1, 2]}]), ", row 1: a list or object"),
    ("a.jsonl", lines([{"question": "?", "steps": ["a"], "result": 1}]), ", row 1: no answer column"),
    ("a.jsonl", lines([{"problem": "?", "solution": r"\boxed{1"}]), r", row 1: a \boxed{ that is never closed"),
    (
        "a.jsonl",
        lines([{"problem": "a", "input": "b", "output": 1}]),
        ", row 1: the columns ['problem', 'input']",
    ),
    (
        "a.csv",
        "text,answer\na,1\n",
        ", line 1: no question column among ['text', 'answer']: name it with --question-column",
    ),
    ("a.csv", "question,result\na,1\n", ", line 1: no answer column"),
    ("a.csv", "question,answer,Answer\na,1,2\n", ", line 1: the columns ['answer', 'Answer']"),
    ("a.csv", 'question,answer\n"two\nlines",1\nOne, two?,3\n', ", line 4: more cells than columns"),
    ("a.csv", 'question,answer\na,1\n"open,2\nb,3\n', ", line 3: a quote is misplaced or never closed"),
    ("a.csv", "question,answer\na,1\nTotal,1\n", ", line 3: this looks like a spreadsheet's total"),
    ("a.tsv", 'question\tanswer\n"Big one?\t1\nA nail of 2"\t2\n', ", line 2: a quote is misplaced"),
    ("a.csv", 'question,answer\n"Big one?,1\nA nail of 2",2\n', ", line 2: a quote is misplaced"),
    ("a.jsonl", lines(ROWS) + '{"question": "Smile \\ud83d", "answer": 1}', ", row 4: half of a character"),
    ("a.json", "[" * 100_000, ", from line 1: JSON nested too deeply"),
    ("a.jsonl", lines(ROWS) + '{"question": "?", "answer": ' + "7" * 100_000 + "}", ", from line 4: a number of"),
    ("a.txt", "?|| #### " + "7" * 100_000, ", line 1: an answer of more than 1,000 characters"),
    ("a.json", json.dumps({"train": ROWS, "test": ROWS}), " holds several lists of problems, ['train', 'test']"),
    ("a.json", json.dumps({"question": ["a", "b"], "answer": [1]}), ": the columns ['question', 'answer'] are not"),
    ("a.jsonl", lines([{"question": "?", "choices": ["2", "1", "0"], "answer": 2}]), ", row 1: the answer 2 could"),
    ("a.txt.gz", gzip.compress(TEXT.encode())[:-12], " is not a whole gzip file"),
    ("a.csv", "question,answer\na,#DIV/0!\n", ", line 2: the answer #DIV/0! is a spreadsheet's error"),
    ("a.txt", "Why?|| #### 12|checked\n", ", line 1: a '|' after the answer"),
    ("a.txt.gz", TEXT, " is not a whole gzip file"),
    ("a.csv", "question;answer\na;2,5\n", ", line 2: the answer '2,5' is ambiguous"),
    ("a.csv", "question;answer\na;1.234\n", ", line 2: the answer '1.234' is ambiguous"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_names_the_file_the_row_and_the_cause(name, content, message, tmp_path):
    with pytest.raises(UserError, match=re.escape(f"{tmp_path / name}{message}")):
        read(tmp_path, name, content)


def test_bad_rows_can_be_counted_instead(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT + "a|| ####\nb|| ####\n", "utf-8")
    tally = sources.Tally(skip_bad_rows=True)
    assert sources.load(str(tmp_path / "a.txt"), "train", tally=tally) == EXPECTED
    assert tally.skipped == {f"{tmp_path / 'a.txt'}: no answer": 2}


@pytest.mark.parametrize("seed", range(20))
def test_random_text_files_round_trip(seed, tmp_path):
    rng = random.Random(seed)
    pieces = [
        "a",
        "é",
        "7",
        " ",
        "  ",
        "\t",
        ",",
        ";",
        '"',
        "#",
        "| ",
        "\u2028",
        "\x0c",
        "<|endoftext|>",
        "$",
        "日",
        "\\",
    ]
    problems, text = [], ""
    for _ in range(20):
        question = "Q" + "".join(rng.choices(pieces, k=rng.randint(0, 12))) + "?"
        steps = tuple(f"<<{rng.randint(-9, 99)} * .5={rng.random():.2}>>" for _ in range(rng.randint(0, 5)))
        answer = rng.randint(-(10**7), 10**7)
        problems.append(Problem(question, steps, str(answer)))
        spelled = rng.choice(["{}", "{:,}", "{}.", "{:.2f}", "${:,.2f}"]).format(answer)
        gap, end = rng.choice(["", " ", "  "]), rng.choice(["\n", "\r\n", " \n\n"])
        text += f"{question}{gap}||{gap}{gap.join(steps)}{gap}####{gap}{spelled}{end}"
    assert read(tmp_path, "a.txt", text) == problems
