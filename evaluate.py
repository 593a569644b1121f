"""Score a trained run, or ask it a question.

python evaluate.py RUN                         # the test sets that the run names
python evaluate.py RUN --data svamp mine.csv
python evaluate.py RUN --ask "Ann has 3 bags of 6 eggs. How many eggs has she?"
"""

import json
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from tqdm import tqdm

from pmps.analysis.paper import paper_accuracies
from pmps.analysis.probes import top_tokens
from pmps.data import sources
from pmps.data.problems import Problem, clean_text
from pmps.data.scoring import interval, is_correct
from pmps.engine.decoding import Answer
from pmps.engine.reasoner import LatentReasoner, Reasoner
from pmps.errors import UserError, one_line_errors
from pmps.flags import Parser, add_flags, positive
from pmps.run import files
from pmps.run.folder import read_settings
from pmps.run.models import load_model
from pmps.settings import Settings

BATCH_SIZE = 64
FLAGS = ["device", "precision", "max_answer_tokens", "max_chain_tokens"]
FLAGS += ["question_column", "steps_column", "answer_column"]


@torch.no_grad()
def generate(model: Reasoner, questions: list[str], batch_size: int = BATCH_SIZE) -> list[Answer | None]:
    """One answer per question, in order, and None for a question that is too long for the model."""
    ids = model.backbone.text.questions(questions)
    # Longest first: batches of similar length have little padding, and too large a batch fails at once.
    order = sorted((i for i in range(len(ids)) if len(ids[i]) <= model.room), key=lambda i: -len(ids[i]))
    answers: dict[int, Answer] = {}
    training = model.training
    model.eval()
    with model.backbone.autocast():
        for start in tqdm(range(0, len(order), batch_size), leave=False, delay=3, disable=None):
            chosen = order[start : start + batch_size]
            answers |= zip(chosen, model.answer([ids[i] for i in chosen]), strict=True)
    model.train(training)
    return [answers.get(i) for i in range(len(ids))]


def predict(model: Reasoner, problems: list[Problem], batch_size: int = BATCH_SIZE) -> list[dict[str, Any]]:
    """The rows of eval/NAME.jsonl. A question that is too long for the model counts as wrong."""
    rows = []
    for problem, answer in zip(problems, generate(model, [p.question for p in problems], batch_size), strict=True):
        row: dict[str, Any] = {"question": problem.question, "target": problem.answer}
        if answer is None:
            row |= {"output": "", "correct": False, "length": 0}
            row["error"] = f"the question is longer than {model.room} tokens"
        else:
            row |= {"output": answer.text, "correct": is_correct(answer.text, problem), "length": answer.length}
            row |= {cap: True for cap in ("hit_token_cap", "hit_latent_cap") if getattr(answer, cap)}
        rows.append(row)
    return rows


def summarize(rows: list[dict[str, Any]]) -> dict[str, Any]:
    correct, answered = sum(row["correct"] for row in rows), sum("error" not in row for row in rows)
    return {
        "accuracy": correct / len(rows),
        "interval": interval(correct, len(rows)),
        "n": len(rows),
        "mean_length": sum(row["length"] for row in rows) / max(1, answered),
        "too_long": len(rows) - answered,
        "hit_token_cap": sum("hit_token_cap" in row for row in rows),
        "hit_latent_cap": sum("hit_latent_cap" in row for row in rows),
    }


def score(
    model: Reasoner,
    tests: dict[str, list[Problem]],
    folder: Path,
    settings: Settings,
    batch_size: int = BATCH_SIZE,
    examples: int = 0,
) -> None:
    """Save every prediction under eval/, and print some `examples` and the results."""
    results = {}
    for name, problems in tests.items():
        rows = predict(model, problems, batch_size)
        results[name] = summarize(rows)
        files.write_lines(folder / "eval" / f"{name}.jsonl", rows)
        files.write_json(folder / "eval" / f"{name}.json", results[name])
        for row in rows[: examples if len(results) == 1 else 0]:
            verdict = "right" if row["correct"] else f"should be {row['target']}"
            print(f"{row['question']}  ->  {row['output'][:200]!r}  ({verdict})")
    print_table(results, paper_accuracies(settings.model, settings.method, settings.data))


def print_table(results: dict[str, dict[str, Any]], paper: dict[str, float]) -> None:
    paper = {name: paper[name] for name in results if name in paper}
    width = max(map(len, [*results, "average"]))
    print(f"\n{'':{width}}       n  accuracy   95% interval  length" + "  paper's accuracy" * bool(paper))
    for name, result in results.items():
        span = "{:.1%} to {:.1%}".format(*result["interval"])
        line = f"{name:{width}} {result['n']:7} {result['accuracy']:9.2%} {span:>14} {result['mean_length']:7.2f}"
        line += f" {paper[name]:16.2f}%" if name in paper else ""
        print(line + f"  ({result['too_long']} too long for the model, counted as wrong)" * bool(result["too_long"]))
    if len(results) > 1:
        line = f"{'average':{width}} {mean(result['accuracy'] for result in results.values()):17.2%}"
        print(line + (f" {mean(paper.values()):39.2f}%" if len(paper) == len(results) else ""))


def ask(model: Reasoner, question: str) -> None:
    (row,) = predict(model, [Problem(question, (), "")])
    if "error" in row:
        raise UserError(f"{row['error']}: shorten it")
    if isinstance(model, LatentReasoner) and model.latents:
        for i, tokens in enumerate(top_tokens(model, [question])[0]):
            print(f"latent {i + 1}: {' '.join(map(repr, tokens))}")
    print(row["output"])


def first_rows(tests: dict[str, list[Problem]], limit: int, folder: Path) -> dict[str, list[Problem]]:
    """Cut each set to `limit` questions, under another name where that would replace a fuller result."""
    cut = {}
    for name, problems in tests.items():
        earlier = folder / "eval" / f"{name}.json"
        fuller = limit < len(problems) and earlier.exists() and json.loads(earlier.read_bytes())["n"] > limit
        cut[f"{name}-first{limit}" if fuller else name] = problems[:limit]
    return cut


def main(arguments: list[str] | None = None) -> None:
    parser = Parser(description="Score a trained run, or ask it a question.")
    parser.add_argument("run", type=Path, help="a folder written by train.py")
    parser.add_argument("--data", nargs="+", metavar="NAME_OR_FILE", help="what to score (default: the run's --test)")
    parser.add_argument("--ask", metavar="QUESTION", help="answer this instead, and show what each latent decodes to")
    parser.add_argument("--batch-size", type=positive, default=BATCH_SIZE, metavar="N", help="(default: %(default)s)")
    parser.add_argument("--limit", type=positive, metavar="N", help="only the first N questions of each set")
    add_flags(parser, FLAGS, Settings(precision="float32"))
    args = parser.parse_args(arguments)
    changes = {name: value for name, value in vars(args).items() if name in FLAGS}

    with one_line_errors():
        if args.ask is not None:
            if not clean_text(args.ask):
                raise UserError("--ask needs a question")
            return ask(load_model(args.run, **changes), clean_text(args.ask))
        settings = read_settings(args.run, **changes)
        tests = sources.load_tests(tuple(args.data or settings.test), settings.columns)
        if not tests:
            raise UserError(f"{args.run} names no test set: give --data or --ask")
        tests = first_rows(tests, args.limit, args.run) if args.limit else tests
        score(load_model(args.run, **changes), tests, args.run, settings, args.batch_size)


if __name__ == "__main__":
    main()
