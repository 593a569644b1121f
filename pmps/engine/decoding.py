"""Batched decoding from a cache, of tokens or of latents. A row that has finished is no longer read."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pmps.engine.backbone import PackedBackbone
from pmps.model import Output, Past

# From the last states (n, D) of the unfinished rows and their numbers (n,), to each one's next input (n, D)
# and whether it goes on to read it (n,).
Step = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
Chooser = Callable[[Tensor, Tensor], Tensor]  # from logits (n, vocabulary) and row numbers (n,) to tokens (n,)


class Answer(NamedTuple):
    text: str
    length: int  # as the paper counts it: the latents and every output token, fed ones and eos included
    hit_token_cap: bool = False  # it was cut off before its eos
    hit_latent_cap: bool = False  # a method that chooses its number of latents wanted more


def unroll(backbone: PackedBackbone, output: Output, step: Step, limit: int) -> tuple[Past, Tensor, Tensor]:
    """Continue after `output` for up to `limit` inputs per row.

    Returns the past, how many inputs each row read (B,), and which rows would have gone on (B,).
    """
    states, past = output.levels[-1][:, -1], output.past
    going = torch.ones(len(states), dtype=torch.bool)
    counts, cut_off = torch.zeros_like(going, dtype=torch.long), torch.zeros_like(going)
    while True:
        rows = going.nonzero()[:, 0]
        inputs, goes_on = step(states, rows)
        no_room = (counts[rows] == limit) | (past.mask[rows].sum(dim=1) >= backbone.max_length)
        cut_off[rows], going[rows] = goes_on & no_room, goes_on & ~no_room
        if not going.any():
            return past, counts, cut_off
        counts += going
        inputs = backbone.place(backbone.pick(inputs[None], going[rows][None]), going[:, None])  # (B, 1, D)
        levels, _, past = backbone.read(inputs, None if going.all() else going[:, None], past)
        states = backbone.pick(levels[-1], going[:, None])


def greedy(logits: Tensor, rows: Tensor) -> Tensor:
    return logits.argmax(dim=-1)


def decode(
    backbone: PackedBackbone, output: Output, limit: int, choose: Chooser | None = None, stops: int = 1
) -> list[list[int]]:
    """Write tokens until each row's `stops`-th eos, `limit` tokens, or the model's last position."""
    written: list[list[int]] = [[] for _ in output.past.mask]
    ends = torch.zeros(len(written), dtype=torch.long)

    def step(states: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        tokens = (choose or greedy)(backbone.logits(states), rows).cpu()
        for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):
            written[row].append(token)
        ends[rows] += tokens == backbone.text.eos
        return backbone.embed(tokens), ends[rows] < stops

    unroll(backbone, output, step, limit - 1)  # the last token is written but not read
    return written


def decode_after_prompt(
    backbone: PackedBackbone, inputs: Tensor, past: Past, limit: int, choose: Chooser | None = None
) -> list[list[int]]:
    """Read `inputs` (B, n, D) and "The answer is:" in one pass, then decode the rest.

    The prompt stops at the colon, since some tokenizers join the next space to a minus sign.
    """
    prompt = list(backbone.text.prompt)
    inputs = torch.cat([inputs, backbone.embed(torch.tensor([prompt] * len(inputs)))], dim=1)
    return [prompt + tokens for tokens in decode(backbone, backbone.read(inputs, past=past), limit, choose)]


def as_answer(backbone: PackedBackbone, ids: list[int], latents: int = 0, hit_latent_cap: bool = False) -> Answer:
    return Answer(backbone.text.decode(ids), latents + len(ids), ids[-1] != backbone.text.eos, hit_latent_cap)
