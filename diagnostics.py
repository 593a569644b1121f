"""Two numbers for the log that show whether the prototypes are in use. See docs/metrics.md."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.no_grad()
def prototype_health(latent_scores: Tensor, cot_scores: Tensor, latent_codes: Tensor, cot_mask: Tensor) -> dict:
    """One group's prototype usage and code entropy, with ln K as the level of pure chance."""
    # Usage is read from the scores: Sinkhorn would spread even a collapsed model's codes.
    scores = torch.cat([latent_scores, cot_scores], dim=1)  # (B, Nl + Nc, K)
    real = F.pad(cot_mask, (latent_scores.shape[1], 0), value=True)[..., None]  # (B, Nl + Nc, 1)
    nearest = (scores == scores.amax(dim=-1, keepdim=True)) & real  # (B, Nl + Nc, K)
    return {
        "prototype_usage": nearest.flatten(0, 1).any(dim=0).float().mean(),
        "code_entropy": torch.special.entr(latent_codes).sum(dim=-1).mean(),
        "ln_k": math.log(scores.shape[-1]),
    }
