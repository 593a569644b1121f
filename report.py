"""What a run says about itself before its first step."""

from collections import Counter
from typing import Any

from torch import nn

import checkpoint
import parallel
from config import Settings, flag
from data import Data, count_steps
from hardware import choose_device, choose_micro_batch, choose_precision, device_name
from presets import nearest_preset
from problems import Problem
from sources import count_shared


def describe_run(
    model: nn.Module, data: Data, tests: dict[str, list[Problem]], skipped: Counter[str], settings: Settings
) -> dict[str, Any]:
    """Print the plan and anything odd about the data. Returns the same facts for config.json."""
    s, say = settings, parallel.say
    device, precision = choose_device(s).type, str(choose_precision(s)).removeprefix("torch.")
    parameters = sum(parameter.numel() for parameter in checkpoint.trained(model).values())
    per_epoch, total = count_steps(len(data.train), s)
    say(f"{s.method} on {s.model}: {parameters:,} trained parameters, {parallel.world()} x {device}, {precision}")
    say(f"{len(data.train):,} training rows, {total:,} steps ({total / per_epoch:.3g} epochs), seed {s.seed}")
    say(f"batch {s.batch_size}, micro-batch {choose_micro_batch(s)}, group {s.group_size}")
    if assumed := nearest_preset(s.model).assumed:
        listed = " ".join(f"{flag(name)} {getattr(s, name)}" for name in assumed)
        say(f"The paper does not give these settings for this model: {listed}")

    for reason, count in skipped.items():
        say(f"Skipped {count:,} training rows: {reason}")
    without = sum(not example.step_ends for example in data.train)
    if without:
        hint = ". If the file has steps, name their column with --steps-column" * (without == len(data.train))
        say(f"{without:,} training rows have no chain of thought, and train on their answer alone{hint}")
    train = [example.problem for example in data.train]
    shared = count_shared(train, {"validation": data.valid, **tests})
    for name, count in shared.items():
        say(f"Warning: {count:,} questions of {name} are also in the training data")
    rows = {"trained": len(data.train), "skipped": dict(skipped), "also_held_out": shared}
    hardware = {"device": device, "name": device_name(choose_device(s)), "precision": precision}
    return {"rows": rows, "hardware": hardware | {"processes": parallel.world()}}
