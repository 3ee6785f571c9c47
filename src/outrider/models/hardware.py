"""The device, the precision of the arithmetic, and the memory that is free."""

import ctypes
import os
import platform
import shutil
import subprocess
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from outrider.errors import InputError, first_line

CPU = torch.device("cpu")
DEVICE_FILES = Path("/dev")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp64": torch.float64}


@dataclass(frozen=True)
class Hardware:
    """The device that a run uses, and the dtype in which it computes."""

    device: torch.device
    dtype: torch.dtype
    flash_attention: bool = False
    triton: bool = False
    cuda_graphs: bool = False
    """The three fast pieces of CUDA. `inference/cuda_checks.py` switches on those that work."""

    @property
    def cuda(self) -> bool:
        """Whether the device is a CUDA GPU."""
        return self.device.type == "cuda"

    @property
    def master(self) -> torch.dtype:
        """The dtype of trained weights and log-probs: at least fp32, as bf16 loses tiny updates."""
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def precision(self) -> Any:
        """The name of the compute dtype, as `--precision` spells it."""
        return next(name for name, dtype in DTYPES.items() if dtype == self.dtype)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context for mixed precision, which does nothing unless the dtype is bf16."""
        # A cache of cast weights cannot be captured in a CUDA graph, and no weight is used twice.
        enabled = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def free_bytes(self) -> int:
        """Return the GPU's free memory, or on a CPU this process's share of the available RAM."""
        if self.cuda:
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self.device)[0]
        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def choose_hardware(device: str, precision: str) -> Hardware:
    """Resolve `--device` and `--precision`. The default is bf16 where the hardware has it."""
    if device != "cpu" and not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if not hidden and _has_nvidia_gpu():
            raise InputError(
                f"This machine has an NVIDIA GPU that PyTorch cannot use: {_why_no_cuda()} To run "
                f"on the CPU, which is far slower, add --device cpu."
            )
        if device == "cuda":
            raise InputError("--device cuda: PyTorch finds no CUDA device on this machine.")
    if device != "cpu" and torch.cuda.is_available():
        device, fast_bf16 = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        device, fast_bf16 = "cpu", torch.cpu._is_avx512_bf16_supported()
        keep_freed_memory()
    if precision == "fp64" and device == "cuda":
        raise InputError("--precision fp64 is for checks on the CPU. Add --device cpu.")
    default = torch.bfloat16 if fast_bf16 else torch.float32
    return Hardware(torch.device(device), DTYPES.get(precision, default))


def _has_nvidia_gpu() -> bool:
    if any(DEVICE_FILES.glob("nvidia[0-9]*")):
        return True
    if program := shutil.which("nvidia-smi"):  # Windows and WSL have no such files
        with suppress(OSError, subprocess.SubprocessError):
            listed = subprocess.run([program, "-L"], capture_output=True, timeout=20, check=False)
            return listed.stdout.startswith(b"GPU ")
    return False


def _why_no_cuda() -> str:
    if not torch.version.cuda:
        return f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{first_line(error).rstrip('.')}."
    return f"it finds no device. Check that the driver supports CUDA {torch.version.cuda}."


def keep_freed_memory(largest: int = 128 << 20) -> None:
    """Stop glibc from returning freed tensors to the kernel, as faulting them in again is slow.

    This holds for tensors below `largest` bytes.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(m_trim_threshold, 2**31 - 1)
        libc.mallopt(m_mmap_threshold, min(largest, 32 << 20))
        libc.mallopt(m_mmap_threshold, largest)  # glibc before 2.35 refuses more than 32 MB


def return_freed_memory() -> None:
    """Give the kernel what glibc has kept of freed tensors, before work that needs other sizes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
