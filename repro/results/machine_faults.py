"""Recognises errors for which the machine or the installation is to blame. Such an error is never the reported bug."""

import re
from dataclasses import dataclass
from typing import Literal

FaultKind = Literal["device_oom", "host_oom", "unsupported"]


@dataclass(frozen=True)
class MachineFault:
    """One kind of error message that shows a fault or a limit of the machine."""

    kind: FaultKind
    pattern: str
    source: str
    """The software that words its error in this way."""


MACHINE_FAULTS = [
    # The memory of the GPU.
    MachineFault("device_oom", r"CUDA out of memory|^(torch\.(cuda\.)?)?OutOfMemoryError", "PyTorch's CUDA allocator"),
    MachineFault("device_oom", r"CUDA (driver )?error: out of memory", "c10's checks of the CUDA runtime and driver"),
    MachineFault("device_oom", r"CUDA_ERROR_OUT_OF_MEMORY", "the CUDA driver's name for error 2"),
    MachineFault("device_oom", r"Triton Error \[CUDA\]: out of memory", "Triton's backends/nvidia/driver.c"),
    MachineFault("device_oom", r"Cuda failure (2 )?'out of memory'|Failed to CUDA [cm]alloc", "NCCL's alloc.h"),
    MachineFault("device_oom", r"(CUBLAS|CUDNN)_STATUS_ALLOC_FAILED", "cuBLAS and cuDNN"),
    # Shared memory, and the files and folders that a run needs.
    MachineFault(
        "unsupported", r"unable to (write to|resize) file </torch_", "PyTorch's MapAllocator, if /dev/shm is full"
    ),
    MachineFault("unsupported", r"unable to (allocate|open) shared memory", "PyTorch's MapAllocator"),
    MachineFault("unsupported", r"^SIGBUS|killed by signal: Bus error", "a full /dev/shm: pytorch/pytorch#5247"),
    MachineFault("unsupported", r"unhandled system error", "NCCL, when a system call fails, as for a full /dev/shm"),
    MachineFault("unsupported", r"failed to map segment from shared object", "glibc's dlopen, in a noexec folder"),
    MachineFault("unsupported", r"cannot open shared object file", "glibc's dlopen"),
    MachineFault("unsupported", r"PermissionError|Read-only file system", "EACCES, EPERM and EROFS"),
    MachineFault("unsupported", r"No space left on device|Disk quota exceeded", "ENOSPC and EDQUOT"),
    MachineFault("unsupported", r"Too many open files", "EMFILE and ENFILE"),
    MachineFault("unsupported", r"received 0 items of ancdata", "too few file handles: pytorch/pytorch#973"),
    MachineFault(
        "unsupported", r"Resource temporarily unavailable|can't start new thread", "EAGAIN, and CPython's form"
    ),
    MachineFault("unsupported", r"Input/output error|Stale file handle", "EIO and ESTALE, as from a shared disk"),
    # The memory of the host.
    MachineFault("host_oom", r"is killed by signal: Killed", "DataLoader, after the kernel's out-of-memory killer"),
    MachineFault("host_oom", r"^[\w.]*MemoryError|std::bad_alloc", "Python, NumPy and the C++ library"),
    MachineFault("host_oom", r"can't allocate memory|Cannot allocate memory", "PyTorch's CPU allocator, and ENOMEM"),
    # The GPU and its driver.
    MachineFault("unsupported", r"uncorrectable (ECC|NVLink) error", "the CUDA runtime's error strings"),
    MachineFault("unsupported", r"busy or unavailable|system not yet initialized", "the CUDA runtime's error strings"),
    MachineFault("unsupported", r"PTX was compiled with an unsupported toolchain", "the CUDA runtime's error strings"),
    MachineFault("unsupported", r"CUDA_ERROR_(UNSUPPORTED_PTX_VERSION|ECC_UNCORRECTABLE)", "the CUDA driver's names"),
    MachineFault("unsupported", r"driver version is insufficient|unsupported display driver", "the CUDA runtime"),
    MachineFault("unsupported", r"no kernel image is available|invalid device ordinal", "the CUDA runtime"),
    MachineFault("unsupported", r"no NVIDIA driver|NVIDIA driver on your system is too old", "c10's device count"),
    MachineFault("unsupported", r"No CUDA GPUs are available|not compiled with CUDA|_cuda_setDevice", "torch.cuda"),
    MachineFault("unsupported", r"torch\.cuda\.is_available\(\) is False", "torch.load"),
    MachineFault("unsupported", r"only supported with GPUs|doesn't have NCCL built in", "torch.distributed"),
    MachineFault("unsupported", r"needs a non-CPU accelerator", "FSDP1"),
    MachineFault("unsupported", r"Duplicate GPU detected", "NCCL, with two ranks on one GPU"),
    # Compilers and packages.
    MachineFault("unsupported", r"InvalidCxxCompiler|CppCompileError", "Inductor's C++ builder"),
    MachineFault("unsupported", r"Failed to find C compiler|libcuda\.so cannot found", "Triton's build of its driver"),
    MachineFault(
        "unsupported", r"CalledProcessError: Command '\['[^']*(cc|clang)[-.\d]*'", "Triton's runtime/build.py"
    ),
    MachineFault("unsupported", r"Python\.h: No such file", "gcc, without Python's headers"),
    MachineFault("unsupported", r"ModuleNotFoundError", "Python"),
    # The sandbox has no network.
    MachineFault("unsupported", r"Temporary failure in name resolution|Name or service not known", "getaddrinfo"),
    MachineFault(
        "unsupported", r"couldn't connect to 'http|OfflineModeIsEnabled|LocalEntryNotFound", "huggingface_hub"
    ),
    # What CPU ranks cannot do.
    MachineFault("unsupported", r"(?i:gloo) does not support|Cannot use ReduceOp\.\w+ with Gloo", "ProcessGroupGloo"),
    MachineFault("unsupported", r"_cpu\" not implemented for", "ATen, for a dtype that a CPU kernel lacks"),
]
"""The first row that matches gives the kind."""


def machine_fault_in(text: str) -> FaultKind | None:
    """Return the kind of the fault of the machine that an error's text shows, or None if it shows none."""
    return next((fault.kind for fault in MACHINE_FAULTS if re.search(fault.pattern, text, re.MULTILINE)), None)
