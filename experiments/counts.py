"""Count what decides a GPU's speed, on any machine: operations per update, and how well fixed shapes fit.

    python experiments/counts.py                   # operations and memory, by model and size of card
    python experiments/counts.py --data FILE ...   # the shapes that --compile chooses for these rows

Operations are counted on the CPU, along the code's path for CUDA, in models of full depth but a small width.
Memory is an estimate: the weights, the optimiser, and what one and two layers of full width save for backward.
"""

import contextlib
import itertools
import math
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from experiments.stand_ins import random_problems, word_tokenizer
from pmps import train
from pmps.data import sources
from pmps.data.batches import Batches, MicroBatch
from pmps.data.tokens import Text, tokenize
from pmps.engine import loading
from pmps.engine.replay import SAMPLE, choose_shapes, shape_of
from pmps.errors import one_line_errors
from pmps.flags import Parser
from pmps.run.models import build_model
from pmps.settings import make_settings

# preset: family, layers, width, heads, key heads, width of the MLP, vocabulary
MODELS = {
    "gpt2": ("gpt2", 12, 768, 12, 12, 3072, 50_257),
    "qwen2.5-0.5b": ("qwen2", 24, 896, 14, 2, 4864, 151_936),
    "llama-3.2-1b": ("llama", 16, 2048, 32, 8, 8192, 128_256),
}
CARDS = (16, 24, 40, 80)  # GB


@contextlib.contextmanager
def as_on_cuda() -> Iterator[None]:
    """Take the branches for CUDA, where dropout and attention with dropout are one kernel each."""
    attention = F.scaled_dot_product_attention
    with (
        mock.patch.multiple(torch.Tensor, is_cuda=True, is_cpu=False, create=True),
        mock.patch.object(F, "dropout", lambda x, p: torch.native_dropout(x, p, True)[0]),
        mock.patch.object(F, "scaled_dot_product_attention", lambda *a, **k: attention(*a[:4], **k)),
    ):
        yield


class Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.all, self.kernels = 0, Counter[str]()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.all += 1
        self.kernels[operation.__name__] += not operation.is_view and "unsafe_view" not in operation.__name__
        return operation(*args, **kwargs or {})


def small_run(name: str, layers: int, narrow: bool, **flags: Any) -> tuple[train.Step, MicroBatch]:
    family, _, width, heads, key_heads, inner, _ = MODELS[name]
    shape = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    shape |= {"hidden_size": 2 * heads if narrow else width, "intermediate_size": 8 if narrow else inner}
    config = transformers.AutoConfig.for_model(family, vocab_size=64, bos_token_id=0, eos_token_id=0, **shape)
    stand_in = transformers.AutoModelForCausalLM.from_config(config), word_tokenizer(64)
    settings = make_settings(model=name, device="cpu", precision="bfloat16", lora_rank=2 if narrow else 128, **flags)
    with mock.patch.object(loading, "load_pretrained", lambda _: stand_in):
        model = build_model(settings).train()
    examples = tokenize(random_problems(settings.batch_size), model.backbone.text)
    return train.Step(model, settings), MicroBatch(examples, examples, settings.group_size)


def gigabytes(name: str, layers: int) -> tuple[float, float]:
    """What a model of full width holds throughout, and what 32 rows save for backward."""
    update, batch = small_run(name, layers, narrow=False, batch_size=32)
    parameters = list(update.model.parameters())
    weights, saved = {p.untyped_storage().data_ptr() for p in parameters}, {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with as_on_cuda(), update.model.backbone.autocast(), torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        kept = update.model.loss(batch)
    del kept
    fixed = sum(p.nbytes * (4 if p.requires_grad else 1) for p in parameters)  # with a gradient and two moments
    return fixed / 1e9, sum(size for pointer, size in saved.items() if pointer not in weights) / 1e9


def print_operations() -> None:
    print("| model | card, GB | micro-batch | operations per update | of which are not views |\n|---|---|---|---|---|")
    for name, (_, layers, width, *_, vocabulary) in MODELS.items():
        one, two = gigabytes(name, 1), gigabytes(name, 2)
        fixed, per_group = (a + (b - a) * (layers - 1) for a, b in zip(one, two, strict=True))
        fixed += 2 * 2 * vocabulary * width / 1e9 + 1.5  # the embeddings, the output matrix, and one piece of logits
        groups = make_settings(model=name).batch_size // 32
        sizes = sorted({32 * math.ceil(groups / passes) for passes in range(1, groups + 1)})
        fits = {card: max(n for n in sizes if n == 32 or fixed + per_group * n / 32 < 0.8 * card) for card in CARDS}
        for size, cards in itertools.groupby(CARDS, key=fits.__getitem__):
            update, batch = small_run(name, layers, narrow=True, batch_size=size, micro_batch_size=size)
            with as_on_cuda(), Operations() as counted:
                update.gradients.compute(batch)
            passes = math.ceil(32 * groups / size)
            totals = f"{round(passes * counted.all, -2):,} | {round(passes * counted.kernels.total(), -2):,}"
            print(f"| {name} | {', '.join(map(str, cards))} | {size} | {totals} |", flush=True)


def print_shapes(files: list[str]) -> None:
    problems = [problem for file in files for problem in sources.load(file, "train", tally=sources.Tally())]
    examples = tokenize(problems, Text(transformers.AutoTokenizer.from_pretrained(make_settings().model)))
    for size in (256, 128, 32):
        full = (batch for batch in Batches(examples, size, 32, 0, 10**6).after(0) if len(batch.examples) == size)
        shapes = choose_shapes(full)
        real = padded = covered = 0
        for batch in itertools.islice(full, 2 * SAMPLE):  # later batches than those that the shapes were chosen on
            needed = shape_of(batch.examples)
            shape = next((shape for shape in shapes if shape.holds(needed)), None)
            covered += shape is not None
            real, padded = real + sum(needed.tokens) + 6 * size, padded + sum((shape or needed).tokens) + 6 * size
        share, extra = covered / (2 * SAMPLE), padded / real - 1
        print(f"micro-batch {size}: {len(shapes)} shapes cover {share:.1%} of batches, for {extra:.1%} more tokens")


def main() -> None:
    parser = Parser(description="Count operations per update, or the cover of --compile's fixed shapes.")
    parser.add_argument("--data", nargs="+", metavar="NAME_OR_FILE", help="count the shapes for these rows instead")
    files = parser.parse_args().data
    with one_line_errors():
        print_shapes(files) if files else print_operations()


if __name__ == "__main__":
    main()
