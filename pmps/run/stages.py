"""Curricula: one call of `fit` per stage, each in a subfolder with a fresh optimiser. PMPS has a single stage."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pmps.data.batches import Batches, Data, derive_seed
from pmps.engine.reasoner import Reasoner, Stage
from pmps.run import checkpoint, parallel
from pmps.run.files import read_metrics, write_lines
from pmps.settings import Settings


class Part(NamedTuple):
    """What one call of `fit` trains."""

    data: Data
    settings: Settings
    folder: Path
    stage: str = ""
    steps_before: int = 0  # in the earlier stages


def batches_of(data: Data, s: Settings) -> Batches:
    return Batches(data.train, s.batch_size, s.group_size, s.seed, s.epochs, s.max_steps)


def divide(stages: list[Stage], total: int) -> list[Stage]:
    """Give each stage its share of `total` steps. One whose share rounds to no step is left out, but never the last."""
    shared = [stage for stage in stages if stage.share]
    marks = list(itertools.accumulate(stage.share for stage in shared))
    ends = [0, *(min(total - 1, round(total * mark / marks[-1])) for mark in marks[:-1]), total]
    divided = [
        stage._replace(changes=stage.changes | {"max_steps": end - start})
        for stage, (start, end) in zip(shared, itertools.pairwise(ends), strict=True)
        if end > start
    ]
    on_top = stages[len(shared) :]
    return divided + [stage._replace(changes=stage.changes | {"epochs": 1, "max_steps": 0}) for stage in on_top]


def remaining_stages(model: Reasoner, data: Data, settings: Settings) -> Iterator[Part]:
    """Set the model up for each stage that is not finished, and yield what to call `fit` with."""
    out = Path(settings.out)
    if checkpoint.is_finished(out):
        return
    if not (stages := model.stages(data.train)):
        yield Part(data, settings, out)
        return
    stages = divide(stages, batches_of(data, settings).total)
    folders = [out / f"{i:02}-{stage.name}" for i, stage in enumerate(stages)]

    # A resumed run re-enters its stage from the weights that the stage began with, so whatever
    # `stage_data` derives from them comes out the same. `fit` then loads the stage's own checkpoint.
    done = max((i + 1 for i, folder in enumerate(folders) if checkpoint.is_finished(folder)), default=0)
    if done:
        checkpoint.load_weights(model, folders[done - 1])
    for i, stage in list(enumerate(stages))[done:]:
        parallel.say(f"Stage {i + 1} of {len(stages)}: {stage.name}")
        seed = derive_seed(settings.seed, i)
        model.enter(stage.name)
        stage_settings, before = replace(settings, seed=seed, **stage.changes), joined_metrics(folders[:i])
        yield Part(
            model.stage_data(data, seed), stage_settings, folders[i], stage.name, before[-1]["step"] if before else 0
        )
        if i and parallel.rank() == 0:  # forty copies of a fully trained model would fill a disk
            checkpoint.remove_weights(folders[i - 1])

    parallel.wait()
    if parallel.rank() == 0:
        write_lines(out / "metrics.jsonl", joined_metrics(folders))
        checkpoint.save_weights(model, out)
        for folder in folders:
            checkpoint.remove_weights(folder)


def joined_metrics(folders: list[Path]) -> list[dict[str, Any]]:
    """The stages' logs as one, with the steps counted through."""
    rows: list[dict[str, Any]] = []
    for folder in folders:
        offset = rows[-1]["step"] if rows else 0
        rows += [row | {"step": offset + row["step"], "stage": folder.name} for row in read_metrics(folder)]
    return rows
