"""Hardware-dependent settings: precision, GPU assignment and CPU tuning."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager
from typing import Literal

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def select_precision(accelerator: str) -> Literal["bf16-mixed", "16-mixed", "32-true"]:
    """Return the fastest native precision of `accelerator`. Emulated bf16 is slower than fp32."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16-mixed" if has_native_bf16 else "16-mixed"
    has_cpu_bf16 = accelerator in ("auto", "cpu") and torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if has_cpu_bf16 else "32-true"


def disable_tf32() -> AbstractContextManager[None]:
    """Return a context in which cuDNN does not round the inputs of convolutions to TF32."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def select_job_gpus(slot: int, gpus_per_job: int) -> str:
    """Assign GPUs to one of several parallel jobs, round-robin. Jobs share GPUs if too few exist.

    Args:
        slot: The job's index among the concurrent jobs.
        gpus_per_job: The number of GPUs that each job requests.

    Returns:
        The job's value of CUDA_VISIBLE_DEVICES.
    """
    gpu_count, start = torch.cuda.device_count(), slot * gpus_per_job
    ids = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))).split(",")
    return ",".join(ids[(start + i) % gpu_count] for i in range(min(gpus_per_job, gpu_count)))


def tune_process() -> None:
    """Speed up CPU training by flushing denormals and by reusing large allocations.

    Weight decay drives unused weights into the denormal range, where CPU arithmetic is slow.
    By default, glibc returns every large activation to the kernel, which causes page faults.
    """
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
