"""What a run shows and records: the progress bar, metrics.jsonl, an optional tracker, and the NaN check."""

import importlib.util
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from pmps.errors import UserError
from pmps.model import Terms
from pmps.run import parallel
from pmps.run.files import read_metrics, write_lines

WARM_UP = 1  # steps whose time says nothing about the rest
ON_THE_BAR = {
    "loss": "loss",
    "ce_student": "stu",
    "ce_teacher": "tea",
    "distill": "dist",
    "proto": "proto",
    "ln_k": "lnK",
}


class Monitor:
    """Terms wait on the device until a log line, so no step has to wait for its own result."""

    def __init__(self, out: Path, start: int, total: int, tracker: str, settings: dict[str, Any]) -> None:
        self.path, self.writes = out / "metrics.jsonl", parallel.rank() == 0
        self.pending: dict[int, Terms] = {}
        self.start, self.total, self.projected = start, total, False
        self.restart_clock()
        if self.writes and self.path.exists():  # steps after the checkpoint are about to be logged again
            write_lines(self.path, [row for row in read_metrics(out) if row["step"] <= start])
        self.tracker = open_tracker(tracker, out, settings) if self.writes and tracker != "none" else None
        interval = 0.1 if sys.stderr.isatty() else 10  # a log file keeps every redraw
        shape = "{n_fmt}/{total_fmt} |{bar:5}| {remaining} left{postfix}"
        self.bar = tqdm(total=total, initial=start, disable=not self.writes, mininterval=interval, bar_format=shape)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()
        if self.tracker:
            self.tracker.finish()

    def record(self, step: int, terms: Terms, examples: int) -> None:
        self.pending[step] = terms
        self.examples += examples
        self.steps += 1
        self.bar.update()

    def check(self) -> dict[str, float]:
        """Fetch the waiting terms, stop if any is not finite, and return the latest."""
        latest: dict[str, float] = {}
        pending, self.pending = self.pending, {}
        shares = parallel.gather({step: fetch(terms) for step, terms in pending.items()})  # one per process
        for step in pending:
            latest = {name: sum(share[step].get(name, 0) for share in shares) for name in shares[0][step]}
            # In float16 a gradient that overflows is routine: the step is skipped, and the loss is scaled less.
            if latest.get("loss_scale", 0) > 1e-3 and not math.isfinite(latest["grad_norm"]):
                del latest["grad_norm"]
            if bad := [name for name, value in latest.items() if not math.isfinite(value)]:
                raise UserError(
                    f"{', '.join(bad)} not finite at step {step}; nothing from that step on was saved. "
                    "Try a lower --lr in a new --out, or --resume with --precision float32"
                )
        return latest

    def measure(self) -> dict[str, float]:
        """The latest terms, and the speed since the last line."""
        terms = self.check()
        seconds, cpu_seconds = time.perf_counter() - self.wall, time.process_time() - self.cpu
        return terms | {"examples_per_second": self.examples / seconds, "seconds": seconds, "cpu_seconds": cpu_seconds}

    def log(self, step: int, values: dict[str, float]) -> None:
        if self.writes:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.write(json.dumps({"step": step, **values}) + "\n")
            shown = [f"{label} {values[name]:.2f}" for name, label in ON_THE_BAR.items() if name in values]
            self.bar.set_postfix_str(" ".join([f"{values['examples_per_second']:.4g} ex/s,", *shown]), refresh=False)
            if not self.projected and self.start + WARM_UP <= step - self.steps and step < self.total:
                self.projected = True
                hours = (self.total - step) * values["seconds"] / self.steps / 3600
                time_left = f"{hours:.1f} hours" if hours >= 1 else f"{hours * 60:.1f} minutes"
                self.bar.write(f"At this speed the remaining {self.total - step:,} steps take {time_left}")
            if "valid_accuracy" in values:
                self.bar.write(f"step {step}: {describe_validation(values)}")
            if self.tracker:
                self.tracker.log(values, step=step)
        self.restart_clock()

    def restart_clock(self) -> None:
        self.examples = self.steps = 0
        self.wall, self.cpu = time.perf_counter(), time.process_time()


def fetch(terms: Terms) -> dict[str, float]:
    """All of a step's terms in one copy from the device."""
    return dict(zip(terms, torch.stack(list(terms.values())).tolist(), strict=True)) if terms else {}


def describe_validation(values: dict[str, float]) -> str:
    phrases = {
        "valid_accuracy": "validation accuracy {:.1%}",
        "valid_swapped_accuracy": " (latents swapped {:.1%})",
        "valid_teacher_accuracy": ", teacher {:.1%}",
        "valid_cosine": "; latents' cosine {:.2f}",
        "valid_rank": ", rank {:.1f}",
        "valid_proto": "; L_proto {:.2f}",
        "valid_swapped_proto": " (swapped {:.2f})",
    }
    return "".join(phrase.format(values[name]) for name, phrase in phrases.items() if name in values)


def check_tracker(name: str) -> None:
    if name != "none" and not importlib.util.find_spec(name):
        raise UserError(f"--tracker {name} needs `pip install {name}`")


def open_tracker(name: str, out: Path, settings: dict[str, Any]) -> Any:
    from accelerate import PartialState
    from accelerate.tracking import TensorBoardTracker, WandBTracker

    PartialState(cpu=True) if parallel.world() == 1 else PartialState()  # the trackers ask it for their rank
    out.mkdir(parents=True, exist_ok=True)
    if name == "tensorboard":
        tracker = TensorBoardTracker("tensorboard", out)
    else:
        tracker = WandBTracker("pmps", name=out.name, dir=out, config=settings)
    tracker.start()
    return tracker
