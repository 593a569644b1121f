"""CoLaR, compressed latent reasoning (Tan et al., arXiv 2505.16552).

PMPS lets a fixed number of latents find their own meaning. CoLaR prescribes it: a latent is
r neighbouring CoT tokens' embeddings merged into one, so their number follows the chain, and
training is one teacher-forced pass. A Gaussian head learns to predict the next one.

    question  Thinking speed: r  ###  e_1 .. e_n  ###  The answer is: 18 <eos>

r is drawn from 1 to 5 for each batch, and is --compression at inference (2 gives CoLaR-2).
Inference samples. The stages are explicit CoT (a fifth of the steps, our choice), this supervised
loss, and then --rl-rounds of reinforcement learning, which is in colar_rl.py.
"""

import zlib
from array import array
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pmps.baselines import colar_rl
from pmps.baselines.cot import cot_loss
from pmps.data.batches import Data, MicroBatch
from pmps.data.tokens import Example, Ids
from pmps.engine.backbone import PackedBackbone
from pmps.engine.decoding import Answer, as_answer, decode_after_prompt, unroll
from pmps.engine.reasoner import Reasoner, Stage
from pmps.model import Terms, pad

MAX_RATE, TOP_P = 5, 0.9


class Sample(NamedTuple):
    latents: Tensor  # (n, D), in units of the embeddings' standard deviation
    tokens: list[int]  # the answer, prompt included
    hit_latent_cap: bool


class CoLaR(Reasoner):
    def __init__(
        self, backbone: PackedBackbone, latents: int, compression: int, head_size: int, rl_rounds: int, seed: int
    ) -> None:
        super().__init__()
        self.backbone, self.latents, self.compression = backbone, latents, compression
        self.rl_rounds, self.seed, self.stage = rl_rounds, seed, "supervised"
        size, width = backbone.hidden_size, head_size
        self.head = nn.Sequential(
            nn.Linear(size, width), nn.GELU(), nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, 2 * size)
        )
        self.unit = float(f"{backbone.embedding_std:.2g}")  # the head works in these units
        self.marker = backbone.text.ids("###")[:1]
        self.rollouts: list[colar_rl.Rollout] = []

    def stages(self, examples: list[Example]) -> list[Stage]:
        return [Stage("cot", 1), Stage("supervised", 4), *[Stage("rl", 0, colar_rl.SETTINGS)] * self.rl_rounds]

    def enter(self, stage: str) -> None:
        self.stage = stage

    def stage_data(self, data: Data, seed: int) -> Data:
        if self.stage != "rl":
            return data
        self.rollouts = colar_rl.collect(self, data.train, seed)
        return data._replace(train=[rollout.example._replace(row=i) for i, rollout in enumerate(self.rollouts)])

    def prompts(self, questions: list[Ids], rate: int) -> list[Ids]:
        speed = self.backbone.text.ids(f" Thinking speed: {rate}")
        return [question + speed for question in questions]

    def predictors(self, prompts: list[Ids], vectors: Tensor, mask: Tensor) -> Tensor:
        """Read `vectors` (B, L, D) after the prompts. Each state returned, (B, L, D), predicts its column's vector."""
        ids, prompt_mask = pad(prompts, left=True)
        inputs = torch.cat([self.backbone.embed(ids), vectors[:, :-1]], dim=1)
        return self.backbone.read(inputs, torch.cat([prompt_mask, mask[:, 1:]], dim=1)).levels[-1][:, -mask.shape[1] :]

    def gaussian(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The next latent's mean and standard deviation, each (..., D)."""
        mean, log_std = self.head(states).to(states.dtype).chunk(2, dim=-1)
        return mean, log_std.exp()

    def runs(self, example: Example, rate: int) -> list[Ids]:
        """What follows the prompt, one run of tokens per position. Only the chain's runs are longer than 1."""
        chain = [example.solution[i : i + rate] for i in range(0, len(example.solution), rate)]
        return [self.marker, *chain, self.marker, *(array("i", [token]) for token in example.answer)]

    def loss(self, batch: MicroBatch) -> Terms:
        if self.stage == "cot":
            return cot_loss(self.backbone, batch)
        if self.stage == "rl":
            return colar_rl.loss(self, batch)
        backbone, rate = self.backbone, 1 + batch.seed % MAX_RATE

        def merged(example: Example) -> int:
            return -(-len(example.solution) // rate)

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

        states = self.predictors(self.prompts([e.question for e in batch.examples], rate), vectors, mask)
        ce = backbone.score(states, labels, mask).sum() / batch.count(lambda e: merged(e) + 2 + len(e.answer))

        # The head predicts e_1 .. e_n and the closing marker.
        latent = (column >= 1) & (column <= torch.tensor([merged(e) + 1 for e in batch.examples])[:, None])  # (B, L)
        mean, std = self.gaussian(backbone.pick(states, latent))
        error = mean + std * torch.randn_like(std) - backbone.pick(vectors, latent).detach() / self.unit
        regression = error.square().mean(dim=-1).sum() / batch.count(lambda e: merged(e) + 1)
        return {"loss": ce + regression, "ce": ce, "latent": regression}

    @torch.no_grad()
    def sample(self, questions: list[Ids], seeds: list[int]) -> list[Sample]:
        """Each question draws from a generator of its own, so its batch does not matter."""
        backbone = self.backbone
        generators = [np.random.default_rng([seed, zlib.crc32(q)]) for q, seed in zip(questions, seeds, strict=True)]

        def choose(logits: Tensor, rows: Tensor) -> Tensor:
            return nucleus(logits, [generators[row] for row in rows])

        latents: list[list[Tensor]] = [[] for _ in questions]

        def step(states: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            goes_on = torch.ones(len(rows), dtype=torch.bool)
            if latents[0]:  # after each latent a token is sampled, and thrown away unless it is the marker
                goes_on = choose(backbone.logits(states), rows).cpu() != self.marker[0]
            noise = np.zeros(states.shape, np.float32)
            for i, row in enumerate(rows.tolist()):
                if goes_on[i] and len(latents[row]) < self.latents:
                    noise[i] = generators[row].standard_normal(backbone.hidden_size, np.float32)
            mean, std = self.gaussian(states)
            drawn = mean + std * backbone.send(torch.from_numpy(noise))  # (rows, D)
            for row, latent in zip(rows.tolist(), drawn, strict=True):
                latents[row].append(latent)
            return drawn * self.unit, goes_on

        opened = backbone.read_prompts([prompt + self.marker for prompt in self.prompts(questions, self.compression)])
        past, counts, capped = unroll(backbone, opened, step, self.latents)
        marker = backbone.embed(torch.full((len(questions), 1), self.marker[0]))
        answers = decode_after_prompt(backbone, marker, past, self.max_answer_tokens, choose)
        return [Sample(torch.stack(z[: counts[i]]), answers[i], bool(capped[i])) for i, z in enumerate(latents)]

    def answer(self, questions: list[Ids]) -> list[Answer]:
        if self.stage == "cot":
            return self.write_freely(self.backbone.read_prompts(questions))
        samples = self.sample(questions, [self.seed] * len(questions))
        return [as_answer(self.backbone, s.tokens, len(s.latents), s.hit_latent_cap) for s in samples]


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
