"""For timing without a network: GPT-2's shape with random weights, and rows as long as GSM8K-Aug's."""

import random
from pathlib import Path
from typing import Any

from pmps.data.problems import Problem


def word_tokenizer(vocabulary: int) -> Any:
    """One token for each number, and for each word of "The answer is:"."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [*map(str, range(vocabulary - 5)), "The", "answer", "is", ":", "<|endoftext|>"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=words[-1])


def save_random_gpt2(folder: Path) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config()
    word_tokenizer(config.vocab_size).save_pretrained(folder)
    GPT2LMHeadModel(config).save_pretrained(folder)


def random_problems(count: int) -> list[Problem]:
    """On average 56 tokens of question, 3.2 steps of 8 tokens, and 6 of answer, with the real rows' long tail."""
    rng = random.Random(0)

    def words(length: int) -> str:
        return " ".join(str(rng.randrange(50_000)) for _ in range(length))

    def problem() -> Problem:
        steps = rng.choices(range(1, 9), weights=[7, 29, 28, 18, 10, 5, 2, 1])[0]
        question = words(min(182, round(rng.lognormvariate(3.96, 0.37))))
        return Problem(question, tuple(words(rng.randint(6, 10)) for _ in range(steps)), words(1))

    return [problem() for _ in range(count)]
