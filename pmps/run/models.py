"""A model from settings, for training, or from a run's folder, for inference."""

from collections import Counter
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
from pmps.run.files import read_metrics, write_json, write_lines
from pmps.run.parallel import say
from pmps.run.stages import joined_metrics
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
    out = Path(settings.out)
    has_own = any(any(place.glob("*.safetensors")) for place in [out, *folder.stage_folders(out)])
    if settings.init_from and not (settings.resume and has_own):
        take_weights(model, settings)
    set_precision(model, choose_precision(settings.precision, device))
    for backbone in backbones(model):
        backbone.recompute, backbone.fused = settings.recompute, settings.compile
    return model.to(device)


def take_weights(model: Reasoner, settings: Settings) -> None:
    """--init-from: copy every trained tensor that has the same name and shape in both models, and say which."""
    run = Path(settings.init_from)
    saved = folder.read_settings(run, model=settings.model)
    source = assemble(saved)
    folder.check_base_model(run, source.backbone.fingerprint, settings.model)
    load_latest(source, run)
    theirs, ours = checkpoint.trained(source), checkpoint.trained(model)
    taken = [name for name in ours if name in theirs and theirs[name].shape == ours[name].shape]
    if any(name.startswith("backbone.") and name not in taken for name in theirs) or (
        saved.lora_rank and saved.lora_alpha != settings.lora_alpha
    ):
        raise UserError(f"the language model of {run} does not fit this run's: keep its --model and its --lora flags")
    checkpoint.copy_into({name: ours[name] for name in taken}, {name: theirs[name] for name in taken}, run)

    def by_part(names: list[str]) -> str:
        return ", ".join(f"{part} ({n})" for part, n in Counter(name.split(".")[0] for name in names).items()) or "none"

    say(f"Tensors taken from {run}: {by_part(taken)}")
    say(f"New tensors: {by_part([name for name in ours if name not in taken])}")
    say(f"Not used: {by_part([name for name in theirs if name not in taken])}")


def keep_weights(model: Reasoner, run: Path, stage: str, step: int) -> None:
    """--keep-every: the weights after the run's first `step` steps, saved as a finished run of their own."""
    kept = run / f"step-{step}"
    write_json(kept / "config.json", folder.read_config(run) | {"step": step, "stage": stage})
    write_lines(kept / "metrics.jsonl", joined_metrics(folder.stage_folders(run)) if stage else read_metrics(run))
    checkpoint.save_weights(model, kept)


def load_model(run: Path, **changes: Any) -> Reasoner:
    """A run's model, ready to answer. The method and its settings come from the folder."""
    counts = {name: changes.pop(name) for name in ("latents", "compression") if name in changes}
    settings = folder.read_settings(run, **{"device": "auto"} | changes)
    if "latents" in counts and not settings.latents:
        raise UserError(f"{run} was trained with --method {settings.method}, which has no latents")
    if "compression" in counts and settings.method != "colar":
        raise UserError(f"only colar can change its compression after training, and {run} is {settings.method}")
    if any(not isinstance(count, int) or count < 1 for count in counts.values()):
        raise UserError(f"latents and compression must be whole numbers of 1 or more, not {counts}")
    device = choose_device(settings.device)
    model = assemble(settings)  # with the trained number of latents, on which the number of prototypes depends
    folder.check_base_model(run, model.backbone.fingerprint, settings.model)
    if stage := load_latest(model, run):
        model.enter(stage)
    for name, count in counts.items():
        setattr(model, name, count)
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
        return folder.read_config(run).get("stage", "")
    for place in [run, *reversed(folder.stage_folders(run))]:
        stage = "" if place == run else place.name.partition("-")[2]
        if checkpoint.is_finished(place):
            checkpoint.load_weights(model, place)
            print(f"{run} is unfinished: using its weights from the end of {place.name}")
            return stage
        if step := checkpoint.load_checkpoint(model, place):
            print(f"{run} is unfinished: using its checkpoint at step {step}" + (f" of {place.name}" if stage else ""))
            return stage
    raise UserError(f"{run} has no weights yet: train it with train.py --resume --out {run}")
