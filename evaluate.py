"""Score a trained run, or ask it a question.

python evaluate.py RUN                         # the test sets that the run names
python evaluate.py RUN --data svamp mine.csv
python evaluate.py RUN --ask "Ann has 3 bags of 6 eggs. How many eggs has she?"
"""

from dataclasses import replace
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
from pmps.data.sources import TestSet
from pmps.engine.decoding import Answer
from pmps.engine.reasoner import LatentReasoner, Reasoner
from pmps.errors import UserError, one_line_errors
from pmps.flags import Parser, add_run_flags, given_settings, positive
from pmps.run.folder import read_settings
from pmps.run.models import load_model
from pmps.run.results import result_name, save_result

BATCH_SIZE = 64
LIMITS = {
    "too_long": "questions are too long for the model, and count as wrong",
    "hit_token_cap": "outputs were cut off before they ended: see --max-answer-tokens and --max-chain-tokens",
    "hit_latent_cap": "questions ran out of latents: see --latents",
}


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
    tests: dict[str, TestSet],
    run: Path,
    paper: dict[str, float],
    batch_size: int = BATCH_SIZE,
    examples: int = 0,
) -> dict[str, dict[str, Any]]:
    """Save every prediction under eval/, and print some `examples` and the table. `paper` is by source."""
    results, comparable = {}, {}
    for name, test in tests.items():
        rows = predict(model, test.problems, batch_size)
        name = result_name(run, name, test, reading=[test.source for test in tests.values()])
        results[name] = summarize(rows) | {"source": test.source}
        save_result(run, name, results[name], rows)
        if test.whole and test.source in paper:
            comparable[name] = paper[test.source]
        for row in rows[: examples if len(results) == 1 else 0]:
            verdict = "right" if row["correct"] else f"should be {row['target']}"
            print(f"{row['question']}  ->  {row['output'][:200]!r}  ({verdict})")
    print_table(results, comparable)
    return results


def print_table(results: dict[str, dict[str, Any]], paper: dict[str, float]) -> None:
    width = max(map(len, [*results, "average"]))
    print(f"\n{'':{width}}       n  accuracy   95% interval  length" + ("  paper's accuracy" if paper else ""))
    for name, result in results.items():
        span = "{:.1%} to {:.1%}".format(*result["interval"])
        line = f"{name:{width}} {result['n']:7} {result['accuracy']:9.2%} {span:>14} {result['mean_length']:7.2f}"
        print(line + (f" {paper[name]:16.2f}%" if name in paper else ""))
    if len(results) > 1:
        line = f"{'average':{width}} {mean(result['accuracy'] for result in results.values()):17.2%}"
        print(line + (f" {mean(paper.values()):39.2f}%" if len(paper) == len(results) else ""))
    for name, result in results.items():
        for key, meaning in LIMITS.items():
            if result[key]:
                print(f"{name}: {result[key]} of {result['n']} {meaning}")


def ask(model: Reasoner, question: str) -> None:
    (row,) = predict(model, [Problem(question, (), "")])
    if "error" in row:
        raise UserError(f"{row['error']}: shorten it")
    if isinstance(model, LatentReasoner) and model.latents:
        for i, tokens in enumerate(top_tokens(model, [question])[0]):
            print(f"latent {i + 1}: {' '.join(map(repr, tokens))}")
    print(row["output"])


def main(arguments: list[str] | None = None) -> None:
    parser = Parser(description="Score a trained run, or ask it a question.")
    parser.add_argument("run", type=Path, help="a folder written by train.py")
    parser.add_argument("--data", nargs="+", metavar="NAME_OR_FILE", help="what to score (default: the run's --test)")
    parser.add_argument("--ask", metavar="QUESTION", help="answer this instead, and show what each latent decodes to")
    parser.add_argument("--batch-size", type=positive, default=BATCH_SIZE, metavar="N", help="(default: %(default)s)")
    parser.add_argument("--limit", type=positive, metavar="N", help="only the first N questions of each set")
    add_run_flags(parser, ["latents", "compression", "max_answer_tokens", "max_chain_tokens"])
    args = parser.parse_args(arguments)
    changes = given_settings(args, leave_out=("data", "batch_size"))

    with one_line_errors(out_of_memory="lower --batch-size, or use --precision bfloat16 or --device cpu"):
        if args.ask is not None:
            if not clean_text(args.ask):
                raise UserError("--ask needs a question")
            return ask(load_model(args.run, **changes), clean_text(args.ask))
        trained = read_settings(args.run)
        columns = replace(trained, **changes).columns()
        tests = sources.load_tests(tuple(args.data or trained.test), columns)
        columns.check(typed=set(changes))
        if not tests:
            raise UserError(f"{args.run} names no test set: give --data or --ask")

        # Another count of latents is another experiment: it gets a name of its own, and no figure from the paper.
        counts = [name for name in ("latents", "compression") if changes.get(name) not in (None, vars(trained)[name])]
        suffix = "".join(f"-{name}{changes[name]}" for name in counts)
        tests = {name + suffix: first_questions(test, args.limit) for name, test in tests.items()}
        paper = {} if counts else paper_accuracies(trained.model, trained.method, trained.data)
        score(load_model(args.run, **changes), tests, args.run, paper, args.batch_size)


def first_questions(test: TestSet, limit: int | None) -> TestSet:
    return TestSet(test.source, test.problems[:limit], whole=limit is None or limit >= len(test.problems))


if __name__ == "__main__":
    main()
