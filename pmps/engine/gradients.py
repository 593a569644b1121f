"""One optimiser batch's gradient, added up over micro-batches and processes."""

from collections.abc import Callable

import torch
from torch import Tensor

from pmps.data.batches import MicroBatch
from pmps.engine.reasoner import Reasoner
from pmps.model import Terms
from pmps.run import parallel

Backward = Callable[[MicroBatch], Terms]  # runs a micro-batch forward and backward, and returns its terms


class Gradients:
    """The micro-batch size changes speed and memory, never the loss: see MicroBatch.count."""

    def __init__(self, model: Reasoner, backward: Backward, micro_batch_size: int) -> None:
        self.model, self.backward, self.size = model, backward, micro_batch_size
        # Every gradient is a view of one tensor, so clearing them, or summing them over processes, is one operation.
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        sizes = [parameter.numel() for parameter in self.parameters]
        self.flat: Tensor = self.parameters[0].new_zeros(sum(sizes))
        for parameter, piece in zip(self.parameters, self.flat.split(sizes), strict=True):
            parameter.grad = piece.view_as(parameter)

    def compute(self, batch: MicroBatch) -> Terms:
        """Leave the batch's gradient in the parameters. Returns this process's share of each term."""
        terms = self.accumulate(batch.share(parallel.rank(), parallel.world()), self.size)
        parallel.total(self.flat)
        return terms

    def accumulate(self, batch: MicroBatch, size: int) -> Terms:
        self.flat.zero_()
        terms: Terms = {}
        for part in batch.split(size):
            part_terms = self.backward(part)
            with torch.no_grad():
                terms = {name: terms.get(name, 0) + value for name, value in part_terms.items()}
        return terms
