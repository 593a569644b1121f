"""The names that `import pmps` gives."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from pmps import evaluate
from pmps.analysis import probes
from pmps.data import sources
from pmps.data.columns import Columns
from pmps.data.problems import Problem, clean_text
from pmps.data.scoring import final_answer, is_right_answer
from pmps.engine.reasoner import LatentReasoner, Reasoner
from pmps.errors import UserError
from pmps.hub import offline_unless_reachable
from pmps.run import checkpoint
from pmps.run.models import load_model

CHANGEABLE = ("latents", "compression", "device", "precision", "max_answer_tokens", "max_chain_tokens", "model")


class Run:
    """A trained model, ready for questions."""

    def __init__(self, model: Reasoner) -> None:
        self.model = model

    def ask(self, question: str) -> str:
        """The answer alone, such as "18"."""
        return self.answer([question])[0]

    def answer(self, questions: Sequence[str]) -> list[str]:
        answers = evaluate.generate(self.model, self._checked(questions))
        return [final_answer(answer.text) for answer in answers if answer is not None]

    def latents(self, questions: Sequence[str]) -> Tensor:
        """The states h_1 .. h_Nl: (questions, Nl, D), on the CPU."""
        if not isinstance(self.model, LatentReasoner) or not self.model.latents:
            raise UserError("this run's method does not think in a fixed number of latents")
        if not questions:
            raise UserError("give at least one question")
        return probes.collect(self.model, self.model.backbone.text.questions(self._checked(questions)))[0].cpu()

    def _checked(self, questions: Sequence[str]) -> list[str]:
        if isinstance(questions, str):
            raise UserError("give a list of questions, or use `ask` for a single one")
        texts = [clean_text(question) for question in questions]
        for number, ids in enumerate(self.model.backbone.text.questions(texts)):
            if not texts[number] or len(ids) > self.model.room:
                raise UserError(f"question {number} is empty or longer than {self.model.room} tokens")
        return texts


def load(folder_or_hub_id: str | Path, **changes: Any) -> Run:
    """Open a run. The keywords override what may change at inference, such as latents=4 or device="cpu"."""
    if unknown := sorted(set(changes) - set(CHANGEABLE)):
        raise UserError(f"{', '.join(unknown)} cannot change after training; these can: {', '.join(CHANGEABLE)}")
    if "model" in changes:
        changes["model"] = str(changes["model"])
    name = str(folder_or_hub_id)
    on_the_hub = not Path(name).exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    return Run(load_model(download_run(name) if on_the_hub else Path(name), **changes))


def download_run(repository: str) -> Path:
    import huggingface_hub

    needed = ["config.json", checkpoint.WEIGHTS, checkpoint.ADAPTER]
    with offline_unless_reachable(repository, huggingface_hub.constants) as obstacle:
        try:
            return Path(
                huggingface_hub.snapshot_download(repository, allow_patterns=needed, local_files_only=bool(obstacle))
            )
        except (OSError, ValueError) as error:
            cause = obstacle or str(error).splitlines()[0]
            raise UserError(f"{repository} is neither a folder nor a run on the Hugging Face Hub ({cause})") from error


def read(
    name_or_file: str | Path,
    split: str = "train",
    question_column: str = "",
    steps_column: str = "",
    answer_column: str = "",
) -> list[Problem]:
    """The problems of a named set's `split`, or of a whole file."""
    splits = {"train": "train", "valid": "valid", "validation": "valid", "test": "test"}
    if split not in splits:
        raise UserError(f"split must be train, valid or test, not {split!r}")
    name, columns = str(name_or_file), Columns(question_column, steps_column, answer_column)
    if name in sources.HUB and splits[split] == "valid" and "valid" not in sources.HUB[name].splits:
        raise UserError(f"{name} has no validation split")
    tally = sources.Tally() if split == "train" else None  # as in train.py, a named set's broken rows are left out
    problems = sources.load(name, splits[split], columns, tally)
    columns.check()
    return problems


def is_correct(answer: str, problem: Problem) -> bool:
    """Whether `answer`, such as "18" or "The answer is: 18", is right."""
    return is_right_answer(final_answer(answer) or answer.strip(), problem)
