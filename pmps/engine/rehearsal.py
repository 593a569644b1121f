"""Before the first step: find the micro-batch that fits, and check and record the steps of --compile.

A rehearsal computes gradients but takes no update, so the run that follows is the same with it or without.
"""

import contextlib
import gc
import itertools
from collections.abc import Iterator

import torch

from pmps.data.batches import Batches, MicroBatch
from pmps.engine.gradients import Gradients, own_share
from pmps.engine.objective import PackedPMPS
from pmps.engine.replay import Replay, Shape, choose_shapes, shape_of
from pmps.errors import UserError
from pmps.run import parallel

# How far --compile's gradient may be from the eager one, as a share of its length. Fused kernels round differently.
TOLERANCE = {torch.float32: 0.002, torch.float16: 0.05, torch.bfloat16: 0.15}


def rehearse(gradients: Gradients, batches: Batches, measure: bool, fixed_shapes: bool) -> None:
    """Set the size of `gradients` to one that fits if `measure`, and give it graphs to replay if `fixed_shapes`."""
    model, backbone = gradients.model, gradients.model.backbone
    if not (measure or backbone.fused):
        return
    early = [own_share(batch) for batch in itertools.islice(batches.after(0), 20)]
    heaviest = max(early, key=lambda batch: sum(map(model.length, batch.examples)))
    if not heaviest.examples:  # there are more processes than groups
        return
    gradients.equal_parts = fixed_shapes
    gc.collect()  # an earlier stage's optimiser must not count against this one

    def check(size: int) -> None:
        check_compiled(gradients, early[0].split(size)[0], fixed_shapes)

    def try_size(size: int) -> None:
        gradients.replay = None
        with reserve(gradients):
            gradients.accumulate(heaviest, size)
            if fixed_shapes and not backbone.recompute:  # whose saved random state no graph can hold
                like = heaviest.split(size)[0]
                parts = (part for batch in batches.after(0) for part in own_share(batch).split(size))
                shapes = choose_shapes(part for part in parts if len(part.examples) == len(like.examples))
                gradients.replay = make_replay(gradients, like, shapes)

    if backbone.fused:
        gradients.within_memory(check, heaviest)
    _, gradients.size = gradients.within_memory(try_size, heaviest)


@contextlib.contextmanager
def reserve(gradients: Gradients) -> Iterator[None]:
    """Occupy what a rehearsal lacks: AdamW's two moments, and some room for longer batches and for validation."""
    flat, spare = gradients.flat, 0.0
    if flat.is_cuda:  # graphs keep their memory to themselves, so everything else needs more
        share = 0.2 if gradients.model.backbone.fused else 0.05
        spare = share * torch.cuda.get_device_properties(flat.device).total_memory
    held = torch.empty(2 * flat.nbytes + int(spare), dtype=torch.uint8, device=flat.device)
    yield
    del held


def make_replay(gradients: Gradients, like: MicroBatch, shapes: list[Shape]) -> Replay:
    assert isinstance(gradients.model, PackedPMPS)
    return Replay(gradients.model, gradients.backward, like, shapes)


def check_compiled(gradients: Gradients, batch: MicroBatch, fixed_shapes: bool) -> None:
    """Stop unless the compiled step's gradient is the eager step's, with dropout off."""
    model = gradients.model.eval()
    try:
        torch.manual_seed(0)  # for a method that draws noise
        gradients.switch(fused=False)
        gradients.accumulate(batch, len(batch.examples))
        gradients.switch(fused=True)
        expected, replay = gradients.flat.clone(), None
        if fixed_shapes and not model.backbone.recompute:  # with room to spare, as in training
            widths, tokens = shape_of(batch.examples)
            roomy = Shape(tuple(n + 1 for n in widths), tuple(n + 1 for n in tokens))
            replay = make_replay(gradients, batch, [roomy])
        torch.manual_seed(0)
        gradients.accumulate(batch, len(batch.examples), replay)
    finally:
        gradients.switch(fused=True)
        model.train()
    error, tolerance = (gradients.flat - expected).norm() / expected.norm(), TOLERANCE[model.backbone.precision]
    if not error <= tolerance and expected.any():
        raise UserError(
            f"--compile's gradient differs from the eager one by {error:.1%} of its length, and {tolerance:.1%} is "
            "allowed: run with --no-compile, and please report this with your torch version and GPU"
        )
    parallel.say(
        f"--compile's gradient is within {error.nan_to_num():.2%} of the eager one ({tolerance:.1%} is allowed)"
    )
