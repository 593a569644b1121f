"""One optimiser batch's gradient, added up over as many micro-batches and processes as it takes.

The micro-batch size changes speed and memory, never the loss (see MicroBatch.count). So on a GPU
rehearsal.py finds it by trying, and a step that runs out of memory is simply done again in smaller pieces.
"""

import gc
import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from pmps.data.batches import MicroBatch
from pmps.engine.backbone import backbones
from pmps.engine.reasoner import Reasoner
from pmps.engine.replay import Backward, Replay
from pmps.errors import UserError, is_out_of_memory
from pmps.model import Terms
from pmps.run import parallel

Result = TypeVar("Result")


class Gradients:
    def __init__(self, model: Reasoner, backward: Backward, micro_batch_size: int) -> None:
        self.model, self.backward, self.size = model, backward, micro_batch_size
        self.replay: Replay | None = None
        self.equal_parts = False  # a shorter last micro-batch would not fit the fixed shapes
        self.failures = 0  # steps in a row that did not fit
        # Every gradient is a view of one tensor, so clearing them, or summing them over processes, is one operation.
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        sizes = [parameter.numel() for parameter in self.parameters]
        self.flat: Tensor = self.parameters[0].new_zeros(sum(sizes))
        for parameter, piece in zip(self.parameters, self.flat.split(sizes), strict=True):
            parameter.grad = piece.view_as(parameter)

    def compute(self, batch: MicroBatch) -> Terms:
        """Leave the batch's gradient in the parameters. Returns this process's share of each term."""
        mine, recompute = own_share(batch), self.model.backbone.recompute
        terms, size = self.within_memory(lambda size: self.accumulate(mine, size, self.replay), mine)
        if size >= min(self.size, len(mine.examples)) and recompute == self.model.backbone.recompute:
            self.failures = 0
        else:
            self.failures += 1
            print(f"Out of memory: did this step again with {self.describe(size)}", flush=True)
            if self.failures < 3:  # probably one long batch
                self.switch(recompute=recompute)
            else:  # probably less memory than there was, so stay small
                self.size, self.replay = size, None
        parallel.total(self.flat)  # the only exchange, so each process can retry by itself
        return terms

    def accumulate(self, batch: MicroBatch, size: int, replay: Replay | None = None) -> Terms:
        self.flat.zero_()
        terms: Terms = {}
        for part in batch.split(size):
            part_terms = (replay or self.backward)(part)
            terms = {name: terms.get(name, 0) + value.detach() for name, value in part_terms.items()}
        return terms

    def within_memory(self, work: Callable[[int], Result], batch: MicroBatch) -> tuple[Result, int]:
        """`work(size)` at the largest size that fits, and that size. Recomputation is the last resort."""
        groups = max(1, math.ceil(len(batch.examples) / batch.group_size))
        passes = [n for n in range(1, groups + 1) if not self.equal_parts or groups % n == 0]
        even = {math.ceil(groups / n) * batch.group_size for n in passes}
        first = min(self.size, max(even))
        attempts = [
            (size, self.model.backbone.recompute) for size in sorted({first, *even}, reverse=True) if size <= first
        ]
        for size, recompute in dict.fromkeys([*attempts, (attempts[-1][0], True)]):
            self.switch(recompute=recompute)
            try:
                return work(size), size
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            gc.collect()  # only now, outside the handler, has the failed pass let go of its tensors
            torch.cuda.empty_cache()
        raise UserError(
            f"out of memory: even one group of {batch.group_size} rows does not fit, with --recompute. Either "
            "--resume on a larger device, or start again in another --out with a lower --group-size or --max-length"
        )

    def switch(self, **options: bool) -> None:
        for backbone in backbones(self.model):
            vars(backbone).update(options)

    def describe(self, size: int) -> str:
        return f"micro-batch {size}" + (" and recomputation" if self.model.backbone.recompute else "")


def own_share(batch: MicroBatch) -> MicroBatch:
    return batch.share(parallel.rank(), parallel.world())
