"""The figures of analyze.py. Each is drawn from the numbers in analysis.json or metrics.jsonl alone."""

import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from pmps.data.scoring import interval

Results = dict[str, dict[str, Any]]  # by run
CURVES = ["loss", "ce", "ce_student", "ce_teacher", "distill", "proto", "prototype_usage", "code_entropy"]
CURVES += ["ce_steps", "latent", "kl", "reward", "alpha", "lr", "grad_norm", "valid_accuracy"]
CURVES += ["valid_swapped_accuracy", "valid_teacher_accuracy", "valid_cosine", "valid_rank", "valid_proto"]
CURVES += ["valid_swapped_proto"]


def grid(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def printable(token: str) -> str:
    return ascii(token)[1:-1].replace(" ", "·")


def similarity(results: Results) -> Figure:
    figure, axes = grid(2, len(results), 3.9, 4.1)
    for row, (side, symbol, first) in zip(axes, [("before", "h", 1), ("after", "z", 1)], strict=True):
        for axis, (name, result) in zip(row, results.items(), strict=True):
            numbers = result[f"{side}_projection"]
            cosine = np.array(numbers["cosine"])
            axis.imshow(cosine, vmin=-1, vmax=1, cmap="RdBu_r")
            for (i, j), value in np.ndenumerate(cosine if len(cosine) <= 8 else np.empty((0, 0))):
                axis.text(
                    j, i, f"{value:.2f}", ha="center", va="center", size=8, color="w" if abs(value) > 0.6 else "k"
                )
            ticks = range(0, len(cosine), 1 + len(cosine) // 10)
            axis.set_xticks(ticks, [f"{symbol}{i + first}" for i in ticks])
            axis.set_yticks(ticks, [f"{symbol}{i + first}" for i in ticks])
            summary = [f"{key}={value:.2f}" for key, value in numbers.items() if isinstance(value, float)]
            axis.set_title(f"{name}\ncosine {side} the projection", size=10)
            axis.set_xlabel(textwrap.fill("  ".join(summary), 48), size=8)
    return figure


def interventions(results: Results) -> Figure:
    figure, ((axis,),) = grid(1, 1, 3.5 + 1.6 * len(results), 3.4)
    for shift, kind in enumerate(["own", "zeroed", "swapped"], -1):
        values = np.array([result["accuracy"][kind] for result in results.values()])
        spans = np.array([interval(round(r["accuracy"][kind] * r["n"]), r["n"]) for r in results.values()])
        axis.bar(np.arange(len(values)) + shift / 4, 100 * values, 0.25, yerr=100 * abs(spans.T - values), label=kind)
    axis.set_xticks(range(len(results)), list(results), size=8)
    axis.set(ylabel="accuracy, % (95% interval)", title="Does the answer depend on the latents?")
    figure.legend(title="latents", loc="outside right center")
    return figure


def top_tokens(results: Results) -> Figure:
    cases = [(name, case) for name, result in results.items() for case in result["top_tokens"]]
    figure, axes = grid(len(cases), 1, max(8.0, 1.2 * max(len(case["tokens"]) for _, case in cases)), 2.5)
    for (axis,), (name, case) in zip(axes, cases, strict=True):
        lines = [f"{name}: {case['question']}", f"steps: {' '.join(case['steps'])}   answer: {case['answer']}"]
        axis.set_title("\n".join(textwrap.fill(line, 120, max_lines=3) for line in lines), size=8, loc="left")
        cells = [list(map(printable, rank)) for rank in zip(*case["tokens"], strict=True)]
        labels = [f"h{i + 1}" for i in range(len(case["tokens"]))]
        axis.table(cells, colLabels=labels, cellLoc="center", bbox=[0, 0, 1, 1]).set_fontsize(8)
        axis.axis("off")
    figure.suptitle("The five likeliest tokens of each latent state, before the projection (· is a space)", size=10)
    return figure


def matchings(results: Results) -> Figure:
    figure, axes = grid(len(results), 3, 4.4, 3.2)
    for row, (name, result) in zip(axes, results.items(), strict=True):
        cases = [case for case in result["prototypes"]["matching"] if case["tokens"]]
        for axis in row[len(cases) :]:
            axis.axis("off")
        for axis, case in zip(row, cases, strict=False):
            weights = np.array(case["weights"]).T
            image = axis.imshow(weights, vmin=0, vmax=1, aspect="auto")
            axis.set_xticks(range(len(case["tokens"])), list(map(printable, case["tokens"])), rotation=90, size=7)
            axis.set_yticks(range(len(weights)), range(1, len(weights) + 1))
            axis.set_ylabel(f"latent, {result['prototypes']['latents']}", size=8)
            axis.set_title(f"{name}: {textwrap.shorten(case['question'], 40)}", size=8)
            figure.colorbar(image, ax=axis)
    figure.suptitle("A_c2l without the positional prior: each CoT token's weights over the latents", size=10)
    return figure


def prototypes(results: Results) -> Figure:
    count = max(len(result["prototypes"]["cot_usage"]) for result in results.values())
    figure, (axes,) = grid(1, len(results), 6.5, 1.5 + 0.22 * count)
    for axis, (name, result) in zip(axes, results.items(), strict=True):
        view = result["prototypes"]
        index = np.arange(len(view["cot_usage"]))
        axis.barh(index - 0.2, view["latent_usage"], 0.4, label=f"latents, {view['latents']}")
        axis.barh(index + 0.2, view["cot_usage"], 0.4, label="CoT tokens")
        axis.set_yticks(index, ["  ".join(map(printable, tokens)) for tokens in view["nearest_tokens"]], size=8)
        axis.set(
            title=name, xlabel="share that score this prototype highest", ylabel="each prototype's nearest CoT tokens"
        )
        axis.legend(fontsize=8)
    return figure


def curves(metrics: dict[str, list[dict[str, Any]]]) -> Figure:
    keys = [key for key in CURVES if any(key in row for rows in metrics.values() for row in rows)]
    figure, axes = grid(-(-len(keys) // 4), 4, 3.2, 2.4)
    for axis in axes.flat[len(keys) :]:
        axis.axis("off")
    for axis, key in zip(axes.flat, keys, strict=False):
        for number, (name, rows) in enumerate(metrics.items()):
            rows = [row for row in rows if key in row]
            style = {"color": f"C{number}", "lw": 1, "marker": "." if len(rows) < 20 else None}
            axis.plot([row["step"] for row in rows], [row[key] for row in rows], label=name, **style)
            if rows and key in ("proto", "code_entropy") and "ln_k" in rows[0]:
                axis.axhline(rows[0]["ln_k"], color="gray", ls=":")
                axis.set_title(f"{key} (dotted: ln K)")
        axis.set(title=axis.get_title() or key, xlabel="step")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def draw_all(results: Results, metrics: dict[str, list[dict[str, Any]]], out: Path) -> None:
    thinking = {name: result for name, result in results.items() if "accuracy" in result}
    with_head = {name: result for name, result in thinking.items() if "prototypes" in result}
    jobs: list[tuple[Any, Any]] = [(similarity, thinking), (interventions, thinking), (top_tokens, thinking)]
    jobs += [
        (matchings, with_head),
        (prototypes, with_head),
        (curves, {n: rows for n, rows in metrics.items() if rows}),
    ]
    with matplotlib.rc_context({"text.parse_math": False}):  # questions are full of dollar signs
        for draw, numbers in jobs:
            path = out / f"{draw.__name__}.png"
            path.unlink(missing_ok=True)  # it may be another analysis's
            if numbers:
                draw(numbers).savefig(path, dpi=110)
