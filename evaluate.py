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

import checkpoint
import runs
import sources
from config import Parser, Settings, add_flags, positive
from data import room
from decoding import Answer
from errors import UserError, one_line_errors
from hardware import autocast
from loading import merge_lora
from methods import build_model
from paper import paper_accuracies
from probes import has_thoughts, top_tokens
from problems import Problem, clean_text
from scoring import interval, is_correct

BATCH_SIZE = 64
FLAGS = ["device", "precision", "max_answer_tokens", "max_chain_tokens"]
FLAGS += ["question_column", "steps_column", "answer_column"]


def load_run(folder: str | Path, **changes: Any) -> Any:
    """A run's model, ready for `generate`. The method and its settings come from the folder."""
    folder = Path(folder)
    # In float32 a question's answer does not depend on its batch. A model that had to save
    # memory in training may not fit in it, so that one keeps its precision.
    trained = runs.read_settings(folder)
    precision = trained.precision if trained.recompute else "float32"
    defaults = {"precision": precision, "device": "auto", "compile": False, "recompute": False}
    settings = runs.read_settings(folder, **defaults | changes)
    finished = checkpoint.is_finished(folder)
    if not finished and not (folder / checkpoint.CHECKPOINT).exists():
        raise UserError(f"{folder} has no final weights yet: finish it with train.py --resume --out {folder}")
    model = build_model(settings)
    if finished:
        checkpoint.load_weights(model, folder)
    else:
        print(f"{folder} is unfinished: using its checkpoint at step {checkpoint.load_checkpoint(model, None, folder)}")
    merge_lora(model)
    return model.eval().requires_grad_(False)


def predict(model: Any, problems: list[Problem], batch_size: int = BATCH_SIZE) -> list[dict[str, Any]]:
    """One row per problem, in order. A question too long for the model counts as wrong."""
    lengths = [len(ids) for ids in model.backbone.text.questions([problem.question for problem in problems])]
    limit = room(model.settings, model.backbone.max_length)
    order = sorted((i for i, length in enumerate(lengths) if length <= limit), key=lambda i: -lengths[i])
    answers: dict[int, Answer] = {}
    training = model.training
    model.eval()
    with torch.no_grad(), autocast(model.settings):
        for start in tqdm(range(0, len(order), batch_size), leave=False, delay=3, disable=None):
            chosen = order[start : start + batch_size]  # of similar length, so there is little padding
            answers |= zip(chosen, model.generate([problems[i].question for i in chosen]), strict=True)
    model.train(training)

    rows = []
    for i, problem in enumerate(problems):
        text, length = answers.get(i, Answer("", 0))
        row: dict[str, Any] = {"question": problem.question, "target": problem.answer, "output": text}
        row |= {"correct": is_correct(text, problem), "length": length}
        rows.append(row if i in answers else row | {"error": f"the question is longer than {limit} tokens"})
    return rows


def summarize(rows: list[dict[str, Any]]) -> dict[str, Any]:
    correct, answered = sum(row["correct"] for row in rows), sum("error" not in row for row in rows)
    return {
        "accuracy": correct / len(rows),
        "interval": interval(correct, len(rows)),
        "n": len(rows),
        "mean_length": sum(row["length"] for row in rows) / max(1, answered),
        "too_long": len(rows) - answered,
    }


def score(
    model: Any, tests: dict[str, list[Problem]], folder: Path, batch_size: int = BATCH_SIZE, examples: int = 0
) -> None:
    """Save every prediction under eval/, and print some `examples` and the results."""
    results = {}
    for name, problems in tests.items():
        rows = predict(model, problems, batch_size)
        results[name] = summarize(rows)
        runs.write_lines(folder / "eval" / f"{name}.jsonl", rows)
        runs.write_json(folder / "eval" / f"{name}.json", results[name])
        for row in rows[: examples if len(results) == 1 else 0]:
            verdict = "right" if row["correct"] else f"should be {row['target']}"
            print(f"{row['question']}  ->  {row['output'][:200]!r}  ({verdict})")
    print_table(results, paper_accuracies(model.settings.model, model.settings.method))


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


def ask(model: Any, question: str) -> None:
    (row,) = predict(model, [Problem(question, (), "")])
    if "error" in row:
        raise UserError(f"{row['error']}: shorten it")
    if has_thoughts(model):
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
            return ask(load_run(args.run, **changes), clean_text(args.ask))
        settings = runs.read_settings(args.run, **changes)
        tests = sources.load_tests(tuple(args.data or settings.test), settings)
        if not tests:
            raise UserError(f"{args.run} names no test set: give --data or --ask")
        tests = first_rows(tests, args.limit, args.run) if args.limit else tests
        score(load_run(args.run, **changes), tests, args.run, args.batch_size)


if __name__ == "__main__":
    main()
