"""Prototype assignment by Sinkhorn-Knopp: Eq. 3 in Section 3.2 of the paper.

Every token has a score for each of K prototypes, and we want a soft assignment,
its *code*. A plain softmax lets all tokens choose the same prototype, and a loss
built on such codes is lowest when they do. Sinkhorn-Knopp forbids that: it
rescales the table of scores until each token hands out a mass of 1 and each
prototype receives an equal share of the total. The paper takes this idea from
SwAV (Caron et al., arXiv 2006.09882), which clusters images in the same way.

    scores = torch.randn(32, 6, 24)  # 32 examples, 6 tokens each, 24 prototypes
    codes = sinkhorn(scores)         # the same shape
    codes.sum(-1), codes.sum((0, 1)) # all 1, and all close to 32 * 6 / 24

This file needs only torch. Copy it.
"""

import torch
from torch import Tensor


@torch.no_grad()  # Codes are targets: the paper stops their gradient.
def sinkhorn(scores: Tensor, mask: Tensor | None = None, epsilon: float = 0.05, iterations: int = 3) -> Tensor:
    """Turn scores S, of shape (..., K), into codes Q of the same shape.

    All leading dimensions form one batch of M tokens, which share the prototypes
    between them. `mask`, of shape (...), is true or 1 at real tokens; the others take no
    part and come back as zeros. A smaller `epsilon` gives sharper codes. The result
    is float32, or float64 for float64 scores.
    """
    if epsilon <= 0 or iterations < 1:
        raise ValueError(f"sinkhorn needs epsilon > 0 and iterations >= 1, not {epsilon} and {iterations}")
    if mask is None:
        mask = torch.ones_like(scores[..., 0], dtype=torch.bool)  # (...)
    if mask.shape != scores.shape[:-1]:
        raise ValueError(f"a mask of shape {tuple(mask.shape)} does not fit scores of shape {tuple(scores.shape)}")
    padding = ~mask.bool().reshape(-1, 1)  # (M, 1)

    # Q starts as exp(S / ε). We hold log Q instead, because exp(1 / 0.05) already
    # overflows float16, and exp(1 / 0.01) overflows float32.
    dtype = torch.promote_types(scores.dtype, torch.float32)
    log_codes = scores.reshape(-1, scores.shape[-1]).to(dtype) / epsilon  # (M, K)

    # Eq. 3. Dividing Q by its sums along one axis is, in logs, a log_softmax.
    for _ in range(iterations):
        # Padding must add nothing to a column. The lowest finite number does that as
        # well as -inf would, and gives no NaN when there is no real token at all.
        log_codes = log_codes.masked_fill(padding, torch.finfo(dtype).min)  # (M, K)

        # Columns: every prototype receives the same mass, so a crowded one is scaled
        # down and an ignored one up. The paper's mass is M / K and ours is 1, but a
        # factor common to all columns cancels in the next line.
        log_codes = log_codes.log_softmax(dim=0)  # (M, K)

        # Rows: every token hands out a mass of 1. Rows come last, so each code is
        # exactly a distribution, while the columns only tend to M / K.
        log_codes = log_codes.log_softmax(dim=1)  # (M, K)

    return log_codes.exp().masked_fill(padding, 0).reshape(scores.shape)  # (..., K)
