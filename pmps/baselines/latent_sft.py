"""Latent-SFT (Deng et al., arXiv 2510.15522).

PMPS's latents are free vectors, trained through the loop that makes them. Here a latent is a
mixture of ten token embeddings, and its target is fixed beforehand by an autoencoder:

    encoder:    question <think> G_1 [C] G_2 [C] .. G_n [C]     the state at the i-th [C] gives z_i
    decoder:    question <think> z_1 G_2 z_2 .. G_n z_n </think> answer
    generator:  question <think> z_1 .. z_n </think> answer

G_i are segments of --compression tokens. Three stages train the encoder, the decoder and
both, an eighth of the steps each; the rest teaches the decoder to generate the latents itself.
Our choice: the generator keeps training the decoder's LoRA rather than merging it and adding
another, and [C] is a trained vector, so the encoder's embedding table needs no LoRA.
"""

from array import array

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pmps.data.batches import Data, MicroBatch
from pmps.data.tokens import Example, Ids
from pmps.engine.backbone import PackedBackbone
from pmps.engine.decoding import Answer, as_answer, decode_after_prompt, unroll
from pmps.engine.reasoner import Reasoner, Stage
from pmps.errors import UserError
from pmps.model import Terms, pad
from pmps.run.checkpoint import trained

TOP = 10
LATENT = array("i", [-1])  # stands for a vector among token ids

Mixture = tuple[Tensor, Tensor]  # token ids and their weights, each (latents, 10)


class LatentSFT(Reasoner):
    def __init__(
        self, backbone: PackedBackbone, encoder: PackedBackbone, latents: int, compression: int, lr: float
    ) -> None:
        super().__init__()
        self.backbone, self.encoder, self.latents, self.compression = backbone, encoder, latents, compression
        self.stage, self.lr = "generator", lr
        self.compress = encoder.new_embedding()  # [C]
        self.open, self.close = backbone.text.ids("<think>"), backbone.text.ids("</think>")
        self.targets: dict[int, Mixture] = {}  # by training row, on the host

    def length(self, example: Example) -> int:
        """The encoder reads a [C] after every segment. `room` has already set `latents` positions aside."""
        marks = -(-len(example.solution) // self.compression)
        return super().length(example) + max(0, marks - self.latents)

    def stages(self, examples: list[Example]) -> list[Stage]:
        slower = {"lr": self.lr / 3}  # the autoencoder learns at 1e-4 where the generator has 3e-4
        return [*(Stage(name, 1, slower) for name in ("encoder", "decoder", "both")), Stage("generator", 5)]

    def enter(self, stage: str) -> None:
        self.stage = stage
        for name, parameter in trained(self).items():
            encodes = not name.startswith("backbone.")
            parameter.requires_grad_(stage == "both" or encodes == (stage == "encoder"))

    def stage_data(self, data: Data, seed: int) -> Data:
        if self.stage != "generator":
            return data._replace(valid=[])  # it cannot answer yet
        self.eval()
        with torch.no_grad(), self.backbone.autocast():
            for start in range(0, len(data.train), 64):
                examples = data.train[start : start + 64]
                ids, weights = (x.cpu().split([len(self.segments(e)) for e in examples]) for x in self.encode(examples))
                self.targets |= {e.row: pair for e, pair in zip(examples, zip(ids, weights, strict=True), strict=True)}
        return data

    def segments(self, example: Example) -> list[Ids]:
        rate = self.compression
        return [example.solution[i : i + rate] for i in range(0, len(example.solution), rate)]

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
        sees = ~marks[:, None].expand(-1, marks.shape[1], -1)  # (B, L, L): nothing sees an earlier [C]
        states = self.encoder.read(inputs, mask, sees=sees).levels[-1]
        return self.mixture(self.backbone.logits(self.encoder.pick(states, marks)))

    def read(self, ids: Tensor, mask: Tensor, latents: Tensor, **layout: Tensor) -> Tensor:
        """The decoder's states over `ids` (B, L), with `latents` in the places marked LATENT."""
        inputs = self.backbone.place(latents, ids < 0, into=self.backbone.embed(ids.clamp(min=0)))
        return self.backbone.read(inputs, mask, None, None, **layout).levels[-1]

    def text_loss(self, states: Tensor, ids: Tensor, mask: Tensor, batch: MicroBatch) -> Tensor:
        """The summed cross-entropy of every token after <think>."""
        start = torch.tensor([len(e.question) + len(self.open) for e in batch.examples])
        scored = mask & (ids >= 0) & (torch.arange(ids.shape[1]) >= start[:, None])
        return self.backbone.score(states[:, :-1], ids[:, 1:], scored[:, 1:]).sum()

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
        (ids, mask), offset = pad(rows), pad(sides)[0]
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

    def loss(self, batch: MicroBatch) -> Terms:
        backbone, examples = self.backbone, batch.examples
        if self.stage != "generator":
            ids, mask, layout = self.decoder_layout(examples)
            states = self.read(ids, mask, self.blend(*self.encode(examples)), **layout)
            count = batch.count(lambda e: len(e.solution[self.compression :]) + len(self.close) + len(e.answer))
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

    def answer(self, questions: list[Ids]) -> list[Answer]:
        if self.stage != "generator":
            raise UserError(
                f"latent-sft is still in its {self.stage!r} stage, and only its last stage learns to answer"
            )
        backbone = self.backbone

        def step(states: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            ids, weights = self.mixture(backbone.logits(states))
            return self.blend(ids, weights), ids[:, 0].cpu() != self.close[0]

        opened = backbone.read_prompts([question + self.open for question in questions])
        past, counts, capped = unroll(backbone, opened, step, self.latents)
        close = backbone.embed(torch.tensor([list(self.close)] * len(questions)))
        written = decode_after_prompt(backbone, close, past, self.max_answer_tokens)
        return [as_answer(backbone, *row) for row in zip(written, counts.tolist(), capped.tolist(), strict=True)]
