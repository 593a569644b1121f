"""The device and its precision."""

import os
import platform

import torch
from torch import Tensor

from pmps.errors import UserError


def choose_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(name for name in available if available[name])
    if not available[name]:
        raise UserError(f"--device {name} is not available here: leave the flag out")
    return torch.device(name, int(os.environ.get("LOCAL_RANK", 0))) if name == "cuda" else torch.device(name)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    """bfloat16 only where the hardware has it: emulated, it can be a hundred times slower than float32."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device. From pinned memory the host need not wait for the GPU's queue."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
