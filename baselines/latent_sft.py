"""Latent-SFT (Deng et al., arXiv 2510.15522).

PMPS's latents are free vectors, trained through the loop that makes them. Here a latent is a
mixture of ten token embeddings, and its target is fixed beforehand by an autoencoder:

    encoder:    question <think> G_1 [C] G_2 [C] .. G_n [C]     the state at the i-th [C] gives z_i
    decoder:    question <think> z_1 G_2 z_2 .. G_n z_n </think> answer
    generator:  question <think> z_1 .. z_n </think> answer

G_i are segments of --compression tokens. Three stages train the encoder, the decoder and
both, an eighth of the steps each; the rest teaches the decoder to generate the latents itself.
Ours: the generator keeps training the decoder's LoRA rather than merging it and adding another,
and [C] is a trained vector, so the encoder's embedding table needs no LoRA.
"""

import dataclasses
from array import array

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbone import Backbone
from baselines.stages import Stage, divide
from checkpoint import trained
from config import Settings
from data import Batch, Data, Example, Ids, Terms, pad
from decoding import Answer, answer_after
from hardware import autocast
from loading import load_backbone

ENCODER, DECODER, BOTH, GENERATOR = range(4)
TOP = 10
LATENT = array("i", [-1])  # stands for a vector among token ids

Mixture = tuple[Tensor, Tensor]  # token ids and their weights, each (latents, 10)


