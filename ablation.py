"""The "without prototypes" row of the paper's Table 5, chosen by --no-prototypes.

The paper says that this variant matches by cosine similarity directly, and gives no
loss for it. Ours keeps g, the positional prior and both softmaxes, and pulls each
vector towards the mixture of its partners on the other side.
"""

import torch.nn.functional as F
from torch import Tensor

from prototypes import matching


def cosine_prediction_loss(
    latent_vectors: Tensor, cot_vectors: Tensor, cot_mask: Tensor, bias: Tensor, match_temperature: float
) -> tuple[Tensor, Tensor]:
    """Stand-ins for L_c2l and L_l2c, from the unit vectors of Eq. 2."""
    cot_to_latent, latent_to_cot = matching(latent_vectors, cot_vectors, cot_mask, bias, match_temperature)
    c2l = 1 - F.cosine_similarity(cot_vectors, cot_to_latent @ latent_vectors, dim=-1)  # (B, Nc)
    l2c = 1 - F.cosine_similarity(latent_vectors, latent_to_cot @ cot_vectors, dim=-1)  # (B, Nl)
    length = cot_mask.sum(dim=1)  # (B,)
    weight = (length > 0) / (length > 0).sum().clamp(min=1)  # (B,): the mean over examples with a chain
    return ((c2l * cot_mask).sum(dim=1) / length.clamp(min=1) * weight).sum(), (l2c.mean(dim=1) * weight).sum()
