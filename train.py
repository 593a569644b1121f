"""Train PMPS, or a method to compare it with.

    python train.py --model tiny    # offline, minutes on a laptop
    python train.py --model gpt2    # the paper's run
    python train.py --help

`run` is the whole job in order: data, model, training, results. `fit` is the optimiser and the
loop, and `Step` is one update. The loss is model.py's; pmps/ only makes it fast and keeps the records.
"""

import gc
import math
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from pmps import evaluate
from pmps.analysis.health import measure_health
from pmps.analysis.paper import paper_accuracies
from pmps.data import sources
from pmps.data.batches import Data, MicroBatch, derive_seed
from pmps.engine.gradients import Gradients
from pmps.engine.hardware import check_gpu, choose_device
from pmps.engine.reasoner import Reasoner
from pmps.engine.rehearsal import rehearse
from pmps.errors import one_line_errors, skipped_if_out_of_memory
from pmps.flags import parse_flags
from pmps.methods import METHODS
from pmps.model import Terms
from pmps.run import checkpoint, folder, parallel, report
from pmps.run.card import write_card
from pmps.run.models import build_model, keep_weights, load_model
from pmps.run.monitor import Monitor, check_tracker
from pmps.run.stages import Part, batches_of, remaining_stages
from pmps.run.start import resolve
from pmps.settings import Settings

SCORING = ("model", "device", "max_answer_tokens", "max_chain_tokens")  # may differ from a resumed run's record
LONGEST_UNSAVED = 15 * 60  # seconds. On a slow device, --save-every alone could leave hours at risk.


def run(settings: Settings) -> None:
    # Data. All of it is read first, the test sets too, so that a bad file costs seconds and not a run.
    check_tracker(settings.tracker)
    settings = replace(settings, **sources.complete(settings.data, settings.valid, settings.test))
    out, columns, tally = Path(settings.out), settings.columns(), sources.Tally(settings.skip_bad_rows)
    problems = [problem for source in settings.data for problem in sources.load(source, "train", columns, tally)]
    valid = sources.load(settings.valid, "valid", columns) if settings.valid else []
    tests = sources.load_tests(settings.test, columns)
    columns.check()
    problems = report.usable_problems(problems, settings.method, tally.skipped)

    # Model. For --method pmps this is model.py's class, on a backbone that skips the padding.
    model = build_model(settings)
    data = Data(report.fitting_examples(problems, model, settings.max_length, tally.skipped), valid)
    facts = report.describe_run(model, data, tests, tally.skipped, settings)
    if settings.dry_run:
        return

    # The hashes let a resumed run, or a later evaluation, notice that its data or its base model has been swapped.
    facts |= {"data_hash": sources.fingerprint(problems), "rows_hash": tally.digest.hexdigest()}
    facts["model_hash"] = model.backbone.fingerprint
    with folder.claim(settings, facts, reading_may_differ=not sources.only_equations(problems)):
        # Training. PMPS has one stage; some comparison methods have a curriculum of several.
        for part in remaining_stages(model, data, settings):
            fit(model, part)

        # Results. We report the final weights, as CODI does, and never choose a checkpoint by its score.
        # They are read back from the files, so these are the figures that evaluate.py will give.
        del model
        gc.collect()  # the GPU is about to hold the model a second time
        if parallel.rank() == 0:
            results = {}
            if tests:
                paper = paper_accuracies(settings.model, settings.method, settings.data)
                trained = load_model(out, **{name: vars(settings)[name] for name in SCORING})
                results = evaluate.score(trained, tests, out, paper, examples=5)
            write_card(settings, results)
    parallel.say(f"The run is in {out}")


