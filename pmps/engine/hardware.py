"""The device and its precision."""

import os
import platform
import shutil
import subprocess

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


def check_gpu(name: str) -> None:
    """Stop if --device `name` means a GPU that is here but that torch cannot use: on the CPU, a run takes weeks."""
    if name not in ("auto", "cuda") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    if not torch.cuda.is_available() and not has_nvidia_gpu():
        return
    try:
        torch.ones(1, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}").sum().item()  # an old card fails only here
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"this machine has a GPU, but torch {torch.__version__} cannot use it ({str(error).splitlines()[0]}). "
            "Install the build of torch that suits the card and its driver (see pytorch.org), or give --device cpu"
        ) from error


def has_nvidia_gpu() -> bool:
    """As the driver sees it, whatever torch was built for."""
    program = shutil.which("nvidia-smi")
    return bool(program) and b"GPU 0" in subprocess.run([str(program), "-L"], capture_output=True).stdout


def gains_from_float16(device: torch.device) -> bool:
    """Cards such as the T4 and the V100 have matrix units for float16 but not for bfloat16."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 7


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
