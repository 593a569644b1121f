"""Train named sets of configurations over seeds, and write a table and a plot for each set.

    python experiments/compare.py main --model tiny --seeds 0 1 2 3 4 --jobs 2

Any other flag goes to every train.py run. Finished runs are skipped and interrupted ones resumed.
"""

import json
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from pmps import train
from pmps.analysis import probes
from pmps.data import sources
from pmps.errors import UserError, one_line_errors
from pmps.flags import Parser, parse_flags, positive
from pmps.methods import METHODS
from pmps.run import checkpoint, files, folder
from pmps.run.models import load_model
from pmps.settings import Settings, make_settings


def methods(*names: str) -> dict[str, dict[str, Any]]:
    return {name: {"method": name} for name in names}


SETS: dict[str, dict[str, dict[str, Any]]] = {
    "main": methods("no-cot", "cot", "codi", "pmps"),
    "pair": methods("codi", "pmps"),
    "baselines": methods(*METHODS) | {"pccot-process": {"method": "pccot", "proto_weight": 0.5}},
    "ablations": methods("pmps")
    | {f"no-{part}": {part: False} for part in ("l2c", "c2l", "psa", "prototypes")}
    | {"after-projection": {"after_projection": True}, "detach-teacher": {"detach_teacher": True}},
    "latents": {f"{m}-latents{n}": {"method": m, "latents": n} for m in ("codi", "pmps") for n in range(2, 9)},
    "prototypes": {f"prototypes{n}": {"prototypes_per_latent": n} for n in range(2, 7)},
    "prototypes-by-latents": {  # Figure 5(b)
        f"latents{n}-prototypes{k}": {"latents": n, "prototypes_per_latent": k}
        for n in range(2, 9)
        for k in range(2, 7)
    },
    "alpha": {f"alpha{n}": {"alpha_max": float(n)} for n in (0, 1, 2, 4, 6, 8)},
}


STEPS = "steps to 90%"


def steps_to_reach(metrics: list[dict[str, Any]], accuracy: float) -> int | None:
    """The step from which validation accuracy stays that high. A curriculum may pass it early and fall back."""
    reached = None
    for row in metrics:
        if "valid_accuracy" in row:
            reached = (reached or row["step"]) if row["valid_accuracy"] >= accuracy else None
    return reached


def plan(settings: Settings) -> Settings:
    """Refuse to pass off a run made with other flags as this one."""
    settings, out = (
        replace(settings, **sources.complete(settings.data, settings.valid, settings.test)),
        Path(settings.out),
    )
    if not settings.test:
        raise UserError("there is nothing to compare on: give --test or --valid")
    if folder.has_progress(out):
        folder.check_settings(out, vars(settings), also=("data", "test"))
    return settings


def finish(settings: Settings, threads: int) -> dict[str, Any]:
    """One run's figures, after whatever training and analysis it still lacks."""
    out = Path(settings.out)
    if not (out / "result.json").exists() or not checkpoint.is_finished(out):
        torch.set_num_threads(threads)
        out.mkdir(parents=True, exist_ok=True)
        with (out / "log.txt").open("a", encoding="utf-8") as log, redirect_stdout(log), redirect_stderr(log):
            train.run(settings)
        tests = sources.load_tests(settings.test, settings.columns())
        scores = {name: json.loads((out / "eval" / f"{name}.json").read_bytes()) for name in tests}
        result = {f"{name}, %": 100 * score["accuracy"] for name, score in scores.items()}
        result["length"] = next(iter(scores.values()))["mean_length"]
        if found := probes.measure(
            load_model(out, device=settings.device), next(iter(tests.values())).problems, settings.group_size
        ):
            result |= {f"{kind}, %": 100 * found["accuracy"][kind] for kind in ("swapped", "zeroed")}
            result |= {
                "cosine of h": found["before_projection"]["mean"],
                "cosine of z": found["after_projection"]["mean"],
            }
            result["rank of h"] = found["before_projection"]["effective_rank"]
        result[STEPS] = steps_to_reach(files.read_metrics(out), 0.9)
        # Processor time is not inflated by the runs alongside, but says nothing about a GPU.
        clock = "cpu_seconds" if folder.read_config(out)["hardware"]["device"] == "cpu" else "seconds"
        result[f"training {clock.replace('cpu_', 'CPU ')}"] = sum(row[clock] for row in files.read_metrics(out))
        files.write_json(out / "result.json", result)
        print(f"finished {out}", flush=True)
    return json.loads((out / "result.json").read_bytes())


