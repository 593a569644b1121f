"""One optimiser batch's gradient, added up over as many micro-batches and processes as it takes.

The micro-batch size changes speed and memory, never the loss (see MicroBatch.count). So on a GPU we find it
by trying, and a step that runs out of memory is simply done again in smaller pieces.
"""

import contextlib
import gc
import itertools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from pmps.data.batches import Batches, MicroBatch
from pmps.engine.backbone import backbones
from pmps.engine.objective import PackedPMPS
from pmps.engine.reasoner import Reasoner
from pmps.engine.replay import Backward, Replay, Shape, choose_shapes, shape_of
from pmps.errors import UserError, is_out_of_memory
from pmps.model import Terms
from pmps.run import parallel

Result = TypeVar("Result")
# How far --compile's gradient may be from the eager one, as a share of its length. Fused kernels round differently.
TOLERANCE = {torch.float32: 0.002, torch.float16: 0.05, torch.bfloat16: 0.15}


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

    def prepare(self, batches: Batches, measure: bool, fixed_shapes: bool) -> None:
        """Before the first step: find the size that fits if `measure`, and check and record --compile's steps."""
        if not (measure or self.model.backbone.fused):
            return
        heavy = max(map(own_share, itertools.islice(batches.after(0), 20)), key=self.tokens)
        if not heavy.examples:  # there are more processes than groups
            return
        self.equal_parts = fixed_shapes
        gc.collect()  # an earlier stage's optimiser must not count against this one

        def rehearse(size: int) -> None:
            self.replay = None
            with self.reserve():
                self.accumulate(heavy, size)
                if fixed_shapes and not self.model.backbone.recompute:  # whose saved random state no graph can hold
                    like = heavy.split(size)[0]
                    parts = (part for batch in batches.after(0) for part in own_share(batch).split(size))
                    shapes = choose_shapes(part for part in parts if len(part.examples) == len(like.examples))
                    self.replay = self.make_replay(like, shapes)

        def check(size: int) -> None:
            self.check_compiled(own_share(next(batches.after(0))).split(size)[0], fixed_shapes)

        if self.model.backbone.fused:
            self.within_memory(check, heavy)
        _, self.size = self.within_memory(rehearse, heavy)

    def tokens(self, batch: MicroBatch) -> int:
        return sum(map(self.model.length, batch.examples))

    @contextlib.contextmanager
    def reserve(self) -> Iterator[None]:
        """Occupy what a rehearsal lacks: AdamW's two moments, and some room for longer batches and for validation."""
        spare = 0.0
        if self.flat.is_cuda:  # graphs keep their memory to themselves, so everything else needs more
            share = 0.2 if self.model.backbone.fused else 0.05
            spare = share * torch.cuda.get_device_properties(self.flat.device).total_memory
        held = torch.empty(2 * self.flat.nbytes + int(spare), dtype=torch.uint8, device=self.flat.device)
        yield
        del held

    def make_replay(self, like: MicroBatch, shapes: list[Shape]) -> Replay:
        assert isinstance(self.model, PackedPMPS)
        return Replay(self.model, self.backward, like, shapes)

    def check_compiled(self, batch: MicroBatch, fixed_shapes: bool) -> None:
        """Stop unless the compiled step's gradient is the eager step's, with dropout off."""
        self.model.eval()
        try:
            torch.manual_seed(0)  # for a method that draws noise
            self.switch(fused=False)
            self.accumulate(batch, len(batch.examples))
            self.switch(fused=True)
            expected, replay = self.flat.clone(), None
            if fixed_shapes and not self.model.backbone.recompute:  # with room to spare, as in training
                widths, tokens = shape_of(batch.examples)
                replay = self.make_replay(batch, [Shape(tuple(n + 1 for n in widths), tuple(n + 1 for n in tokens))])
            torch.manual_seed(0)
            self.accumulate(batch, len(batch.examples), replay)
        finally:
            self.switch(fused=True)
            self.model.train()
        error, tolerance = (self.flat - expected).norm() / expected.norm(), TOLERANCE[self.model.backbone.precision]
        if not error <= tolerance and expected.any():
            raise UserError(
                f"--compile's gradient differs from the eager one by {error:.1%} of its length, and {tolerance:.1%} is "
                "allowed: run with --no-compile, and please report this with your torch version and GPU"
            )
        parallel.say(
            f"--compile's gradient is within {error.nan_to_num():.2%} of the eager one ({tolerance:.1%} is allowed)"
        )


def own_share(batch: MicroBatch) -> MicroBatch:
    return batch.share(parallel.rank(), parallel.world())
