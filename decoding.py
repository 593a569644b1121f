"""Batched decoding from a cache. Finished rows leave the batch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attention import Cache
from backbone import Backbone, Output
from config import Settings

Chooser = Callable[[Tensor, Tensor], Tensor]  # (logits, the rows that they belong to) -> tokens


class Answer(NamedTuple):
    text: str
    length: int  # as the paper counts it: the latents and every output token, fed ones and eos included


def greedy(logits: Tensor, rows: Tensor) -> Tensor:
    return logits.argmax(dim=-1)


def decode(
    backbone: Backbone, output: Output, limit: int, choose: Chooser | None = None, stops: int = 1
) -> list[list[int]]:
    """Continue each row until its `stops`-th eos, `limit` tokens, or the model's last position."""
    states, cache = output.states[:, -1], output.cache
    written: list[list[int]] = [[] for _ in states]
    rows = torch.arange(len(states))
    ends = torch.zeros(len(states), dtype=torch.long)
    for step in range(1, limit + 1):
        tokens = (choose or greedy)(backbone.logits(states), rows).cpu()
        for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):
            written[row].append(token)
        ends[rows] += tokens == backbone.text.eos
        going = ((ends[rows] < stops) & (cache.mask.sum(dim=1) < backbone.max_length)).nonzero()[:, 0]
        if len(going) == 0 or step == limit:
            break
        if len(going) < len(rows):
            rows, tokens, cache = rows[going], tokens[going], cache.select(going)
        output = backbone(backbone.embed(tokens[:, None]), cache=cache)
        states, cache = output.states[:, 0], output.cache
    return written


def decode_answers(
    backbone: Backbone,
    inputs: Tensor,
    cache: Cache | None,
    limit: int,
    mask: Tensor | None = None,
    choose: Chooser | None = None,
) -> list[list[int]]:
    """Read `inputs` (B, n, D) and "The answer is:" in one pass, then decode the rest.

    The prompt stops at the colon, since some tokenizers join the next space to a minus sign.
    """
    prompt = list(backbone.text.prompt)
    inputs = torch.cat([inputs, backbone.embed(torch.tensor(prompt).expand(len(inputs), -1))], dim=1)
    if mask is not None:
        mask = torch.nn.functional.pad(mask, (0, len(prompt)), value=True)
    return [prompt + tokens for tokens in decode(backbone, backbone(inputs, mask, cache), limit, choose)]


def answer_after(
    backbone: Backbone,
    inputs: Tensor,
    cache: Cache | None,
    settings: Settings,
    latents: int | list[int] = 0,
    mask: Tensor | None = None,
) -> list[Answer]:
    """The greedy answers that follow `inputs`, for rows that have used so many `latents`."""
    return as_answers(backbone, decode_answers(backbone, inputs, cache, settings.max_answer_tokens, mask), latents)


def as_answers(backbone: Backbone, written: list[list[int]], latents: int | list[int] = 0) -> list[Answer]:
    counts = [latents] * len(written) if isinstance(latents, int) else latents
    return [Answer(backbone.text.decode(ids), count + len(ids)) for ids, count in zip(written, counts, strict=True)]
