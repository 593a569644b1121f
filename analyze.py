"""Look inside one run, or several side by side. Writes PNGs and analysis.json.

    python analyze.py runs/tiny-codi-seed0 runs/tiny-pmps-seed0

docs/analysis.md says how to read each figure.
"""

import random
from pathlib import Path
from typing import Any

import probes
import runs
import sources
from config import Parser, Settings, add_flags, positive
from data import room, tokenize
from errors import UserError, one_line_errors
from evaluate import load_run
from problems import Problem

FLAGS = ["device", "precision", "question_column", "steps_column", "answer_column"]


def measure(model: Any, problems: list[Problem]) -> dict[str, Any]:
    """Every number of the analysis that applies to this model's method."""
    if not probes.has_thoughts(model):
        return {}
    examples = tokenize(problems, model.backbone.text, room(model.settings, model.backbone.max_length))
    fitting = [example.problem for example in examples]
    states, latents = probes.collect(model, fitting)
    shown = sorted(fitting, key=lambda problem: not 2 <= len(problem.steps) <= 4)[:2]
    tops = probes.top_tokens(model, [problem.question for problem in shown])
    result = {
        "n": len(fitting),
        "too_long": len(problems) - len(fitting),
        "before_projection": probes.similarity(states),
        "after_projection": probes.similarity(latents),
        "accuracy": probes.interventions(model, fitting, latents),
        "top_tokens": [{**p._asdict(), "tokens": top} for p, top in zip(shown, tops, strict=True)],
    }
    if model.settings.proto_weight and model.settings.prototypes and any(example.cot for example in examples):
        side = "after" if model.settings.after_projection else "before"
        result["prototypes"] = {"latents": f"{side} the projection", **probes.prototype_view(model, examples)}
    return result


def main(arguments: list[str] | None = None) -> None:
    parser = Parser(description="Analyse the latents and training curves of one or more runs.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="folders written by train.py")
    parser.add_argument(
        "--data", metavar="NAME_OR_FILE", help="the questions (default: the first run's first test set)"
    )
    parser.add_argument(
        "--limit", type=positive, metavar="N", help="a random sample of N questions; the paper takes 100"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of that sample (default: 0)")
    parser.add_argument("--out", type=Path, help="where to write (default: RUN/analysis, or ./analysis for several)")
    add_flags(parser, FLAGS, Settings(precision="float32"))
    args = parser.parse_args(arguments)
    changes = {name: value for name, value in vars(args).items() if name in FLAGS}

    with one_line_errors(out_of_memory="use --device cpu"):
        first = [runs.read_settings(folder, **changes) for folder in args.runs][0]  # all are checked first
        if not (args.data or first.test):
            raise UserError(f"{args.runs[0]} names no test set: give --data")
        problems = sources.load(args.data or first.test[0], "test", first)
        problems = random.Random(args.seed).sample(problems, min(args.limit or len(problems), len(problems)))
        out = args.out or (args.runs[0] / "analysis" if len(args.runs) == 1 else Path("analysis"))

        distinct = len({folder.resolve().name for folder in args.runs}) == len(args.runs)
        folders = {folder.resolve().name if distinct else str(folder): folder for folder in args.runs}
        results = {name: measure(load_run(folder, **changes), problems) for name, folder in folders.items()}
        runs.write_json(out / "analysis.json", results)
        for name, result in results.items():
            print(f"{name}: {headline(result)}")

        import plots  # matplotlib is slow to import

        plots.draw_all(results, {name: runs.read_metrics(folder) for name, folder in folders.items()}, out)
        print(f"The figures and analysis.json are in {out}")


def headline(result: dict[str, Any]) -> str:
    if not result:
        return "no fixed set of latents, so only its training curves are drawn"
    states, accuracy = result["before_projection"], result["accuracy"]
    cosine = "" if states["mean"] is None else f"mean cosine {states['mean']:.2f}, "
    return (
        f"{cosine}effective rank {states['effective_rank']:.2f} (before the projection); accuracy on {result['n']} "
        f"questions {accuracy['own']:.1%}, latents zeroed {accuracy['zeroed']:.1%}, swapped {accuracy['swapped']:.1%}"
    )


if __name__ == "__main__":
    main()