class LatentSFT(nn.Module):
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__()
        self.backbone, self.settings, self.level = backbone, settings, GENERATOR
        self.encoder = load_backbone(settings)
        self.compress = self.encoder.new_embedding()  # [C]
        self.open, self.close = backbone.text.ids("<think>"), backbone.text.ids("</think>")
        self.targets: dict[int, Mixture] = {}  # by training row, on the host

    def stages(self, data: Data) -> list[Stage]:
        plan = [("encoder", ENCODER, 1.0), ("decoder", DECODER, 1), ("both", BOTH, 1), ("generator", GENERATOR, 5)]
        return [  # the autoencoder learns at 1e-4 where the generator has 3e-4
            s if s.level == GENERATOR else s._replace(settings=dataclasses.replace(s.settings, lr=s.settings.lr / 3))
            for s in divide(data, self.settings, plan)
        ]

    def enter(self, stage: Stage, data: Data) -> Data:
        self.level = stage.level
        for name, parameter in trained(self).items():
            encodes = not name.startswith("backbone.")
            parameter.requires_grad_(stage.level == BOTH or encodes == (stage.level == ENCODER))
        if stage.level != GENERATOR:
            return data._replace(valid=[])  # it cannot answer yet
        self.eval()
        with torch.no_grad(), autocast(self.settings):
            for start in range(0, len(data.train), 64):
                examples = data.train[start : start + 64]
                ids, weights = (x.cpu().split([len(self.segments(e)) for e in examples]) for x in self.encode(examples))
                self.targets |= {e.row: pair for e, pair in zip(examples, zip(ids, weights, strict=True), strict=True)}
        return data

    def segments(self, example: Example) -> list[Ids]:
        rate = self.settings.compression
        return [example.chain[i : i + rate] for i in range(0, len(example.chain), rate)]

    def mixture(self, logits: Tensor) -> Mixture:
        top, ids = logits.topk(TOP)
        return ids, top.softmax(dim=-1)

    def blend(self, ids: Tensor, weights: Tensor) -> Tensor:
        """The latents (n, D) for a mixture. No gradient goes to the embedding table."""
        return (self.backbone.embed(ids).detach() * weights[..., None]).sum(dim=-2)

    def encode(self, examples: list[Example]) -> Mixture:
        """Every example's latents, one example after another."""
        ids, mask = pad([sum((g + LATENT for g in self.segments(e)), e.question + self.open) for e in examples])
        marks = ids < 0  # (B, L)
        inputs = torch.where(self.encoder.send(marks)[..., None], self.compress, self.encoder.embed(ids.clamp(min=0)))
        states = self.encoder(inputs, mask, sees=~marks[:, None]).states  # nothing sees an earlier [C]
        return self.mixture(self.backbone.logits(self.encoder.pick(states, marks)))

    def read(self, ids: Tensor, mask: Tensor, latents: Tensor, **layout: Tensor) -> Tensor:
        """The decoder's states over `ids` (B, L), with `latents` in the places marked LATENT."""
        inputs = self.backbone.place(latents, ids < 0, into=self.backbone.embed(ids.clamp(min=0)))
        return self.backbone(inputs, mask, **layout).states

    def text_loss(self, states: Tensor, ids: Tensor, mask: Tensor, batch: Batch) -> Tensor:
        """The summed cross-entropy of every token after <think>."""
        start = torch.tensor([len(e.question) + len(self.open) for e in batch.examples])
        scored = mask & (ids >= 0) & (torch.arange(ids.shape[1]) >= start[:, None])
        return self.backbone.cross_entropy(states[:, :-1], ids[:, 1:], scored[:, 1:]).sum()

    def decoder_layout(self, examples: list[Example]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Ids and mask (B, L) of the decoder's rows, with who sees whom and the positions."""
        rows, sides = [], []
        for e in examples:
            row = e.question + self.open
            side = array("i", [0] * len(row))  # 0 on the main line; 1, 2, .. along a segment
            segments = self.segments(e)
            for following in segments[1:] + [array("i")] * bool(segments):
                row += LATENT + following
                side.extend(range(len(following) + 1))
            rows.append(row + self.close + e.answer)
            sides.append(side + array("i", [0] * (len(self.close) + len(e.answer))))
        (ids, mask), offset = pad(rows), pad(sides).ids
        main = offset == 0  # (B, L)
        owner = main.cumsum(dim=1) - 1  # (B, L): a segment has the number of its latent
        # The main line sees only itself. A segment sees only its latent and itself, so the latent must carry it.
        sees = torch.where(main[:, :, None], main[:, None], owner[:, :, None] == owner[:, None])  # (B, L, L)
        return ids, mask, {"sees": sees, "positions": owner + offset}

    def perturbed(self, example: Example, seed: int) -> Tensor:
        """The stored weights under clipped Gumbel noise, drawn again where </think> would come out on top."""
        ids, weights = self.targets[example.row]
        generator, again = np.random.default_rng([seed, example.row]), np.ones(len(ids), dtype=bool)
        scores, noisy = weights.log().numpy(), np.empty(weights.shape)
        for _ in range(100):
            noisy[again] = scores[again] + generator.gumbel(size=(again.sum(), TOP)).clip(-1.5, 3)
            again = ids.numpy()[np.arange(len(ids)), noisy.argmax(axis=1)] == self.close[0]
            if not again.any():
                break
        return torch.from_numpy(noisy).softmax(dim=-1).to(weights.dtype)

    def loss(self, batch: Batch, progress: float) -> Terms:
        backbone, examples = self.backbone, batch.examples
        if self.level != GENERATOR:
            ids, mask, layout = self.decoder_layout(examples)
            states = self.read(ids, mask, self.blend(*self.encode(examples)), **layout)
            count = batch.count(lambda e: len(e.chain[self.settings.compression :]) + len(self.close) + len(e.answer))
            ce = self.text_loss(states, ids, mask, batch) / count
            return {"loss": ce, "ce": ce}

        # The noisy mixture is both the input and the target.
        tokens = backbone.send(torch.cat([self.targets[e.row][0] for e in examples]))  # (latents, 10)
        weights = backbone.send(torch.cat([self.perturbed(e, batch.seed) for e in examples]))  # (latents, 10)
        ids, mask = pad(
            [e.question + self.open + LATENT * len(self.segments(e)) + self.close + e.answer for e in examples]
        )
        states = self.read(ids, mask, self.blend(tokens, weights))
        ce = self.text_loss(states, ids, mask, batch) / batch.count(lambda e: len(self.close) + len(e.answer))

        before = ids[:, 1:] < 0  # (B, L - 1): the positions that predict a latent
        prediction = backbone.logits(backbone.pick(states[:, :-1], before)).log_softmax(dim=-1).gather(1, tokens)
        divergence = F.kl_div(prediction, weights, reduction="none").sum(dim=-1)  # (latents,)
        per_example = backbone.send(before.sum(dim=1, keepdim=True).expand_as(before)[before])
        kl = (divergence / per_example).sum() / len(batch.whole)
        return {"loss": ce + kl, "ce": ce, "kl": kl}

    @torch.no_grad()
    def generate(self, questions: list[str]) -> list[Answer]:
        backbone = self.backbone
        output = backbone(*backbone.embed_padded([q + self.open for q in backbone.text.questions(questions)]))
        states, cache = output.states[:, -1], output.cache
        going = torch.ones(len(questions), 1, dtype=torch.bool)
        counts = torch.zeros(len(questions), dtype=torch.long)
        for _ in range(self.settings.latents):
            ids, weights = self.mixture(backbone.logits(states))
            more = ids[:, 0] != self.close[0]
            going = going.masked_scatter(going, more.cpu())
            if not going.any():
                break
            counts += going[:, 0]
            output = backbone(backbone.place(self.blend(ids[more], weights[more]), going), going, cache)
            states, cache = backbone.pick(output.states, going), output.cache
        close = backbone.embed(torch.tensor(list(self.close)).expand(len(questions), -1))
        return answer_after(backbone, close, cache, self.settings, counts.tolist())
