"""Weights and checkpoints. Only trained tensors are stored, and only in safetensors, which holds no code."""

import copy
import json
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.amp import GradScaler

from pmps.engine.backbone import PackedBackbone
from pmps.engine.reasoner import Reasoner
from pmps.errors import UserError
from pmps.run.files import write_atomically

WEIGHTS = "weights.safetensors"  # written last, so it marks a finished run
ADAPTER = "adapter/adapter_model.safetensors"
CHECKPOINT = "checkpoint.safetensors"


def trained(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter but the pretrained weights under a LoRA."""
    adapted = tuple(f"{name}." for name, m in model.named_modules() if isinstance(m, PackedBackbone) and m.has_lora)
    return {name: p for name, p in model.named_parameters() if "lora_" in name or not name.startswith(adapted)}


def split_adapter(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The backbone's LoRA under the names that peft gives it on disk, and everything else."""
    adapter: dict[str, Tensor] = {}
    rest: dict[str, Tensor] = {}
    for name, parameter in trained(model).items():
        if name.startswith("backbone.lm.") and "lora_" in name:
            adapter[name.removeprefix("backbone.lm.").replace(".default.", ".")] = parameter
        else:
            rest[name] = parameter
    return adapter, rest


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    write_atomically(path, save({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, {"format": "pt"}))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is missing or damaged ({error}): restore it from a copy") from error


@torch.no_grad()
def copy_into(targets: dict[str, Tensor], tensors: dict[str, Tensor], path: Path) -> None:
    faults = [f"{name} is missing" for name in targets if name not in tensors]
    for name, tensor in tensors.items():
        if name not in targets:
            faults.append(f"{name} is not part of this model")
        elif tensor.shape != targets[name].shape:
            faults.append(f"{name} has shape {tuple(tensor.shape)}, not {tuple(targets[name].shape)}")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UserError(f"{path} does not fit the run's settings: {'; '.join(faults[:3])}{more}")
    for name, tensor in tensors.items():
        targets[name].copy_(tensor)


def is_finished(folder: Path) -> bool:
    return (folder / WEIGHTS).exists()


def save_weights(model: Reasoner, folder: Path) -> None:
    """The final weights, which replace the checkpoint."""
    adapter, rest = split_adapter(model)
    if adapter:
        config = copy.copy(model.backbone.lm.peft_config["default"])
        config.inference_mode = True
        text = json.dumps(config.to_dict(), indent=2, default=sorted)  # its only other type is a set
        write_atomically((folder / ADAPTER).with_name("adapter_config.json"), text)
        write_tensors(folder / ADAPTER, adapter)
    write_tensors(folder / WEIGHTS, rest)
    (folder / CHECKPOINT).unlink(missing_ok=True)


def load_weights(model: nn.Module, folder: Path) -> None:
    adapter, rest = split_adapter(model)
    copy_into(rest, read_tensors(folder / WEIGHTS), folder / WEIGHTS)
    if adapter:
        copy_into(adapter, read_tensors(folder / ADAPTER), folder / ADAPTER)


def remove_weights(folder: Path) -> None:
    (folder / WEIGHTS).unlink(missing_ok=True)
    shutil.rmtree((folder / ADAPTER).parent, ignore_errors=True)


def save_checkpoint(
    model: nn.Module, folder: Path, optimizer: torch.optim.Optimizer, scaler: GradScaler, step: int
) -> None:
    """One file, so that it is replaced whole. The schedules, the random state and the
    position in the data are functions of the seed and `step`, which therefore stands for them."""
    tensors = {"step": torch.tensor(step)}
    tensors |= {f"scaler/{key}": torch.tensor(value) for key, value in scaler.state_dict().items()}  # float16 only
    for name, parameter in trained(model).items():
        tensors[f"model/{name}"] = parameter
        tensors |= {f"optimizer/{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    write_tensors(folder / CHECKPOINT, tensors)


def load_checkpoint(
    model: nn.Module, folder: Path, optimizer: torch.optim.Optimizer | None = None, scaler: GradScaler | None = None
) -> int:
    """Restore the folder's checkpoint and return its step, or 0 if there is none."""
    path = folder / CHECKPOINT
    if not path.exists():
        return 0
    tensors, step = read_tensors(path), torch.tensor(0)
    targets: dict[str, Tensor] = {"step": step}
    scaling = {
        name.removeprefix("scaler/"): tensors.pop(name).item() for name in list(tensors) if name.startswith("scaler/")
    }
    if scaler and scaling:
        scaler.load_state_dict(scaling)
    if optimizer is None:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("optimizer/")}
    for name, parameter in trained(model).items():
        targets[f"model/{name}"] = parameter
        if optimizer and f"optimizer/{name}/step" in tensors:  # no state until a parameter's first gradient
            state = {"step": parameter.new_zeros(()), "exp_avg": torch.zeros_like(parameter)}
            optimizer.state[parameter] = state = state | {"exp_avg_sq": torch.zeros_like(parameter)}
            targets |= {f"optimizer/{name}/{key}": value for key, value in state.items()}
    copy_into(targets, tensors, path)
    return int(step)
