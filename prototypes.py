"""Prototypes, matching and cross-prediction: Eq. 2 and 4 to 7 in Section 3.2 of the paper.

Six latents cannot be paired one to one with thirty chain-of-thought (CoT) tokens.
So both are described in a third vocabulary, K learned prototypes. Tokens and latents
that use the same prototypes are matched, softly and many to many, and then each side
must predict the other's codes through that matching.

    latent_scores, cot_scores = head(latent_states, cot_states, cot_mask)
    codes = sinkhorn(latent_scores), sinkhorn(cot_scores, cot_mask)  # Eq. 3, sinkhorn.py
    c2l, l2c = cross_prediction_loss(latent_scores, cot_scores, *codes, cot_mask)

Shapes: B examples, Nl latents, Nc CoT positions, K prototypes, D hidden size, d
prototype size. `cot_mask`, of shape (B, Nc), is true or 1 at CoT tokens, wherever in
the row they sit. One call is one group: its examples share their batch statistics.

This file needs only torch. Copy it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PrototypeHead(nn.Module):
    """The projection g and the prototypes P. Both exist in training only."""

    def __init__(self, hidden_size: int, num_prototypes: int, dim: int = 128) -> None:
        super().__init__()
        # g is Linear, BatchNorm, GELU, Linear. The paper gives no inner width. We chose 512,
        # which keeps the head under its "2M parameters and 1%" on all five backbones.
        width = 512
        self.expand = nn.Linear(hidden_size, width, bias=False)  # BatchNorm would cancel a bias
        self.gain = nn.Parameter(torch.ones(width))
        self.shift = nn.Parameter(torch.zeros(width))
        self.reduce = nn.Linear(width, dim)
        self.prototypes = nn.Parameter(F.normalize(torch.randn(num_prototypes, dim), dim=-1))  # (K, d)

    def project(self, latent_states: Tensor, cot_states: Tensor, cot_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 2: states (B, Nl, D) and (B, Nc, D) become unit vectors (B, Nl, d) and (B, Nc, d)."""
        # The two sides share g's weights. Our choice: BatchNorm sees one side at a time. Given both
        # together, it mostly measures the gap between the sides, and the latents stay alike.
        every_latent = torch.ones_like(latent_states[..., 0], dtype=torch.bool)  # (B, Nl)
        return self._unit_vectors(latent_states, every_latent), self._unit_vectors(cot_states, cot_mask)

    def _unit_vectors(self, states: Tensor, mask: Tensor) -> Tensor:
        """g(h) / ‖g(h)‖ for one side: states (B, N, D) and their mask (B, N) give (B, N, d)."""
        real = mask.bool()[..., None]  # (B, N, 1)
        count = real.sum().clamp(min=1)
        with _full_precision(states):
            # BatchNorm is written out, because nn.BatchNorm1d would count the padding. It keeps no
            # running statistics, since g never runs at inference. A linear layer's mean output is its
            # output for the mean input, so we can centre first. Padding is then 0, and stays 0.
            states = states.where(real, 0).to(self.gain.dtype)  # (B, N, D)
            centred = (states - states.sum(dim=(0, 1)) / count) * real  # (B, N, D)
            hidden = self.expand(centred)  # (B, N, 512)
            variance = hidden.square().sum(dim=(0, 1)) / count  # (512,)
            hidden = hidden * (self.gain / (variance + 1e-5).sqrt()) + self.shift  # (B, N, 512)

            return F.normalize(self.reduce(F.gelu(hidden)), dim=-1)  # (B, N, d)

    def forward(self, latent_states: Tensor, cot_states: Tensor, cot_mask: Tensor) -> tuple[Tensor, Tensor]:
        """The scores S_l (B, Nl, K) and S_c (B, Nc, K): each vector's cosine with each prototype."""
        latent_vectors, cot_vectors = self.project(latent_states, cot_states, cot_mask)
        with _full_precision(latent_vectors):
            prototypes = F.normalize(self.prototypes, dim=-1)  # (K, d)
            return latent_vectors @ prototypes.T, cot_vectors @ prototypes.T


