"""Dropout that is cheap on a CPU, where torch draws its masks one number at a time.

The paper's recipe drops out at seven places in each GPT-2 layer. Here one 64-bit draw
decides four elements, and backward keeps one byte for each. Other devices use torch's own.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def dropout(x: Tensor, p: float) -> Tensor:
    if p == 0:
        return x
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, p)
    # Seeded from torch's generator, so torch.manual_seed and recomputation both hold.
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 4 + 1)
    cut = min(round(p * 2**16), 2**16 - 1)  # p to the nearest 1 / 65536
    keep = torch.from_numpy(bits.view(np.uint16)[: x.numel()] >= cut).view(x.shape)
    return _Drop.apply(x, keep.view(torch.uint8), 1 / (1 - cut / 2**16))


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, x: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale  # type: ignore[attr-defined]
        return keep.to(x.dtype).mul_(x).mul_(scale)

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[no-untyped-def]
        return ctx.saved_tensors[0].to(gradient.dtype).mul_(gradient).mul_(ctx.scale), None, None


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p if self.training else 0.0)