def fit(model: Reasoner, part: Part) -> None:
    """Train `model` and save it in the part's folder, continuing from the checkpoint there if there is one."""
    data, settings, out = part.data, part.settings, part.folder
    batches = batches_of(data, settings)
    update = Step(model.train(), settings)
    # A GPU rehearses first, to find how much of a batch fits at once. --compile is checked against the eager step.
    fixed_shapes = settings.compile and METHODS[settings.method].fixed_shapes
    rehearse(update.gradients, batches, measure=model.backbone.table.is_cuda, fixed_shapes=fixed_shapes)
    micro_batch = update.gradients.describe(update.gradients.size)
    parallel.say(f"batch {settings.batch_size}, {micro_batch}, group {settings.group_size}")

    # The data's order, dropout and both schedules follow from the seed and the step, so the step is all we resume.
    start = checkpoint.load_checkpoint(model, out, update.optimizer, update.scaler)
    leader = parallel.rank() == 0  # under torchrun, only one process validates and writes
    saved_at = time.monotonic()

    # The loop. Batches are drawn at random, never sorted by length: Sinkhorn needs each group to be a fair sample.
    monitor = Monitor(out, start, batches.total, settings.tracker, vars(settings))
    with monitor, parallel.deferred_signals() as received_signal:
        for step, batch in enumerate(batches.after(start), start + 1):
            lr = learning_rate(step - 1, batches.total, settings.lr, settings.warmup, settings.schedule)
            terms = update(batch, lr)
            # The terms stay on the device until a log line needs them, so a GPU never waits for Python.
            monitor.record(step, terms, len(batch.whole))

            # Log, and now and then validate. Validation is for watching only: it decides nothing.
            last = step == batches.total
            due = last or step % batches.per_epoch == 0 or is_multiple(step, settings.valid_every)
            validate = due and bool(data.valid)
            if validate or last or step == 1 or step % settings.log_every == 0:
                values = monitor.measure() | {"lr": lr, "epoch": step / batches.per_epoch}
                if validate and leader:
                    with skipped_if_out_of_memory("this validation"):
                        values["valid_accuracy"] = evaluate.summarize(evaluate.predict(model, data.valid))["accuracy"]
                        values |= measure_health(model, data.valid, settings.group_size)
                    model.train()
                monitor.log(step, values)

            if is_multiple(part.steps_before + step, settings.keep_every):
                monitor.check()
                if leader:
                    keep_weights(model, Path(settings.out), part.stage, part.steps_before + step)

            # Save. Ctrl-C and SIGTERM wait for this point, so that the step in progress is not lost.
            signal = received_signal()
            overdue = parallel.anyone(time.monotonic() - saved_at > LONGEST_UNSAVED)
            if signal or overdue or (step % settings.save_every == 0 and not last):
                monitor.check()  # stops on a NaN, so that it never replaces a good checkpoint
                if leader:
                    checkpoint.save_checkpoint(model, out, update.optimizer, update.scaler, step)
                parallel.wait()
                saved_at = time.monotonic()
            if signal:
                parallel.say(f"\nSaved step {step}. Continue with: --resume --out {settings.out}")
                sys.exit(128 + signal)
        if leader:
            checkpoint.save_weights(model, out)
        parallel.wait()


class Step:
    """One update of the weights."""

    def __init__(self, model: Reasoner, settings: Settings) -> None:
        self.model, self.clip, device = model, settings.clip, model.backbone.table.device
        self.optimizer = make_optimizer(model, settings.weight_decay)
        # Small gradients underflow in float16, so there the loss is scaled up. In other precisions this does nothing.
        self.scaler = torch.amp.GradScaler(device.type, 2.0**10, enabled=model.backbone.precision == torch.float16)
        # A GPU starts from the whole batch and finds what fits. Other devices gain nothing from more than a group.
        size = settings.micro_batch_size or (settings.batch_size if device.type == "cuda" else settings.group_size)
        self.gradients = Gradients(model, self.forward_and_backward, min(size, settings.batch_size))

    def forward_and_backward(self, batch: MicroBatch) -> Terms:
        with self.model.backbone.autocast():  # matrix products in low precision, and all else in float32
            terms = self.model.loss(batch)  # Eq. 10 and its parts
        self.scaler.scale(terms["loss"]).backward()
        return terms

    def __call__(self, batch: MicroBatch, lr: float) -> Terms:
        torch.manual_seed(derive_seed(batch.seed, parallel.rank()))  # for dropout
        # Calls forward_and_backward on as much of the batch at a time as fits, and adds the gradients up.
        terms = self.gradients.compute(batch)

        # Clip the true gradient, and take AdamW's step. The scaler skips it if float16 has overflowed.
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.gradients.parameters, self.clip or math.inf)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.step(self.optimizer)
        self.scaler.update()

        figures = {"grad_norm": norm}
        if self.scaler.is_enabled():
            figures["loss_scale"] = self.scaler.scale(torch.ones_like(norm))
        return terms | figures if parallel.rank() == 0 else terms  # the log adds up the processes' terms


def make_optimizer(model: nn.Module, weight_decay: float) -> torch.optim.AdamW:
    # Weight decay is for matrices. It skips biases and norm gains, as in CODI. Our choice: it also
    # skips <bot> and <eot>, and the prototypes, whose length means nothing.
    decayed: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            (decayed if parameter.ndim > 1 and not name.endswith("prototypes") else others).append(parameter)
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, fused=True)


def learning_rate(step: int, total: int, peak: float, warmup: float, schedule: str) -> float:
    """A linear warm-up over the fraction `warmup` of the steps, then half a cosine down to 0. Steps count from 0."""
    warmup_steps = math.ceil(warmup * total)
    if step < warmup_steps:
        return peak * (step + 1) / warmup_steps
    if schedule == "constant":
        return peak
    return peak * (1 + math.cos(math.pi * (step - warmup_steps) / (total - warmup_steps))) / 2


def is_multiple(step: int, interval: int) -> bool:
    """An interval of 0 means never."""
    return interval > 0 and step % interval == 0


def main(arguments: list[str] | None = None) -> None:
    advice = "the model is too large for this device. If it has been trained, evaluate.py --device cpu can score it"
    with one_line_errors(out_of_memory=advice):
        settings = resolve(parse_flags(arguments))
        check_gpu(settings.device)
        with parallel.process_group(choose_device(settings.device)):
            run(settings)


if __name__ == "__main__":
    main()
