"""Every --method. A method is an nn.Module with `loss(batch, progress)` and `generate(questions)`."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from backbone import Backbone
from baselines.coconut import Coconut
from baselines.colar import CoLaR
from baselines.cot import CoT, NoCoT
from baselines.icot import ICoT
from baselines.latent_sft import LatentSFT
from baselines.pccot import PCCoT
from baselines.sim_cot import SimCoT
from baselines.stages import Fit, train_in_stages
from config import Settings
from data import Data
from errors import UserError
from hardware import choose_device
from loading import load_backbone
from model import PMPS
from problems import Problem


def train_once(fit: Fit, model: Any, data: Data, settings: Settings, out: Path) -> None:
    fit(model, data, settings, out)


class Method(NamedTuple):
    build: Callable[[Backbone, Settings], Any]
    train: Callable[[Fit, Any, Data, Settings, Path], None] = train_once
    needs_steps: bool = False

    def select(self, problems: list[Problem], settings: Settings, skipped: Counter[str]) -> list[Problem]:
        """The problems that this method can train on. A few unusable ones are counted; most is an error."""
        if not self.needs_steps:
            return problems
        if 2 * sum(bool(problem.steps) and not problem.prose for problem in problems) < len(problems):
            raise UserError(
                f"--method {settings.method} needs step boundaries, and most rows of --data have none: give the "
                "steps as a list, as lines or as <<equations>>, or use pmps, codi or another method that takes prose"
            )
        skipped.update("prose without step boundaries" for problem in problems if problem.prose)
        return [problem for problem in problems if not problem.prose]


METHODS = {
    "pmps": Method(PMPS),
    "codi": Method(PMPS),  # with λ = 0
    "cot": Method(CoT),
    "no-cot": Method(NoCoT),
    "sim-cot": Method(SimCoT, needs_steps=True),
    "coconut": Method(Coconut, train_in_stages, needs_steps=True),
    "icot": Method(ICoT, train_in_stages),
    "colar": Method(CoLaR, train_in_stages),
    "latent-sft": Method(LatentSFT, train_in_stages),
    "pccot": Method(PCCoT),
}


def build_model(settings: Settings) -> Any:
    torch.manual_seed(settings.seed)
    return METHODS[settings.method].build(load_backbone(settings), settings).to(choose_device(settings))
