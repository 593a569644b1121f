"""Attention for packed tokens, with a cache that is never overwritten.

Questions vary in length, so about half of a padded batch is padding. We hand the
transformer the real tokens alone, as one long row. Every layer but attention treats
tokens one by one and cannot tell. Attention is the function below, registered with
transformers: it lays the tokens out by example again, as packing.py has planned.
"""

import contextlib
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pmps.engine.dropout import dropout as drop

Segment = tuple[Tensor, Tensor]  # keys and values of consecutive columns, each (rows, heads, columns, size)
# cuDNN's kernel is left out: it makes a new plan, in up to a second, for each of a run's thousands of shapes.
CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Grid(NamedTuple):
    """How one block of examples is laid out as (rows, L) for attention."""

    tokens: Tensor | None  # (rows * L,): the packed token in each cell; None if they are in place already
    bias: Tensor  # (rows, 1, L, cached columns + L): 0 where a token may look, -inf elsewhere


class Layout(NamedTuple):
    grids: list[Grid]
    cells: Tensor | None  # each packed token's cell, counted through all the grids; None if they are in place


class LayerCache(NamedTuple):
    """One layer's keys and values, for each block."""

    past: list[list[Segment]]
    present: list[list[Segment]]  # attention fills this in


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    layer_cache: LayerCache,
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """transformers' attention interface. Query, key and value are (1, heads, tokens, size)."""
    scaling = scaling or query.shape[-1] ** -0.5
    packed = [x.transpose(1, 2).squeeze(0).to(value.dtype) for x in (query, key, value)]  # (tokens, heads, size)
    outputs = []
    for grid, past in zip(layout.grids, layer_cache.past, strict=True):
        rows, _heads, length, _columns = grid.bias.shape
        query, key, value = (take(x, grid.tokens).unflatten(0, (rows, length)).transpose(1, 2) for x in packed)

        # A one-token pass (a latent, or a decoded token) leaves the long first segment where it
        # is. Joining it on would copy the question's keys, and keep the copy, at every step.
        kept = past[:1] if length == 1 else []
        keys, values = zip(*past[len(kept) :], (key, value), strict=True)
        segments = [*kept, (torch.cat(keys, dim=2), torch.cat(values, dim=2))]
        layer_cache.present.append(segments)

        if length == 1 or (dropout and not query.is_cuda):  # only CUDA has a fused kernel with dropout
            output = attend(query * scaling, segments, grid.bias, dropout)
        else:
            output = attend_fused(query, *segments[0], grid.bias, dropout, scaling)
        outputs.append(output.transpose(1, 2).flatten(0, 1))  # (rows * L, heads, size)
    return take(outputs[0] if len(outputs) == 1 else torch.cat(outputs), layout.cells)[None], None


def take(values: Tensor, index: Tensor | None) -> Tensor:
    return values if index is None else values.index_select(0, index)


def attend(query: Tensor, segments: list[Segment], bias: Tensor, dropout: float) -> Tensor:
    """softmax(q kᵀ + bias) v over keys that come in pieces. Several query heads may share a key head."""
    rows, heads, length, size = query.shape
    query = query.reshape(rows * segments[0][0].shape[1], -1, size)  # (rows * key heads, shared * L, size)
    pieces = [query.bmm(key.flatten(0, 1).mT) for key, _ in segments]
    scores = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=-1)  # (rows * key heads, shared * L, columns)
    weights = (scores.view(rows, heads, length, -1) + bias).softmax(dim=-1).to(scores.dtype)
    weights = drop(weights, dropout).view_as(scores)
    if len(segments) == 1:
        return weights.bmm(segments[0][1].flatten(0, 1)).view(rows, heads, length, -1)
    (_, early_values), (_, late_values) = segments
    early, late = weights.split([early_values.shape[2], late_values.shape[2]], dim=-1)
    output = early.bmm(early_values.flatten(0, 1)) + late.bmm(late_values.flatten(0, 1))
    return output.view(rows, heads, length, -1)


def attend_fused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float, scaling: float) -> Tensor:
    if (shared := query.shape[1] // key.shape[1]) > 1:  # the fused kernels take a mask or shared heads, not both
        key, value = key.repeat_interleave(shared, dim=1), value.repeat_interleave(shared, dim=1)
    with sdpa_kernel(CUDA_KERNELS) if query.is_cuda else contextlib.nullcontext():
        return F.scaled_dot_product_attention(query, key, value, bias.to(query.dtype), dropout, scale=scaling)
