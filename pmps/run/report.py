"""Which rows a run trains on, and what it says about itself before its first step."""

from collections import Counter
from typing import Any

from pmps.data.batches import Data
from pmps.data.problems import Problem
from pmps.data.sources import TestSet, count_shared
from pmps.data.tokens import Example, tokenize
from pmps.engine.hardware import device_name, gains_from_float16
from pmps.engine.objective import PackedPMPS
from pmps.engine.reasoner import Reasoner
from pmps.errors import UserError
from pmps.methods import METHODS
from pmps.presets import nearest_preset
from pmps.run import checkpoint, parallel
from pmps.run.parallel import say
from pmps.run.stages import batches_of
from pmps.settings import Settings, flag


def usable_problems(problems: list[Problem], method: str, skipped: Counter[str]) -> list[Problem]:
    """The problems that this method can train on. Stops if the method would have nothing to learn from."""
    needs = METHODS[method].needs
    if needs and not any(problem.steps for problem in problems):
        raise UserError(
            f"--method {method} learns from written solutions, and no row of --data has one: "
            "name their column with --steps-column, or use --method no-cot"
        )
    if needs == "cot" and not any(problem.cot_steps for problem in problems):
        raise UserError(
            f"--method {method} needs a chain for its teacher, and every solution in --data is only the step that "
            "states the answer, which the teacher must not read: give longer solutions, or use --method cot or no-cot"
        )
    if needs != "steps":
        return problems
    if 2 * sum(bool(problem.steps) and not problem.prose for problem in problems) < len(problems):
        raise UserError(
            f"--method {method} needs step boundaries, and most rows of --data have none: give the "
            "steps as a list, as lines or as <<equations>>, or use pmps, codi or another method that takes prose"
        )
    skipped.update("prose without step boundaries" for problem in problems if problem.prose)
    return [problem for problem in problems if not problem.prose]


def fitting_examples(problems: list[Problem], model: Reasoner, max_length: int, skipped: Counter[str]) -> list[Example]:
    """Tokenise the problems. Those that are too long are counted in `skipped`, and never truncated."""
    limit = min(max_length, model.room)
    examples = [example for example in tokenize(problems, model.backbone.text) if model.length(example) <= limit]
    if not examples:
        raise UserError(f"every row is longer than {limit} tokens: raise --max-length or use a longer model")
    if len(examples) == len(problems):
        return examples
    skipped[f"longer than {limit} tokens"] += len(problems) - len(examples)
    return [example._replace(row=row) for row, example in enumerate(examples)]


def describe_run(
    model: Reasoner, data: Data, tests: dict[str, TestSet], skipped: Counter[str], s: Settings
) -> dict[str, Any]:
    """Print the plan and anything odd about the data. Returns the same facts for config.json."""
    device, precision = model.backbone.table.device, str(model.backbone.precision).removeprefix("torch.")
    parameters = sum(parameter.numel() for parameter in checkpoint.trained(model).values())
    steps = batches_of(data, s)
    say(f"{s.method} on {s.model}: {parameters:,} trained parameters, {parallel.world()} x {device.type}, {precision}")
    epochs = steps.total / steps.per_epoch
    say(f"{len(data.train):,} training rows, {steps.total:,} steps ({epochs:.3g} epochs), seed {s.seed}")
    if s.precision == "auto" and gains_from_float16(device):
        say("This card has no bfloat16. --precision float16 should be several times faster than float32")
    if assumed := nearest_preset(s.model).assumed:
        listed = " ".join(f"{flag(name)} {getattr(s, name)}" for name in assumed)
        say(f"The paper does not give these settings for this model: {listed}")

    for reason, count in skipped.items():
        say(f"Skipped {count:,} training rows: {reason}")
    without = describe_examples(model, data.train)
    if long := sum(len(e.answer) - len(model.backbone.text.prompt) > s.max_answer_tokens for e in data.train):
        say(f"Warning: {long:,} rows have an answer longer than --max-answer-tokens {s.max_answer_tokens}")
    held_out = {"validation": data.valid} | {name: test.problems for name, test in tests.items()}
    shared = count_shared([example.problem for example in data.train], held_out)
    for name, count in shared.items():
        say(f"Warning: {count:,} questions of {name} are also in the training data")
    rows = {"trained": len(data.train), "without_chain": without, "skipped": dict(skipped), "also_held_out": shared}
    hardware = {"device": device.type, "name": device_name(device), "precision": precision}
    return {"rows": rows, "hardware": hardware | {"processes": parallel.world()}}


def describe_examples(model: Reasoner, examples: list[Example]) -> int:
    """Show one row as the model will read it, decoded from its tokens. Returns how many rows have no chain."""
    decode = model.backbone.text.decode
    e = next((e for e in examples if e.cot_length), examples[0])
    if isinstance(model, PackedPMPS):
        without = sum(not example.cot_length for example in examples)
        say(f"The teacher has no chain in {without:,} rows: it never reads the step that states the answer")
        say(f"  teacher: {decode(e.question + e.cot + e.answer)!r}")
        say(f"  student: {f'{decode(e.question)}<bot>[{model.latents} latents]<eot>{decode(e.answer)}'!r}")
    else:
        without = sum(not example.solution for example in examples)
        say(f"{without:,} rows have no written solution")
        say(f"  question: {decode(e.question)!r}\n  solution: {decode(e.solution)!r}\n  answer:   {decode(e.answer)!r}")
    return without
