"""model.Backbone's two operations on packed tokens: only real tokens are read, and only real targets scored."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pmps.data.tokens import Text
from pmps.engine.attention import take
from pmps.engine.cross_entropy import FrozenOutput
from pmps.engine.hardware import send
from pmps.engine.layers import Visit, install_packed_layers
from pmps.engine.packing import Block, PackedPast, Packing, pack, plan, split, token_numbers
from pmps.model import Backbone, Output, Past, Rows, pad, widen


@dataclass
class Budgets:
    """For fixed shapes: how many tokens each packing of a step has room for, in the order that they happen.

    The first step fills the list in with its own counts, so it must be run on the fullest batch allowed.
    """

    sizes: list[int] = field(default_factory=list)
    used: int = 0

    def next(self, mask: Tensor) -> int:
        if self.used == len(self.sizes):
            self.sizes.append(int(mask.sum()))
        self.used += 1
        return self.sizes[self.used - 1]


class Levels(Sequence):
    """A pass's hidden states, each unpacked to (B, L, D) only if it is asked for."""

    def __init__(self, packed: Sequence[Tensor], tokens: Tensor | None, shape: Sequence[int]) -> None:
        self.packed, self.tokens, self.shape = packed, tokens, shape
        self.unpacked: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, level: Any) -> Any:
        if level not in self.unpacked:
            self.unpacked[level] = take(self.packed[level].squeeze(0), self.tokens).unflatten(0, self.shape)
        return self.unpacked[level]


class PackedBackbone(Backbone):
    """It takes the language model over: afterwards `lm` runs only through this class. See loading.py."""

    def __init__(self, lm: Any, tokenizer: Any) -> None:
        super().__init__(lm)
        self.text = Text(tokenizer)
        # We ignore sliding windows, which is exact as long as no sequence outgrows one.
        limits = (getattr(lm.config, name, None) for name in ("max_position_embeddings", "sliding_window"))
        self.max_length: int = min(filter(None, limits), default=2048)
        self.precision = torch.float32  # of matrix products
        self.frozen_output: FrozenOutput | None = None
        self.recompute = False  # keep less for backward, and run each layer again there
        self.fused = False  # train through torch.compile
        self.budgets: Budgets | None = None
        self.fingerprint = ""  # of the pretrained weights under a LoRA, which a run's folder does not hold
        install_packed_layers(lm)

    @property
    def has_lora(self) -> bool:
        return hasattr(self.lm, "get_base_model")

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.table.device.type, self.precision, enabled=self.precision != torch.float32)

    def send(self, tensor: Tensor) -> Tensor:
        return send(tensor, self.table.device)

    def embed(self, ids: Tensor) -> Tensor:
        return super().embed(self.send(ids))

    def pack(self, mask: Tensor) -> Packing:
        count = self.budgets.next(mask) if self.budgets else int(mask.sum())
        return pack(mask, count, self.table.device)

    def read(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        past: Past | None = None,
        anchors: Tensor | None = None,
        sees: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Output:
        """`sees` (B, L, L) narrows a first pass's causal attention, and `positions` (B, L) renumbers its tokens."""
        packing = Packing(None, None) if mask is None else self.pack(mask)
        if mask is None:
            mask = torch.ones(inputs.shape[:2], dtype=torch.bool, device=past.mask.device if past else "cpu")
        past = past or PackedPast([Block(torch.arange(len(mask)), mask[:, :0], [])], mask[:, :0])
        if positions is None:
            positions = (past.mask.sum(dim=1, keepdim=True) + mask.cumsum(dim=1) - 1).clamp(min=0)  # (B, L)

        busy, idle = past.keys_values, []
        if not self.budgets:
            # A CPU gains from any saving in arithmetic. On a GPU each further block costs kernel launches.
            blocks = [part for block in busy for part in split(block, mask, 1.5 if inputs.is_cpu else 3)]
            busy = [block for block in blocks if not block.layers or mask[block.rows].any()]
            idle = [block for block in blocks if block.layers and not mask[block.rows].any()]
        inputs = widen(inputs)  # the residual stream is float32 even when the matrices are not
        like = inputs.new_empty(0, dtype=inputs.dtype if self.precision == torch.float32 else self.precision)
        layout, busy = plan(busy, mask, packing, sees, like)

        training = torch.is_grad_enabled()
        visit = Visit(layout, [block.layers for block in busy], self.recompute and training, self.fused and training)
        last_level = self.lm.get_decoder()(
            inputs_embeds=take(inputs.flatten(0, 1), packing.cells)[None],
            position_ids=take(self.send(positions).flatten(), packing.cells)[None],
            use_cache=False,
            visit=visit,
        ).last_hidden_state
        hidden_states = [*visit.inputs, last_level]
        busy = [block._replace(layers=[layer[i] for layer in visit.present]) for i, block in enumerate(busy)]

        at_anchor = torch.empty(0)
        if anchors is not None:
            tokens = self.send(token_numbers(mask).gather(1, anchors[:, None])[:, 0])  # (B,)
            at_anchor = torch.cat([level.index_select(1, tokens) for level in hidden_states]).transpose(0, 1)
        past = PackedPast(busy + idle, torch.cat([past.mask, mask], dim=1))
        return Output(Levels(hidden_states, packing.tokens, mask.shape), at_anchor, past)

    def read_prompts(self, rows: Rows) -> Output:
        """A first pass over token rows, which are padded so that they all end in the last column."""
        ids, mask = pad(rows, left=True)
        return self.read(self.embed(ids), mask)

    def logits(self, states: Tensor) -> Tensor:
        """(..., D) to (..., vocabulary), up to a constant per row."""
        return widen((self.frozen_output or self.lm.get_output_embeddings())(states))

    def score(self, states: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        def plain(states: Tensor, targets: Tensor) -> Tensor:
            return F.cross_entropy(self.logits(states), targets, reduction="none")

        run = functools.partial(checkpoint, plain, use_reentrant=False) if self.recompute else plain
        losses = self.frozen_output.cross_entropy if self.frozen_output else run
        cells, tokens = self.pack(mask)
        states, targets = take(states.flatten(0, 1), cells), take(self.send(targets).flatten(), cells)
        # In pieces, to bound the memory. A CPU is much faster on pieces small enough for its allocator to reuse.
        size = max(1, (12_000_000 if states.is_cpu else 128_000_000) // len(self.table))
        packed = torch.cat([losses(*piece) for piece in zip(states.split(size), targets.split(size), strict=True)])
        return take(packed, tokens).view_as(mask) * self.send(mask)

    def pick(self, values: Tensor, mask: Tensor) -> Tensor:
        """values[mask] for a mask (B, L) on the host, without waiting for the device."""
        return take(values.flatten(0, 1), self.pack(mask).cells)

    def place(self, values: Tensor, mask: Tensor, into: Tensor | None = None) -> Tensor:
        """The reverse of `pick`: a copy of `into` (B, L, D), or of zeros, with `values` where `mask` is set."""
        flat = values.new_zeros(mask.numel(), values.shape[-1]) if into is None else into.flatten(0, 1)
        index = self.send(mask.flatten().nonzero()[:, 0])
        return flat.index_copy(0, index, values.to(flat.dtype)).unflatten(0, mask.shape)


def backbones(model: nn.Module) -> list[PackedBackbone]:
    """Some methods have a second language model."""
    return [module for module in model.modules() if isinstance(module, PackedBackbone)]
