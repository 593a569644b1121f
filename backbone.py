"""The language model as every method uses it: embed, run one cached pass, score targets."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from attention import Cache, plan
from data import Ids, Text, pad
from hardware import send


def widen(tensor: Tensor) -> Tensor:
    """To float32, unless it is already wider."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Output(NamedTuple):
    states: Tensor  # last-layer states of the tokens just read, (B, L, D); zeros at padding
    cache: Cache
    levels: Tensor = torch.empty(0)  # every level's state at the anchors, (levels, B, D), if any were asked for


class Backbone(nn.Module):
    """A transformers causal model, with or without peft's LoRA. `loading.load_backbone` makes one."""

    def __init__(self, lm: Any, text: Text, recompute: bool = False) -> None:
        super().__init__()
        self.lm, self.text, self.recompute = lm, text, recompute
        self.hidden_size: int = lm.get_input_embeddings().embedding_dim
        self.embedding_std = float(lm.get_input_embeddings().weight.detach()[:20_000].float().std())
        # We ignore sliding windows, which is exact as long as no sequence outgrows one.
        limits = (getattr(lm.config, name, None) for name in ("max_position_embeddings", "sliding_window"))
        self.max_length: int = min(filter(None, limits), default=2048)
        self.head: nn.Module | None = None  # see loading.CentredHead

    @property
    def table(self) -> Tensor:
        """The input embeddings, (vocabulary, D)."""
        return self.lm.get_input_embeddings().weight

    @property
    def has_lora(self) -> bool:
        return hasattr(self.lm, "get_base_model")

    def send(self, tensor: Tensor) -> Tensor:
        return send(tensor, self.table.device)

    def new_embedding(self) -> nn.Parameter:
        """A trainable vector, (D,), of about the size of a token's."""
        return nn.Parameter(torch.randn(self.hidden_size) * self.embedding_std)

    def embed(self, ids: Tensor) -> Tensor:
        """(...) to (..., D). The residual stream is float32 even when the matrices are bfloat16."""
        return widen(self.lm.get_input_embeddings()(self.send(ids)))

    def forward(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        cache: Cache | None = None,
        anchors: Tensor | None = None,
        sees: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Output:
        """Read the vectors `inputs` (B, L, D) after whatever `cache` holds.

        `mask` (B, L) marks the real ones, which may sit anywhere. `anchors` (B,) asks for
        every level's state at one column per row. `sees` (B, L, all columns) narrows causal
        attention and `positions` (B, L) overrides the count of real tokens. All are on the host.
        """
        inputs = widen(inputs)
        rows, length = inputs.shape[:2]
        mask = torch.ones(rows, length, dtype=torch.bool) if mask is None else mask
        layout, whole = plan(mask, cache, sees, inputs)
        if positions is None:  # padding takes no position, so no answer depends on its batch
            positions = whole.cumsum(dim=1)[:, -length:] - 1
        body = (self.lm.get_base_model() if self.has_lora else self.lm).base_model
        result = body(
            inputs_embeds=layout.pack(inputs),
            position_ids=self.send(positions[mask][None]),
            output_hidden_states=anchors is not None,
            use_cache=False,
            layout=layout,
        )
        output = Output(layout.unpack(result.last_hidden_state), Cache(list(layout.present.values()), whole))
        if anchors is None:
            return output
        packed = self.send(mask.flatten().cumsum(dim=0)[torch.arange(rows) * length + anchors] - 1)  # (B,)
        return output._replace(levels=torch.cat([level.index_select(1, packed) for level in result.hidden_states]))

    def read(self, questions: Sequence[Ids], then: Tensor) -> tuple[Output, Output]:
        """Read each question and then the vector `then` (D,), in one pass.

        Returns what two passes would have: the last state (B, 1, D) and the cache after the
        question alone, and the same after `then`.
        """
        inputs, mask = self.embed_padded(questions)
        inputs = torch.cat([inputs, then.expand(len(inputs), 1, -1)], dim=1)
        states, cache, _ = self(inputs, F.pad(mask, (0, 1), value=True))
        last = states[:, -2:].clone()  # lets go of the other columns
        return Output(last[:, :1], cache.hide_last()), Output(last[:, 1:], cache)

    def predict(
        self,
        targets: Sequence[Ids],
        after: Tensor | Output,
        cache: Cache | None = None,
        mask: Tensor | None = None,
        anchors: list[int] | None = None,
    ) -> tuple[Tensor, Output]:
        """Teacher forcing: the summed cross-entropy of `targets`, and the pass that read them.

        The targets follow `after`: either an earlier pass, or vectors (B, n, D) that this pass
        reads first, on top of `cache`, left-padded as `mask` says. The output's states cover the
        n vectors, then the targets but the last. `anchors` are indices into the targets.
        """
        ids, real = pad(targets)  # (B, T)
        inputs, fed = self.embed(ids[:, :-1]), real[:, 1:]  # the last target is never an input
        start = 0
        if isinstance(after, Output):
            cache = after.cache
        else:
            start = after.shape[1]
            inputs = torch.cat([after, inputs], dim=1)
            fed = F.pad(fed, (start, 0), value=True) if mask is None else torch.cat([mask, fed], dim=1)
        output = self(inputs, fed, cache, None if anchors is None else start + torch.tensor(anchors))
        states = torch.cat([after.states, output.states], dim=1) if isinstance(after, Output) else output.states
        return self.cross_entropy(states[:, -ids.shape[1] :], ids, real).sum(), output

    def logits(self, states: Tensor) -> Tensor:
        """(..., D) to (..., vocabulary), up to a constant per row and some impossible tokens at the end."""
        return widen((self.head or self.lm.get_output_embeddings())(states))

    def pick(self, values: Tensor, mask: Tensor) -> Tensor:
        """values[mask] for a mask (B, L) on the host, without waiting for the device."""
        return values.flatten(0, 1).index_select(0, self.send(mask.flatten().nonzero()[:, 0]))

    def place(self, values: Tensor, mask: Tensor, into: Tensor | None = None) -> Tensor:
        """The reverse of `pick`: a copy of `into` (B, L, D), or of zeros, with `values` where `mask` is set."""
        flat = values.new_zeros(mask.numel(), values.shape[-1]) if into is None else into.flatten(0, 1)
        index = self.send(mask.flatten().nonzero()[:, 0])
        return flat.index_copy(0, index, values.to(flat.dtype)).unflatten(0, mask.shape)

    def embed_padded(self, rows: Sequence[Ids]) -> tuple[Tensor, Tensor]:
        """Token rows as vectors (B, L, D) that end in one column, and their mask."""
        ids, mask = pad(rows, left=True)
        return self.embed(ids), mask

    def cross_entropy(self, states: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """-log p(target | state) wherever `mask` (B, L) is set, as one vector. No other logits are computed."""

        def losses(states: Tensor, targets: Tensor) -> Tensor:
            return F.cross_entropy(self.logits(states), targets, reduction="none")

        states, targets = self.pick(states, mask), self.send(targets[mask])
        # Logits are the largest tensors of a step. A CPU is much faster on pieces that its allocator can reuse.
        size = max(1, (6_000_000 if states.is_cpu else 128_000_000) // len(self.table))
        run = functools.partial(checkpoint, losses, use_reentrant=False) if self.recompute else losses
        return torch.cat([run(*piece) for piece in zip(states.split(size), targets.split(size), strict=True)])
