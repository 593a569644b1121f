"""CoLaR's optional second stage: group relative policy optimisation (GRPO). PMPS has no such stage.

A round samples 8 rollouts for each of 512 questions, rewards the right ones, and makes one
pass over them with PPO's clipped loss. Each round is a stage for `fit`, with rollouts for
examples, so it saves and resumes like any other; the optimiser restarts with each.
"""

from array import array
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pmps.data.batches import MicroBatch
from pmps.data.scoring import is_correct
from pmps.data.tokens import Example, Ids
from pmps.model import Terms, pad

if TYPE_CHECKING:
    from pmps.baselines.colar import CoLaR

QUESTIONS, GROUP, CLIP, NORMALISER = 512, 8, 0.2, 32
SETTINGS = {"lr": 1e-6, "clip": 1.0, "batch_size": 8, "group_size": 1, "micro_batch_size": 8}  # of a round


class Rollout(NamedTuple):
    example: Example
    latents: Tensor  # (n, D)
    tokens: Ids  # the closing marker, then the answer
    reward: float
    advantage: float
    old: Tensor = torch.empty(0)  # each action's log-probability when it was drawn


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Each reward against the others for its question. (questions, GROUP) both."""
    return (rewards - rewards.mean(axis=1, keepdims=True)) / (rewards.std(axis=1, ddof=1, keepdims=True) + 1e-8)


@torch.no_grad()
def collect(model: "CoLaR", examples: list[Example], seed: int) -> list[Rollout]:
    chosen = np.random.default_rng(seed).permutation(len(examples))[:QUESTIONS]
    rollouts: list[Rollout] = []
    model.eval()
    for start in range(0, len(chosen), 8):
        repeated = [examples[i] for i in chosen[start : start + 8] for _ in range(GROUP)]
        with model.backbone.autocast():
            samples = model.sample([e.question for e in repeated], [seed + i for i in range(len(repeated))])
            pairs = list(zip(repeated, samples, strict=True))
            rewards = np.array([is_correct(model.backbone.text.decode(s.tokens), e.problem) for e, s in pairs], float)
            gains = advantages(rewards.reshape(-1, GROUP)).flatten()
            drawn = [
                Rollout(example, sample.latents, model.marker + array("i", sample.tokens), float(reward), float(gain))
                for (example, sample), reward, gain in zip(pairs, rewards, gains, strict=True)
            ]
            rollouts += [r._replace(old=old) for r, old in zip(drawn, log_probabilities(model, drawn), strict=True)]
    return rollouts


def log_probabilities(model: "CoLaR", rollouts: list[Rollout]) -> list[Tensor]:
    """Per rollout, one value for each latent (averaged over its dimensions) and then each token that it chose."""
    backbone = model.backbone
    prompts = model.prompts([r.example.question for r in rollouts], model.compression)
    latents = pad_sequence([r.latents for r in rollouts], batch_first=True)  # (B, N, D)
    counts = torch.tensor([len(r.latents) for r in rollouts])
    ids, real = pad([r.tokens for r in rollouts])  # (B, T)

    # One row holds the latents and then the tokens, with no gap between them.
    column = torch.arange(int((counts + real.sum(dim=1)).max()))
    is_latent = column < counts[:, None]  # (B, L)
    is_token = ~is_latent & (column < (counts + real.sum(dim=1))[:, None])  # (B, L)
    labels = torch.zeros_like(is_token, dtype=torch.long).masked_scatter(is_token, ids[real])
    actions = backbone.pick(latents, is_latent[:, : latents.shape[1]])
    inputs = backbone.place(actions * model.unit, is_latent, into=backbone.embed(labels))
    states = model.predictors([prompt + model.marker for prompt in prompts], inputs, is_latent | is_token)  # (B, L, D)

    mean, std = model.gaussian(backbone.pick(states, is_latent))
    normal = torch.distributions.Normal(mean, std, validate_args=False)
    after_marker = column - counts[:, None]
    chose = is_token & ((after_marker == 0) | (after_marker > len(backbone.text.prompt)))  # the prompt was fed
    of_latents = normal.log_prob(actions).mean(dim=-1).split(counts.tolist())
    of_tokens = backbone.pick(-backbone.score(states, labels, chose), chose).split(chose.sum(dim=1).tolist())
    return [torch.cat(pair) for pair in zip(of_latents, of_tokens, strict=True)]


def loss(model: "CoLaR", batch: MicroBatch) -> Terms:
    rollouts: list[Rollout] = [model.rollouts[example.row] for example in batch.examples]
    gains = []
    for rollout, new in zip(rollouts, log_probabilities(model, rollouts), strict=True):
        ratio = (new - rollout.old).exp()
        gains.append(torch.minimum(ratio * rollout.advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * rollout.advantage))
    count = len(batch.whole)
    reward = model.backbone.send(torch.tensor(sum(r.reward for r in rollouts) / count))
    return {"loss": -torch.cat(gains).sum() / NORMALISER / count, "reward": reward}
