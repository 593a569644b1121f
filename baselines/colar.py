"""CoLaR, compressed latent reasoning (Tan et al., arXiv 2505.16552).

PMPS lets a fixed number of latents find their own meaning. CoLaR prescribes it: a latent is
r neighbouring CoT tokens' embeddings merged into one, so their number follows the chain, and
training is one teacher-forced pass. A Gaussian head learns to predict the next one.

    question  Thinking speed: r  ###  e_1 .. e_n  ###  The answer is: 18 <eos>

r is drawn from 1 to 5 for each batch, and is --compression at inference (2 gives CoLaR-2).
Inference samples. The stages are explicit CoT (a fifth of the steps; ours), this supervised
loss, and then --rl-rounds of reinforcement learning, which is in colar_rl.py.
"""

import zlib
from array import array
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from backbone import Backbone
from baselines import colar_rl
from baselines.cot import cot_loss
from baselines.stages import Stage, divide
from config import Settings
from data import Batch, Data, Example, Ids, Terms, pad
from decoding import Answer, as_answers, decode_answers

EXPLICIT, SUPERVISED, REINFORCED = range(3)
MAX_RATE, TOP_P = 5, 0.9


class Sample(NamedTuple):
    latents: Tensor  # (n, D), in units of the embeddings' standard deviation
    tokens: list[int]  # the answer, prompt included


