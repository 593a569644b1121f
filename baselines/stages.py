"""Curricula: one call of `fit` per stage, each in a subfolder with a fresh optimiser.

A staged model has `stages(data)`, which lists them, and `enter(stage, data)`, which switches
its loss over and returns the data for that stage. A model as built is in its last stage.
"""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import checkpoint
import parallel
from config import Settings
from data import Data, count_steps, derive_seed
from runs import read_metrics, write_lines

Fit = Callable[[Any, Data, Settings, Path], None]


class Stage(NamedTuple):
    name: str
    level: int  # what this means is up to the method
    settings: Settings


def divide(data: Data, settings: Settings, plan: list[tuple[str, int, float]]) -> list[Stage]:
    """Share the run's steps among (name, level, weight) stages. One whose share rounds to no step is left out."""
    total = count_steps(len(data.train), settings)[1]
    marks = list(itertools.accumulate(weight for _, _, weight in plan))
    ends = [0, *(min(total - 1, round(total * mark / marks[-1])) for mark in marks[:-1]), total]
    return [
        Stage(name, level, dataclasses.replace(settings, max_steps=end - start))
        for (name, level, _), (start, end) in zip(plan, itertools.pairwise(ends), strict=True)
        if end > start
    ]


def train_in_stages(fit: Fit, model: Any, data: Data, settings: Settings, out: Path) -> None:
    if checkpoint.is_finished(out):
        return checkpoint.load_weights(model, out)
    stages: list[Stage] = model.stages(data)
    folders = [out / f"{i:02}-{stage.name}" for i, stage in enumerate(stages)]

    # A resumed run re-enters its stage from the weights that the stage began with, so whatever
    # `enter` derives from them comes out the same. `fit` then loads the stage's own checkpoint.
    done = max((i + 1 for i, folder in enumerate(folders) if checkpoint.is_finished(folder)), default=0)
    if done:
        checkpoint.load_weights(model, folders[done - 1])
    for i, stage in list(enumerate(stages))[done:]:
        parallel.say(f"Stage {i + 1} of {len(stages)}: {stage.name}")
        stage = stage._replace(settings=dataclasses.replace(stage.settings, seed=derive_seed(settings.seed, i)))
        fit(model, model.enter(stage, data), stage.settings, folders[i])
        if i and parallel.rank() == 0:  # forty copies of a fully trained model would fill a disk
            checkpoint.remove_weights(folders[i - 1])

    parallel.wait()
    if parallel.rank() == 0:
        rows: list[dict[str, Any]] = []
        for folder in folders:
            offset = rows[-1]["step"] if rows else 0
            rows += [row | {"step": offset + row["step"], "stage": folder.name} for row in read_metrics(folder)]
        write_lines(out / "metrics.jsonl", rows)
        checkpoint.save_weights(model, out)
        checkpoint.remove_weights(folders[-1])
