"""The cross-entropy under a frozen output matrix, as with LoRA.

Logits are the largest tensors of a step. When the matrix needs no gradient, nothing as large has to be
kept for backward: a state's gradient is (softmax - one-hot) times the matrix, which we work out at once.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmps.model import widen


class FrozenOutput(nn.Module):
    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.vocabulary, weight = len(weight), weight.detach().float()
        # GPT-2's logits sit near -100, where bfloat16 steps by 0.5. Subtracting the mean row brings them
        # near 0 and changes no probability. Matrix units prefer a multiple of 64 rows to 50,257.
        self.weight = nn.Buffer(F.pad((weight - weight.mean(dim=0)).to(dtype), (0, 0, 0, -len(weight) % 64)))

    def forward(self, states: Tensor) -> Tensor:
        return F.linear(states.to(self.weight.dtype), self.weight)[..., : self.vocabulary]

    def cross_entropy(self, states: Tensor, targets: Tensor) -> Tensor:
        """-log p(target), (n,), for states (n, D)."""
        return _CrossEntropy.apply(states, targets, self.weight, self.vocabulary)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, targets: Tensor, weight: Tensor, vocabulary: int) -> Tensor:
        logits, losses = F.linear(states.to(weight.dtype), weight), []
        rows = max(1, 100_000 // vocabulary if logits.is_cpu else len(logits))  # as many as a CPU's cache holds
        for start in range(0, max(1, len(logits)), rows):
            piece, target = logits[start : start + rows, :vocabulary], targets[start : start + rows, None]
            log_probabilities = widen(piece).log_softmax(dim=1)
            at_target = log_probabilities.gather(1, target)  # (rows, 1)
            losses.append(-at_target[:, 0])
            piece.copy_(log_probabilities.exp_().scatter_(1, target, at_target.expm1()))  # softmax - one-hot
        ctx.save_for_backward((logits @ weight).to(states.dtype))
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * gradient[:, None], None, None, None
