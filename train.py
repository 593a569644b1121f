"""Train PMPS, or a method to compare it with.

    python train.py --model tiny    # offline, minutes on a laptop
    python train.py --model gpt2    # the paper's run
    python train.py --help

`train_step` is one update, `fit` is the loop around it, and `run` is everything else, in order.
"""

import math
import sys
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

import checkpoint
import evaluate
import parallel
import report
import runs
import sources
from config import Settings, parse_flags
from data import Batch, Data, Terms, add_terms, batches, count_steps, derive_seed, micro_batches, room, tokenize
from errors import one_line_errors
from hardware import autocast, choose_device, choose_micro_batch
from health import measure_health
from methods import METHODS, build_model
from monitor import Monitor, check_tracker
from probes import has_thoughts

LONGEST_UNSAVED = 15 * 60  # seconds. On a slow device, --save-every alone could leave hours at risk.


def make_optimizer(model: nn.Module, settings: Settings) -> torch.optim.AdamW:
    # Weight decay is for matrices. It skips biases and norm gains, as in CODI, and (ours)
    # <bot>, <eot> and the prototypes, whose length means nothing.
    decayed: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            (decayed if parameter.ndim > 1 and not name.endswith("prototypes") else others).append(parameter)
    groups = [{"params": decayed, "weight_decay": settings.weight_decay}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=settings.lr, fused=True)


def learning_rate(step: int, total: int, settings: Settings) -> float:
    """A linear warm-up, then half a cosine down to 0. Steps count from 0."""
    warmup = math.ceil(settings.warmup * total)
    if step < warmup:
        return settings.lr * (step + 1) / warmup
    if settings.schedule == "constant":
        return settings.lr
    return settings.lr * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


def train_step(
    loss: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch, progress: float, settings: Settings
) -> Terms:
    """One update. Returns this process's share of each term, still on the device."""
    rank, world = parallel.rank(), parallel.world()
    torch.manual_seed(derive_seed(batch.seed, rank))  # dropout

    # A short last batch may leave this process no group. It must still join the exchange
    # of gradients, so it runs someone else's with a weight of 0.
    mine = micro_batches(batch, choose_micro_batch(settings), rank, world)
    parts = mine or micro_batches(batch, settings.group_size)[:1]
    weight = 1.0 if mine else 0.0

    terms: Terms = {}
    for part in parts:
        with parallel.share_gradients(loss, now=part is parts[-1]):
            with autocast(settings):
                part_terms = loss(part, progress)
            (part_terms["loss"] * weight * world).backward()  # the exchange averages, and we want the sum
        with torch.no_grad():
            add_terms(terms, part_terms, weight)

    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    terms["grad_norm"] = nn.utils.clip_grad_norm_(parameters, settings.clip or math.inf) / world
    optimizer.step()
    optimizer.zero_grad()
    return terms


def fit(model: Any, data: Data, settings: Settings, out: Path) -> None:
    """Train `model` and save it in `out`, continuing from whatever `out` already holds."""
    if checkpoint.is_finished(out):
        return checkpoint.load_weights(model, out)
    optimizer = make_optimizer(model, settings)
    start = checkpoint.load_checkpoint(model, optimizer, out)
    per_epoch, total = count_steps(len(data.train), settings)
    loss = parallel.distribute(model.train())
    leader = parallel.rank() == 0  # only one process validates and writes
    saved_at = time.monotonic()

    with Monitor(settings, out, start, total) as monitor, parallel.deferred_signals() as received_signal:
        for step, batch in enumerate(batches(data.train, settings, start), start + 1):
            lr = learning_rate(step - 1, total, settings)
            for group in optimizer.param_groups:
                group["lr"] = lr
            terms = train_step(loss, optimizer, batch, (step - 1) / total, settings)
            monitor.record(step, terms, len(batch.whole))

            # Validation is for watching only. The final weights are the ones reported, as in CODI.
            validate = data.valid and any(step % n == 0 for n in (per_epoch, settings.valid_every or total, total))
            if validate or step % settings.log_every == 0 or step in (1, total):
                values = monitor.measure() | {"lr": lr, "epoch": step / per_epoch}
                if validate and leader:
                    values["valid_accuracy"] = evaluate.summarize(evaluate.predict(model, data.valid))["accuracy"]
                    if has_thoughts(model) and model.settings.latents:
                        values |= measure_health(model, data.valid)
                monitor.log(step, values)

            signal = received_signal()
            overdue = parallel.anyone(time.monotonic() - saved_at > LONGEST_UNSAVED)
            if signal or overdue or (step % settings.save_every == 0 and step < total):
                monitor.check()  # never save weights that a NaN has reached
                if leader:
                    checkpoint.save_checkpoint(model, optimizer, step, out)
                parallel.wait()
                saved_at = time.monotonic()
            if signal:
                parallel.say(f"\nSaved step {step}. Continue with: --resume --out {settings.out}")
                sys.exit(128 + signal)
        if leader:
            checkpoint.save_weights(model, out)
        parallel.wait()


def run(settings: Settings) -> None:
    # All the data comes first, the test sets too: a bad file should cost seconds, not a run.
    check_tracker(settings)
    settings, method, out = sources.complete(settings), METHODS[settings.method], Path(settings.out)
    skipped: Counter[str] = Counter()
    problems = [problem for source in settings.data for problem in sources.load(source, "train", settings, skipped)]
    problems = method.select(problems, settings, skipped)
    valid = sources.load(settings.valid, "valid", settings) if settings.valid else []
    tests = sources.load_tests(settings.test, settings)
    data_hash = sources.fingerprint(problems)
    runs.check_data(settings, data_hash)

    model = build_model(settings)
    limit = min(settings.max_length, room(settings, model.backbone.max_length))
    data = Data(tokenize(problems, model.backbone.text, limit, skipped), valid)
    facts = report.describe_run(model, data, tests, skipped, settings)

    with runs.claim(settings, data_hash, facts) if parallel.rank() == 0 else nullcontext():
        parallel.wait()
        method.train(fit, model, data, settings, out)
        del model, data
        if parallel.rank() == 0 and tests:
            # Scored from the saved files, so these are the figures that evaluate.py will give.
            evaluate.score(evaluate.load_run(out, device=settings.device), tests, out, examples=5)
    parallel.say(f"The run is in {out}")


def main(arguments: list[str] | None = None) -> None:
    with one_line_errors(out_of_memory="lower --micro-batch-size or add --recompute, and add --resume"):
        settings = runs.resolve(parse_flags(arguments))
        with parallel.process_group(choose_device(settings)):
            run(settings)


if __name__ == "__main__":
    main()
