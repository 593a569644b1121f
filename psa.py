"""Progressive sequential alignment (PSA): Eq. 8 and 9 in Section 3.3 of the paper.

Reasoning has an order, so early latents should stand for early chain-of-thought
(CoT) tokens. Cutting the chain into one fixed segment per latent would force that,
however badly the cuts fall. PSA only leans on the matching: a pair pays a penalty
for being far apart, and the penalty fades over training until meaning alone decides.

    alpha = annealed_alpha(step, total_steps, alpha_max=2.0)
    bias = positional_bias(cot_mask, num_latents=6, alpha=alpha)
    match = match + bias  # before both softmaxes of Eq. 5

This file needs only torch. Copy it.
"""

import math

import torch
from torch import Tensor


def positional_bias(cot_mask: Tensor, num_latents: int, alpha: float | Tensor) -> Tensor:
    """Eq. 8: the term added to the matching scores M. Shape (B, Nc, Nl), never positive.

    `cot_mask`, of shape (B, Nc), is true or 1 at CoT tokens, wherever in the row they sit.
    The bias is zero everywhere else.
    """
    # Put both sequences on one ruler from 0 to 1. A token's index j is the number of
    # real tokens before it, and N_c is each example's own length, not the padded one.
    index = cot_mask.cumsum(dim=1) - 1  # (B, Nc)
    length = cot_mask.sum(dim=1, keepdim=True)  # (B, 1)

    # The paper's j / (N_c - 1) is undefined for a chain of one token. Our choice: it sits at 0.
    cot_position = index / (length - 1).clamp(min=1)  # (B, Nc)
    latent_position = torch.linspace(0, 1, num_latents, device=cot_mask.device)  # (Nl,)

    # The softmax will exponentiate this, which makes it a Gaussian prior around the
    # diagonal, with variance 1 / (2 α).
    distance = cot_position[:, :, None] - latent_position  # (B, Nc, Nl)
    return -alpha * distance.square() * cot_mask[:, :, None]  # (B, Nc, Nl)


def annealed_alpha(step: float, total_steps: float, alpha_max: float) -> float:
    """Eq. 9: the strength α after `step` of `total_steps` optimiser steps.

    It falls from `alpha_max` to 0 along half a cosine, and stays at 0 after `total_steps`.
    """
    return alpha_max / 2 * (1 + math.cos(math.pi * min(step / total_steps, 1)))
