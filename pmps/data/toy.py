"""The built-in task and the tiny model that learns it, for runs with no download.

A question is a chain of one to three operations, worked strictly left to right, modulo 5:

    question     toy        toy-equations                    answer
    3+4*3-2=     2 1 4      <<3+4=2>> <<2*3=1>> <<1-2=4>>    4

Each step needs the one before, and the model has two layers. That makes three steps at
once hard to learn, so it helps to think somewhere: in text, or in latents.
"""

import itertools
import operator
import random
from typing import Any

from pmps.data.problems import Problem
from pmps.model import ANSWER_PROMPT

MODULUS = 5
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def chains(length: int, equations: bool) -> list[Problem]:
    """Every question with `length` operations."""
    moves = list(itertools.product(OPERATIONS, range(MODULUS)))
    problems = []
    for first, chain in itertools.product(range(MODULUS), itertools.product(moves, repeat=length)):
        value, steps = first, []
        for sign, operand in chain:
            result = OPERATIONS[sign](value, operand) % MODULUS
            steps.append(f"<<{value}{sign}{operand}={result}>>" if equations else str(result))
            value = result
        question = str(first) + "".join(f"{sign}{operand}" for sign, operand in chain) + "="
        problems.append(Problem(question, tuple(steps), str(value)))
    return problems


def toy_split(split: str, equations: bool = False) -> list[Problem]:
    """A tenth of the three-step questions is for testing and 300 more for validation, whatever the seed."""
    longest = chains(3, equations)
    random.Random(0).shuffle(longest)
    tenth = len(longest) // 10
    if split != "train":
        return longest[:tenth] if split == "test" else longest[tenth : tenth + 300]
    # There are few short questions, so they are repeated until the three lengths are about equally common.
    train = longest[tenth + 300 :]
    short = [chains(length, equations) for length in (1, 2)]
    return train + [problem for kind in short for problem in kind * (len(train) // len(kind))]


def tiny_tokenizer() -> Any:
    """One token per byte, so it reads any text, and one for each fixed phrase of the methods."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    merges = [("Ġ", digit) for digit in "0123456789"]  # a digit takes the space before it, as in GPT-2
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([ANSWER_PROMPT, "<<", " <<", ">>", "###", "<think>", "</think>", " Thinking speed:"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")


def tiny_model() -> tuple[Any, Any]:
    """A two-layer GPT-2 with random weights and no dropout, and its tokenizer."""
    from transformers import GPT2Config, GPT2LMHeadModel

    tokenizer = tiny_tokenizer()
    shape: dict[str, Any] = {"n_layer": 2, "n_embd": 64, "n_head": 8, "n_positions": 1024, "initializer_range": 0.07}
    shape |= {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "activation_function": "gelu"}
    ids = {"bos_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
    lm = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), tie_word_embeddings=False, **ids, **shape))
    # GPT-2's own 0.02 suits a width of 768. At 64 it leaves tokens and positions hard to tell apart.
    for embedding in (lm.transformer.wte, lm.transformer.wpe):
        embedding.weight.data.normal_(std=0.2)
    return lm, tokenizer
