"""Several processes under torchrun. With one process, everything here does nothing."""

import importlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if world() > 1 else 0


def world() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def say(message: str) -> None:
    if rank() == 0:
        print(message, flush=True)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if world() == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Imported later, this module would capture the group in a default argument. The group's threads
    # would then outlive it, and now and then abort the process as it exits.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    yield
    # Only on success: after a failure this would wait for processes that are waiting for this one.
    dist.destroy_process_group()


def total(tensor: Tensor) -> Tensor:
    """The sum over processes, in place. Each waits here for the others."""
    if world() > 1:
        dist.all_reduce(tensor)
    return tensor


def anyone(condition: bool) -> bool:
    return bool(total(torch.tensor(float(condition))))


def wait() -> None:
    total(torch.zeros(1))


def gather(value: Value) -> list[Value]:
    """Every process's `value`, by rank."""
    values = [value] * world()
    if world() > 1:
        dist.all_gather_object(values, value)
    return values


@contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """Hold back Ctrl-C and SIGTERM, so that the loop can finish its step and save.

    Yields a function that gives the signal that any process has received, or 0.
    """
    received = [0]

    def note(number: int, _: object) -> None:
        if received[0] == number == signal.SIGINT and world() == 1:  # a second Ctrl-C means now
            raise KeyboardInterrupt
        received[0] = number

    def poll() -> int:
        return next((number for number in (signal.SIGINT, signal.SIGTERM) if anyone(received[0] == number)), 0)

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield poll
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received[0]:  # it came after the last step, while the weights were being saved
        sys.exit(128 + received[0])