@torch.no_grad()  # The matching is built from codes, which carry no gradient.
def matching(
    latent_codes: Tensor,
    cot_codes: Tensor,
    cot_mask: Tensor,
    bias: Tensor | None = None,
    match_temperature: float = 0.3,
) -> tuple[Tensor, Tensor]:
    """Eq. 4 and 5: the weights A_c2l (B, Nc, Nl) and A_l2c (B, Nl, Nc), zero at padding."""
    # Eq. 4. Two tokens match as far as they put their mass on the same prototypes.
    # Codes are distributions, so the product lies in [0, 1]; the temperature τ_m stretches
    # it enough for the softmax below to prefer one partner over another.
    with _full_precision(cot_codes):
        match = _widen(cot_codes) @ _widen(latent_codes).mT / match_temperature  # (B, Nc, Nl)
    if bias is not None:
        match = match + bias  # Eq. 8, from psa.py

    # Eq. 5. Each CoT token spreads a weight of 1 over the latents, and each latent over the
    # CoT tokens. Padding gets the lowest finite score: -inf would make an empty chain NaN.
    real = cot_mask.bool()[:, :, None]  # (B, Nc, 1)
    match = match.where(real, torch.finfo(match.dtype).min)  # (B, Nc, Nl)
    cot_to_latent = match.softmax(dim=2) * real  # (B, Nc, Nl)
    latent_to_cot = (match.softmax(dim=1) * real).mT  # (B, Nl, Nc)
    return cot_to_latent, latent_to_cot


def cross_prediction_loss(
    latent_scores: Tensor,
    cot_scores: Tensor,
    latent_codes: Tensor,
    cot_codes: Tensor,
    cot_mask: Tensor,
    bias: Tensor | None = None,
    match_temperature: float = 0.3,
    temperature: float = 0.1,
) -> tuple[Tensor, Tensor]:
    """Eq. 6 and 7: the scalars L_c2l and L_l2c. Their mean is L_proto."""
    real = cot_mask.bool()[:, :, None]  # (B, Nc, 1)
    latent_codes, cot_codes = latent_codes.detach(), cot_codes.detach().where(real, 0)
    cot_to_latent, latent_to_cot = matching(latent_codes, cot_codes, cot_mask, bias, match_temperature)

    # The predictions φ = softmax(S / τ), as logs. Only these carry a gradient.
    latent_prediction = (_widen(latent_scores) / temperature).log_softmax(dim=-1)  # (B, Nl, K)
    cot_prediction = (_widen(cot_scores).where(real, 0) / temperature).log_softmax(dim=-1)  # (B, Nc, K)
    cot_prediction = cot_prediction.where(real, -1e4)  # padding predicts nothing

    # Eq. 6. The latents matched to a CoT token, mixed, must predict that token's code.
    # The gradient goes to the latents: together they have to cover the whole chain.
    length = cot_mask.sum(dim=1)  # (B,)
    mixture = _log_mixture(cot_to_latent, latent_prediction)  # (B, Nc, K)
    c2l = -(cot_codes * mixture).sum(dim=(1, 2)) / length.clamp(min=1)  # (B,)

    # Eq. 7. The CoT tokens matched to a latent, mixed, must predict that latent's code.
    # The gradient goes to the CoT side, since the latent appears only as a target.
    mixture = _log_mixture(latent_to_cot, cot_prediction)  # (B, Nl, K)
    l2c = -(latent_codes * mixture).sum(dim=2).mean(dim=1)  # (B,)

    # Our choice: average over the examples that have a chain. With none, both losses are 0.
    has_chain = length > 0  # (B,)
    count = has_chain.sum().clamp(min=1)
    return c2l.where(has_chain, 0).sum() / count, l2c.where(has_chain, 0).sum() / count


def _log_mixture(weights: Tensor, log_prediction: Tensor) -> Tensor:
    """log(A φ), from weights A (B, rows, partners) and log φ (B, partners, K)."""
    # A small τ makes φ underflow, so take each prototype's scale out before the exp.
    scale = log_prediction.detach().logsumexp(dim=1, keepdim=True)  # (B, 1, K)
    with _full_precision(weights):
        mixture = weights.to(scale.dtype) @ (log_prediction - scale).exp()  # (B, rows, K)
    return mixture.clamp(min=1e-30).log() + scale  # the floor is for padding, whose weights are 0


def _full_precision(tensor: Tensor) -> torch.autocast:
    """Suspend mixed precision. Dividing by ε = 0.05 would magnify its rounding twentyfold."""
    return torch.autocast(tensor.device.type, enabled=False)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
