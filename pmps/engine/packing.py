"""Which tokens a pass packs, and how attention lays them out again.

Attention needs rectangles, and a rectangle is as wide as its longest row. So the examples are kept
in *blocks*. There is usually one, but a few very long rows, or rows that have finished decoding,
are split off into a block of their own, so that the others do not pay for them.

Masks normally stay on the host, where shapes can follow from them without waiting for the device.
With fixed shapes (see replay.py) they are on the device, and all the rows form one block.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pmps.engine.attention import Grid, Layout, Segment
from pmps.engine.hardware import send
from pmps.model import Past

SMALL_BLOCK = 100_000  # in the units of `cost`: not worth splitting


class Block(NamedTuple):
    rows: Tensor  # (rows,): which examples
    mask: Tensor  # (rows, columns): its own cached columns
    layers: list[list[Segment]]  # each layer's keys and values; empty before the first pass


@dataclass
class PackedPast(Past):
    keys_values: list[Block]

    def without_last(self) -> "PackedPast":
        def hide(mask: Tensor) -> Tensor:
            return F.pad(mask[:, :-1], (0, 1), value=False)

        return PackedPast([block._replace(mask=hide(block.mask)) for block in self.keys_values], hide(self.mask))


class Packing(NamedTuple):
    """The two directions between a padded (B, L) and the packed tokens. None means that they are the same."""

    cells: Tensor | None  # (tokens,): each packed token's index in B * L
    tokens: Tensor | None  # (B * L,): each cell's packed token. Padding gets some other token, and is never used.


def pack(mask: Tensor, count: int, device: torch.device) -> Packing:
    """Make room for `count` tokens. A stable sort puts the real ones first, and padding fills any spare room."""
    cells = (~mask).flatten().to(torch.uint8).argsort(stable=True)[:count]
    return Packing(send(cells, device), send(token_numbers(mask).flatten(), device))


def token_numbers(mask: Tensor) -> Tensor:
    return (mask.flatten().cumsum(dim=0) - 1).clamp(min=0).view_as(mask)


def attention_bias(cached: Tensor, new: Tensor, sees: Tensor | None, like: Tensor) -> Tensor:
    """(rows, 1, L, columns) for the masks of the `cached` and the `new` columns, of the type and device of `like`."""
    real = send(torch.cat([cached, new], dim=1), like.device)  # (rows, columns)
    column = torch.arange(real.shape[1], device=like.device)  # (columns,)
    own = column[cached.shape[1] :, None]  # (L, 1)
    allowed = real[:, None, :] & (column <= own)  # (rows, L, columns)
    if sees is not None:
        allowed = allowed & send(sees, like.device)
    allowed = allowed | (column == own)  # padding sees itself, so that no softmax is empty
    return torch.zeros_like(allowed, dtype=like.dtype).masked_fill_(~allowed, -torch.inf)[:, None]


def plan(
    blocks: list[Block], mask: Tensor, packing: Packing, sees: Tensor | None, like: Tensor
) -> tuple[Layout, list[Block]]:
    """The layout of a pass over the new tokens `mask` (B, L), and the blocks with those tokens in their masks."""
    if len(blocks) == 1 and len(blocks[0].rows) == len(mask):
        (block,) = blocks
        grid = Grid(packing.tokens, attention_bias(block.mask, mask, sees, like))
        return Layout([grid], packing.cells), [block._replace(mask=torch.cat([block.mask, mask], dim=1))]

    numbers, cells, start = token_numbers(mask), torch.empty(int(mask.sum()), dtype=torch.long), 0
    grids, grown = [], []
    for block in blocks:
        used = mask[block.rows].any(dim=0)  # (L,): the columns in which this block has a token
        new, tokens = mask[block.rows][:, used], numbers[block.rows][:, used]
        own_sees = None if sees is None else sees[block.rows][:, used][:, :, used]
        grids.append(Grid(send(tokens.flatten(), like.device), attention_bias(block.mask, new, own_sees, like)))
        grown.append(block._replace(mask=torch.cat([block.mask, new], dim=1)))
        cells[tokens[new]] = start + new.flatten().nonzero()[:, 0]
        start += new.numel()
    return Layout(grids, send(cells, like.device)), grown


def cost(rows: np.ndarray | int, new: np.ndarray | int, cached: np.ndarray | int) -> np.ndarray:
    """Roughly what attention costs for a block: its scores, and reading its cache, which is worth 16 queries."""
    return np.where(new, rows * (cached + new) * (new + 16), 0)


def split(block: Block, mask: Tensor, saving: float) -> list[Block]:
    """Cut the block in two, again and again, while that makes a pass over `mask` (B, L) `saving` times cheaper."""
    # Setting finished rows aside pays off sooner, because it saves their work in every pass still to come.
    small = SMALL_BLOCK if mask[block.rows].any(dim=1).all() else SMALL_BLOCK / 10
    if len(block.rows) < 2 or cost(len(block.rows), mask.shape[1], block.mask.shape[1]) < small:
        return [block]
    new, cached = mask[block.rows].sum(dim=1).numpy(), block.mask.sum(dim=1).numpy()
    order = cost(1, new, cached).argsort(kind="stable")

    def running_cost(rows: np.ndarray) -> np.ndarray:  # of the first row alone, the first two, and so on
        return cost(np.arange(1, len(rows) + 1), np.maximum.accumulate(new[rows]), np.maximum.accumulate(cached[rows]))

    cheap, dear = running_cost(order), running_cost(order[::-1])[::-1]
    by_cut = cheap[:-1] + dear[1:]
    if cheap[-1] < small or by_cut.min() * saving > cheap[-1]:
        return [block]
    halves = np.split(order, [by_cut.argmin() + 1])
    return [part for half in halves for part in split(select(block, torch.from_numpy(half)), mask, saving)]


def select(block: Block, rows: Tensor) -> Block:
    """Some rows of the block, without the columns that only the others need."""
    columns = block.mask[rows].any(dim=0).nonzero()[:, 0]
    layers = []
    if block.layers:
        row_index, column_index = (send(index, block.layers[0][0][0].device) for index in (rows, columns))
        for segments in block.layers:
            key, value = (
                torch.cat([piece.index_select(0, row_index) for piece in pieces], dim=2).index_select(2, column_index)
                for pieces in zip(*segments, strict=True)
            )
            layers.append([(key, value)])
    return Block(block.rows[rows], block.mask[rows][:, columns], layers)
