"""Fixed shapes for --compile, so that a GPU can replay a whole forward and backward pass as one CUDA graph.

A step is thousands of small kernels, and Python takes longer to launch them than a fast GPU takes to run
them. A graph launches them all at once, but only for the shapes that it was recorded with. So a micro-batch
is padded up to one of a few shapes, and the rare one that fits none runs in the usual way. No token is dropped.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pmps.data.batches import MicroBatch
from pmps.data.tokens import Example
from pmps.engine.backbone import Budgets
from pmps.engine.objective import PackedPMPS
from pmps.model import Terms

Backward = Callable[[MicroBatch], Terms]  # runs a micro-batch forward and backward, and returns its terms
SIDES = ("question", "answer", "teacher")
QUANTILES = (0.9, 0.98, 0.999)  # of each size over the run's micro-batches: one shape for each
SAMPLE = 1500  # micro-batches to take the quantiles from


class Shape(NamedTuple):
    """For the questions, the answers and the teacher's targets: the widest row, and the real tokens of all rows."""

    widths: tuple[int, ...]
    tokens: tuple[int, ...]

    def holds(self, other: "Shape") -> bool:
        return all(a >= b for a, b in zip(self.widths + self.tokens, other.widths + other.tokens, strict=True))


def shape_of(examples: list[Example]) -> Shape:
    lengths = np.array([(len(e.question), len(e.answer), e.cot_length + len(e.answer)) for e in examples])
    return Shape(tuple(lengths.max(axis=0).tolist()), tuple(lengths.sum(axis=0).tolist()))


def choose_shapes(parts: Iterable[MicroBatch]) -> list[Shape]:
    """From the smallest to the largest. A micro-batch over twice as wide as most is better left to run eagerly."""
    widths, tokens = np.array([shape_of(part.examples) for part in itertools.islice(parts, SAMPLE)]).swapaxes(0, 1)
    usual = (widths <= 2 * np.median(widths, axis=0) + 8).all(axis=1)
    if usual.any():
        widths, tokens = widths[usual], tokens[usual]
    shapes = (
        Shape(*(tuple(np.quantile(sizes, q, axis=0, method="higher").tolist()) for sizes in (widths, tokens)))
        for q in QUANTILES
    )
    return list(dict.fromkeys(shapes))


def widened(tensors: dict[str, Tensor], shape: Shape) -> dict[str, Tensor]:
    """PackedPMPS.tensors, with more padding."""
    widths = dict(zip(SIDES, shape.widths, strict=True))
    widths["cot"] = widths["teacher"]
    result = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            extra = widths[name.partition("_")[0]] - tensor.shape[1]
            result[name] = F.pad(tensor, (extra, 0) if name.startswith("question") else (0, extra))
    return result


def fullest(tensors: dict[str, Tensor], shape: Shape) -> dict[str, Tensor]:
    """Tensors like these but with no meaning, whose masks hold exactly as many tokens as `shape` allows."""
    rows = len(tensors["anchors"])
    result = {name: torch.zeros_like(tensor) if tensor.ndim else tensor for name, tensor in tensors.items()}
    for side, width, tokens in zip(SIDES, shape.widths, shape.tokens, strict=True):
        mask = torch.arange(rows * width).view(width, rows).T.contiguous() < tokens  # filled a column at a time
        result[f"{side}_mask"] = mask.flip(1) if side == "question" else mask
        result[f"{side}_ids"] = torch.zeros(rows, width, dtype=torch.long)
    result["cot_mask"] = torch.zeros_like(result["teacher_mask"])
    return result


class FixedStep:
    """Forward and backward at one shape, on inputs that stay in one place in memory."""

    def __init__(self, model: PackedPMPS, backward: Backward, like: MicroBatch, shape: Shape, pool: Any) -> None:
        self.model, self.backward, self.shape, self.budgets = model, backward, shape, Budgets()
        device = model.backbone.table.device
        self.inputs = {name: tensor.to(device) for name, tensor in fullest(model.tensors(like), shape).items()}
        self.batch = replace(like, tensors=self.inputs)
        self.graph: torch.cuda.CUDAGraph | None = None
        if device.type != "cuda":
            self.run()  # fills in the budgets
            return
        # As PyTorch's manual asks: warm up on a side stream, which also compiles the layers, and then record.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                self.run()
        torch.cuda.current_stream().wait_stream(side)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, pool=pool, capture_error_mode="thread_local"):
            self.terms = self.run()

    def run(self) -> Terms:
        self.model.backbone.budgets, self.budgets.used = self.budgets, 0
        try:
            return {name: value.detach() for name, value in self.backward(self.batch).items()}
        finally:
            self.model.backbone.budgets = None

    def __call__(self, batch: MicroBatch) -> Terms:
        for name, tensor in widened(self.model.tensors(batch), self.shape).items():
            self.inputs[name].copy_(self.model.backbone.send(tensor))
        if self.graph is None:
            return self.run()
        self.graph.replay()  # adds to the parameters' gradients, which never move: see gradients.py
        return self.terms  # valid until the next replay of any shape


class Replay:
    """Stands in for `backward`: a micro-batch with as many rows as `like` runs at the smallest shape that holds it."""

    def __init__(self, model: PackedPMPS, backward: Backward, like: MicroBatch, shapes: list[Shape]) -> None:
        self.backward, self.rows = backward, len(like.examples)
        # The graphs never run together, so they share their memory. The largest is recorded first.
        pool = torch.cuda.graph_pool_handle() if model.backbone.table.is_cuda else None
        self.steps = [FixedStep(model, backward, like, shape, pool) for shape in reversed(shapes)][::-1]

    def __call__(self, batch: MicroBatch) -> Terms:
        needed = shape_of(batch.examples)
        for step in self.steps:
            if len(batch.examples) == self.rows and step.shape.holds(needed):
                return step(batch)
        return self.backward(batch)
