"""A model from settings, for training, or from a run's folder, for inference."""

from pathlib import Path
from typing import Any

import torch

from pmps.engine.backbone import backbones
from pmps.engine.hardware import choose_device, choose_precision
from pmps.engine.loading import Lora, load_backbone, set_precision
from pmps.engine.reasoner import Reasoner
from pmps.errors import UserError
from pmps.methods import METHODS
from pmps.run import checkpoint, folder
from pmps.settings import Settings


def assemble(settings: Settings) -> Reasoner:
    """The untrained model, on the CPU, where a seed gives the same weights whatever the device will be."""
    torch.manual_seed(settings.seed)
    method = METHODS[settings.method]
    lora = Lora(settings.lora_rank, settings.lora_alpha, settings.lora_dropout, settings.lora_all_linear)
    language_models = [load_backbone(settings.model, lora)]
    if method.second_model:
        language_models.append(load_backbone(settings.model, lora if method.second_model == "alike" else Lora(0)))
    model = method.model(*language_models, **{name: getattr(settings, name) for name in method.takes})
    model.max_answer_tokens, model.max_chain_tokens = settings.max_answer_tokens, settings.max_chain_tokens
    return model


def build_model(settings: Settings) -> Reasoner:
    device = choose_device(settings.device)
    model = assemble(settings)
    set_precision(model, choose_precision(settings.precision, device))
    for backbone in backbones(model):
        backbone.recompute, backbone.fused = settings.recompute, settings.compile
    return model.to(device)


def load_model(run: Path, **changes: Any) -> Reasoner:
    """A run's model, ready to answer. The method and its settings come from the folder."""
    settings = folder.read_settings(run, **{"device": "auto"} | changes)
    device = choose_device(settings.device)
    model = assemble(settings)
    if stage := load_latest(model, run):
        model.enter(stage)
    # In float32 a question's answer does not depend on its batch. It is the default unless it would crowd a GPU.
    size = 4 * sum(parameter.numel() for parameter in model.parameters())
    crowded = device.type == "cuda" and size > torch.cuda.get_device_properties(device).total_memory / 2
    precision = choose_precision(changes.get("precision") or ("auto" if crowded else "float32"), device)
    set_precision(model, precision, training=False)
    return model.to(device).eval().requires_grad_(False)


def load_latest(model: Reasoner, run: Path) -> str:
    """Load the run's final weights, or else the last that it saved. Returns the stage that those are from, if any."""
    if checkpoint.is_finished(run):
        checkpoint.load_weights(model, run)
        return ""
    for place in [run, *reversed(folder.stage_folders(run))]:
        stage = "" if place == run else place.name.partition("-")[2]
        if checkpoint.is_finished(place):
            checkpoint.load_weights(model, place)
            print(f"{run} is unfinished: using its weights from the end of {place.name}")
            return stage
        if step := checkpoint.load_checkpoint(model, None, place):
            print(f"{run} is unfinished: using its checkpoint at step {step}" + (f" of {place.name}" if stage else ""))
            return stage
    raise UserError(f"{run} has no weights yet: train it with train.py --resume --out {run}")
