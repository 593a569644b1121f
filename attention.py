"""Attention for packed tokens, with a cache that is never overwritten.

Questions vary in length, so about half of a padded batch is padding. We hand the
transformer the real tokens alone, as one long row. Every layer but attention treats
tokens one by one and cannot tell. Attention is the function below, registered with
transformers: it lays the tokens out by example again, and keeps the keys and values.

A pass returns a new cache and leaves the old one as it was. So teacher and student
can continue from one question, and a layer can be recomputed exactly in backward.

Masks stay on the host. Shapes follow from them, and the host never waits for the device.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dropout import dropout as drop
from hardware import send

Segment = tuple[Tensor, Tensor]  # keys and values of consecutive columns, each (B, heads, columns, size)


class Cache(NamedTuple):
    """Everything read so far."""

    layers: list[list[Segment]]
    mask: Tensor  # (B, columns), on the host: True at real tokens

    def hide_last(self) -> "Cache":
        """The cache as if its last column had never been read."""
        return Cache(self.layers, F.pad(self.mask[:, :-1], (0, 1), value=False))

    def select(self, rows: Tensor) -> "Cache":
        """The cache of some examples only."""
        index = send(rows, self.layers[0][0][0].device)
        layers = [[(k.index_select(0, index), v.index_select(0, index)) for k, v in layer] for layer in self.layers]
        return Cache(layers, self.mask[rows])


@dataclass
class Layout:
    """Where the tokens of one pass belong, and what each may see."""

    shape: tuple[int, int]  # (B, L) before packing
    slots: Tensor | None  # each packed token's index in B * L; None when there is no padding
    bias: Tensor  # (B, 1, L, cached columns + L): 0 where a token may look, very negative elsewhere
    past: list[list[Segment]] | None
    present: dict[int, list[Segment]] = field(default_factory=dict)  # filled in, layer by layer

    def pack(self, padded: Tensor) -> Tensor:
        """(B, L, ...) to (1, tokens, ...)."""
        flat = padded.flatten(0, 1)
        return (flat if self.slots is None else flat.index_select(0, self.slots))[None]

    def unpack(self, packed: Tensor) -> Tensor:
        """(1, tokens, ...) to (B, L, ...), with zeros for padding."""
        flat = packed.squeeze(0)
        if self.slots is not None:
            flat = flat.new_zeros(self.shape[0] * self.shape[1], *flat.shape[1:]).index_copy_(0, self.slots, flat)
        return flat.unflatten(0, self.shape)


def plan(mask: Tensor, cache: Cache | None, sees: Tensor | None, like: Tensor) -> tuple[Layout, Tensor]:
    """The layout of a pass over new tokens `mask` (B, L), and the mask of the cache after it."""
    rows, length = mask.shape
    whole = mask if cache is None else torch.cat([cache.mask, mask], dim=1)  # (B, S)
    column = torch.arange(whole.shape[1], device=like.device)  # (S,)
    own = column[-length:, None]  # (L, 1)
    allowed = send(whole, like.device)[:, None, :] & (column <= own)  # (B, L, S)
    if sees is not None:
        allowed = allowed & send(sees, like.device)
    allowed = allowed | (column == own)  # padding sees itself, so that no softmax is empty
    bias = torch.zeros_like(allowed, dtype=like.dtype).masked_fill_(~allowed, torch.finfo(torch.bfloat16).min / 2)
    slots = None if mask.all() else send(mask.flatten().nonzero()[:, 0], like.device)
    return Layout((rows, length), slots, bias[:, None], cache.layers if cache else None), whole


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface. Query, key and value are (1, heads, tokens, size)."""
    index: Any = module.layer_idx
    query, key, value = (layout.unpack(x.transpose(1, 2).to(value.dtype)).transpose(1, 2) for x in (query, key, value))
    scaling = scaling or query.shape[-1] ** -0.5
    past = layout.past[index] if layout.past else []

    # A one-token pass (a latent, or a decoded token) leaves the long first segment where it
    # is. Joining it on would copy the question's keys, and keep the copy, at every step.
    one_token = query.shape[2] == 1
    kept = past[:1] if one_token else []
    keys, values = zip(*past[len(kept) :], (key, value), strict=True)
    segments = layout.present[index] = [*kept, (torch.cat(keys, dim=2), torch.cat(values, dim=2))]

    if one_token or (dropout and query.is_cpu):  # torch has no fused CPU kernel with dropout
        output = attend(query * scaling, segments, layout.bias, dropout)
    else:
        if (shared := query.shape[1] // key.shape[1]) > 1:  # the fused kernels take a mask or shared heads, not both
            segments = [(k.repeat_interleave(shared, dim=1), v.repeat_interleave(shared, dim=1)) for k, v in segments]
        output = F.scaled_dot_product_attention(query, *segments[0], layout.bias, dropout, scale=scaling)
    return layout.pack(output.transpose(1, 2)), None


def attend(query: Tensor, segments: list[Segment], bias: Tensor, dropout: float) -> Tensor:
    """softmax(q kᵀ + bias) v over keys that come in pieces. Several query heads may share a key head."""
    rows, heads, length, size = query.shape
    query = query.reshape(rows, segments[0][0].shape[1], -1, size)  # (B, key heads, shared * L, size)
    scores = torch.cat([query @ key.mT for key, _ in segments], dim=-1)  # (B, key heads, shared * L, S)
    weights = (scores.view(rows, heads, length, -1) + bias).softmax(dim=-1).to(scores.dtype)  # (B, heads, L, S)
    pieces = drop(weights, dropout).view_as(scores).split([key.shape[2] for key, _ in segments], dim=-1)
    first, *rest = (piece @ value for piece, (_, value) in zip(pieces, segments, strict=True))
    return sum(rest, first).view(rows, heads, length, -1)