class CoLaR(nn.Module):
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__()
        self.backbone, self.settings, self.level = backbone, settings, SUPERVISED
        size, width = backbone.hidden_size, settings.head_size
        self.head = nn.Sequential(
            nn.Linear(size, width), nn.GELU(), nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, 2 * size)
        )
        self.unit = float(f"{backbone.embedding_std:.2g}")  # the head works in these units
        self.marker = backbone.text.ids("###")[:1]
        self.rollouts: list[colar_rl.Rollout] = []

    def stages(self, data: Data) -> list[Stage]:
        supervised = divide(data, self.settings, [("cot", EXPLICIT, 1), ("supervised", SUPERVISED, 4)])
        return supervised + [Stage("rl", REINFORCED, colar_rl.round_settings(self.settings))] * self.settings.rl_rounds

    def enter(self, stage: Stage, data: Data) -> Data:
        self.level = stage.level
        if stage.level == REINFORCED:
            self.rollouts = colar_rl.collect(self, data.train, stage.settings.seed)
            return data._replace(train=[rollout.example._replace(row=i) for i, rollout in enumerate(self.rollouts)])
        return data._replace(valid=[]) if stage.level == EXPLICIT else data

    def prompts(self, questions: list[Ids], rate: int) -> list[Ids]:
        speed = self.backbone.text.ids(f" Thinking speed: {rate}")
        return [question + speed for question in questions]

    def gaussian(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The next latent's mean and standard deviation, each (..., D)."""
        mean, log_std = self.head(states).to(states.dtype).chunk(2, dim=-1)
        return mean, log_std.exp()

    def runs(self, example: Example, rate: int) -> list[Ids]:
        """What follows the prompt, one run of tokens per position. Only the chain's runs are longer than 1."""
        chain = [example.chain[i : i + rate] for i in range(0, len(example.chain), rate)]
        return [self.marker, *chain, self.marker, *(array("i", [token]) for token in example.answer)]

    def loss(self, batch: Batch, progress: float) -> Terms:
        if self.level == EXPLICIT:
            return cot_loss(self.backbone, batch)
        if self.level == REINFORCED:
            return colar_rl.loss(self, batch)
        backbone, rate = self.backbone, 1 + batch.seed % MAX_RATE

        def merged(example: Example) -> int:
            return -(-len(example.chain) // rate)

        # A run's vector is its embeddings' sum over sqrt(length), which keeps their variance.
        # Its label is one of its tokens, at random.
        rows = [self.runs(example, rate) for example in batch.examples]
        ids, real = pad([run for row in rows for run in row])  # (runs, r)
        weight = backbone.send(real / real.sum(dim=1, keepdim=True).sqrt())  # (runs, r)
        draws = [
            np.random.default_rng([batch.seed, e.row]).random(len(row))
            for e, row in zip(batch.examples, rows, strict=True)
        ]
        picked = ids.gather(1, (torch.from_numpy(np.concatenate(draws)) * real.sum(dim=1)).long()[:, None])[:, 0]
        column = torch.arange(max(map(len, rows)))
        mask = column < torch.tensor(list(map(len, rows)))[:, None]  # (B, L)
        vectors = backbone.place((backbone.embed(ids) * weight[..., None]).sum(dim=1), mask)  # (B, L, D)
        labels = torch.zeros_like(mask, dtype=torch.long).masked_scatter(mask, picked)  # (B, L)

        prompt, prompt_mask = backbone.embed_padded(self.prompts([e.question for e in batch.examples], rate))
        output = backbone(torch.cat([prompt, vectors[:, :-1]], dim=1), torch.cat([prompt_mask, mask[:, 1:]], dim=1))
        states = output.states[:, -len(column) :]  # (B, L, D): each predicts the vector in its column
        ce = backbone.cross_entropy(states, labels, mask).sum() / batch.count(lambda e: merged(e) + 2 + len(e.answer))

        # The head predicts e_1 .. e_n and the closing marker.
        latent = (column >= 1) & (column <= torch.tensor([merged(e) + 1 for e in batch.examples])[:, None])  # (B, L)
        mean, std = self.gaussian(backbone.pick(states, latent))
        error = mean + std * torch.randn_like(std) - backbone.pick(vectors, latent).detach() / self.unit
        regression = error.square().mean(dim=-1).sum() / batch.count(lambda e: merged(e) + 1)
        return {"loss": ce + regression, "ce": ce, "latent": regression}

    @torch.no_grad()
    def sample(self, questions: list[Ids], seeds: list[int]) -> list[Sample]:
        """Each question draws from a generator of its own, so its batch does not matter."""
        backbone, s = self.backbone, self.settings
        generators = [np.random.default_rng([seed, zlib.crc32(q)]) for q, seed in zip(questions, seeds, strict=True)]

        def choose(logits: Tensor, rows: Tensor) -> Tensor:
            return nucleus(logits, [generators[row] for row in rows])

        inputs, mask = backbone.embed_padded([p + self.marker for p in self.prompts(questions, s.compression)])
        output = backbone(inputs, mask)
        going = torch.ones(len(questions), 1, dtype=torch.bool)
        states, cache = output.states[:, -1], output.cache
        latents: list[list[Tensor]] = [[] for _ in questions]
        for _ in range(s.latents):  # finished rows are masked, which costs the model nothing
            rows = going.nonzero()[:, 0]
            noise = np.stack([generators[row].standard_normal(backbone.hidden_size, np.float32) for row in rows])
            mean, std = self.gaussian(states)
            drawn = mean + std * backbone.send(torch.from_numpy(noise))  # (rows, D)
            for row, latent in zip(rows, drawn, strict=True):
                latents[row].append(latent)
            output = backbone(backbone.place(drawn * self.unit, going), going, cache)
            states, cache = backbone.pick(output.states, going), output.cache
            more = choose(backbone.logits(states), rows) != self.marker[0]  # any other token is thrown away
            states, going = states[more], going.masked_scatter(going, more.cpu())
            if not going.any():
                break
        marker = backbone.embed(torch.full((len(questions), 1), self.marker[0]))
        answers = decode_answers(backbone, marker, cache, s.max_answer_tokens, choose=choose)
        return [Sample(torch.stack(z), tokens) for z, tokens in zip(latents, answers, strict=True)]

    def generate(self, questions: list[str]) -> list[Answer]:
        samples = self.sample(self.backbone.text.questions(questions), [self.settings.seed] * len(questions))
        return as_answers(self.backbone, [s.tokens for s in samples], [len(s.latents) for s in samples])


def nucleus(logits: Tensor, generators: list[np.random.Generator]) -> Tensor:
    """Top-p sampling of one token per row of `logits` (rows, vocabulary), each with its own generator.

    Sorting the vocabulary is slow. So draw from all of it, and again if the token lies outside
    the nucleus, which happens at most one time in ten.
    """
    probabilities = logits.softmax(dim=-1)
    mass = probabilities.cumsum(dim=-1)
    uniform = torch.tensor([[generator.random()] for generator in generators], device=logits.device)
    tokens = torch.searchsorted(mass, (1 - uniform) * mass[:, -1:])  # (rows, 1)
    likelier = probabilities.where(probabilities > probabilities.gather(1, tokens), 0).sum(dim=-1)
    if outside := (likelier >= TOP_P).nonzero()[:, 0].tolist():
        tokens[outside, 0] = nucleus(logits[outside], [generators[row] for row in outside])
    return tokens[:, 0]