def table(results: dict[str, list[dict[str, Any]]]) -> str:
    """Mean ± standard deviation over seeds, then each seed's accuracy on the first test set."""
    widest = max((rows[0] for rows in results.values()), key=len)
    lines = [["run", *widest, "by seed, %"], ["---"] * (len(widest) + 2)]
    for name, rows in results.items():
        cells = []
        for column in widest:
            values = [row[column] for row in rows if row.get(column) is not None]
            digits = 0 if "seconds" in column or column == STEPS else 2 if " of " in column else 1
            spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
            cells.append(f"{statistics.mean(values):.{digits}f}{spread}" if values else "")
            if column == STEPS and len(values) < len(rows):  # the mean leaves out the seeds that never got there
                cells[-1] = f"{cells[-1]} ({len(values)} of {len(rows)} seeds)" if values else "never"
        lines.append([name, *cells, ", ".join(f"{next(iter(row.values())):.1f}" for row in rows)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(results: dict[str, list[dict[str, Any]]], path: Path) -> None:
    from pmps.analysis.plots import grid

    first = next(iter(results.values()))[0]
    titles = {
        next(iter(first)): f"accuracy on {next(iter(first))}",
        STEPS: STEPS,
        "cosine of h": "mean cosine of the latents",
    }
    figure, (axes,) = grid(1, len(titles), 3.4, 1.2 + 0.4 * len(results))
    for axis, (column, title) in zip(axes, titles.items(), strict=True):
        for place, rows in enumerate(results.values()):
            if values := [row[column] for row in rows if row.get(column) is not None]:
                axis.barh(place, statistics.mean(values), color="lightsteelblue")
                spread = [place + 0.6 * ((i + 0.5) / len(values) - 0.5) for i in range(len(values))]
                axis.plot(values, spread, "k.")
            if column == STEPS and len(values) < len(rows):
                axis.text(0, place, f" {len(rows) - len(values)} never did", va="center", size=8)
        axis.set_yticks(range(len(results)), list(results))
        axis.set(title=title, ylim=(len(results) - 0.5, -0.5))
    figure.supxlabel("bar: mean; dots: seeds", size=9)
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = Parser(description="Compare configurations over seeds. Other flags go to train.py.", allow_abbrev=False)
    parser.add_argument("sets", nargs="+", choices=SETS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="(default: 0 1 2)")
    parser.add_argument("--jobs", type=positive, default=1, help="runs at a time, sharing the cores (default: 1)")
    parser.add_argument("--out", type=Path, help="for the runs and tables (default: runs/compare-MODEL)")
    args, rest = parser.parse_known_args(arguments)

    with one_line_errors():
        given = parse_flags(rest)
        out = args.out or Path(f"runs/compare-{Path(given.get('model', Settings.model)).name}")
        plans = {}
        for name, changes in {name: changes for chosen in args.sets for name, changes in SETS[chosen].items()}.items():
            for seed in args.seeds:
                flags = given | changes | {"seed": seed, "out": str(out / f"{name}-seed{seed}"), "resume": True}
                plans[name, seed] = plan(make_settings(**flags))

        threads = [max(1, torch.get_num_threads() // args.jobs)] * len(plans)
        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
            done = dict(zip(plans, pool.map(finish, plans.values(), threads), strict=True))
        for chosen in args.sets:
            results = {name: [done[name, seed] for seed in args.seeds] for name in SETS[chosen]}
            files.write_atomically(out / f"{chosen}.md", table(results))
            plot(results, out / f"{chosen}.png")
            print(f"\n{out / chosen}.md\n{table(results)}")


if __name__ == "__main__":
    main()
