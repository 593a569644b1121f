"""The device, its precision, and how much fits on it."""

import os
import platform

import torch
from torch import Tensor

from config import Settings
from errors import UserError
from presets import nearest_preset


def choose_device(settings: Settings) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    name = next(name for name in available if available[name]) if settings.device == "auto" else settings.device
    if not available[name]:
        raise UserError(f"--device {name} is not available here: leave the flag out")
    return torch.device(name, int(os.environ.get("LOCAL_RANK", 0))) if name == "cuda" else torch.device(name)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def choose_precision(settings: Settings) -> torch.dtype:
    """bfloat16 only where the hardware has it: emulated, it can be a hundred times slower than float32."""
    if settings.precision != "auto":
        return getattr(torch, settings.precision)
    device = choose_device(settings)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def autocast(settings: Settings) -> torch.autocast:
    mixed = choose_precision(settings) == torch.bfloat16
    return torch.autocast(choose_device(settings).type, torch.bfloat16, enabled=mixed)


def choose_micro_batch(settings: Settings) -> int:
    """One group, or as many as a GPU's memory should hold. It never changes the loss."""
    if settings.micro_batch_size:
        return settings.micro_batch_size
    device = choose_device(settings)
    gigabytes = torch.cuda.get_device_properties(device).total_memory / 2**30 if device.type == "cuda" else 0
    preset = nearest_preset(settings.model)
    fits = int(max(gigabytes * preset.examples_per_gigabyte, preset.examples_anywhere))
    return min(settings.batch_size, max(1, fits // settings.group_size) * settings.group_size)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device. From pinned memory the host need not wait for the GPU's queue."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
