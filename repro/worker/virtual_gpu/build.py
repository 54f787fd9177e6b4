"""Builds the stand-in for the CUDA libraries of the torch that this interpreter has. It does not import torch."""

import hashlib
import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path

from repro.protocol.virtual_gpu import CACHE_VARIABLE, c_compiler, missing_toolchain
from repro.worker.rank_log import Unsupported

LIBRARY = "libcuda.so.1"
_SOURCES = Path(__file__).with_name("stand_in")
_REPLACED_LIBRARIES = re.compile(r"=> (/.*/lib(?:cudart|cublas|cudnn|nccl|cufft|cusparse|cusolver|curand)[^/ ]*) \(")
_CUDA_FUNCTION = re.compile(r" [TW] ((?:__cuda|cuda|cublas|cudnn|nccl|cufft|cusparse|cusolver|curand)\w+)")
_DRIVER_FUNCTION = re.compile(r"\bcu[A-Z]\w+")
_SYSTEM_HEADERS = ("/usr/local/cuda/include", "/usr/include", "/usr/include/x86_64-linux-gnu")
"""The folders that have the headers if torch is built against a CUDA toolkit, as in NVIDIA's images."""


def ensure_stand_in() -> Path:
    """Return the folder that holds the stand-in, building it first unless the cache has it."""
    if reason := missing_toolchain():
        raise Unsupported(reason)
    libraries = _cuda_libraries()
    inputs = [path.read_bytes() for path in [Path(__file__), *sorted(_SOURCES.iterdir())]]
    inputs += [f"{path} {path.stat().st_size}".encode() for path in libraries]
    cache = Path(os.environ.get(CACHE_VARIABLE) or tempfile.gettempdir())
    folder = cache / hashlib.sha256(b"\0".join(inputs)).hexdigest()[:16]
    if not folder.exists():
        with tempfile.TemporaryDirectory(prefix="building-", dir=cache) as name:
            built = Path(name, "built")
            built.mkdir()
            _compile(libraries, built)
            try:
                built.rename(folder)
            except OSError:
                if not folder.exists():  # Otherwise another launch was quicker.
                    raise
    os.utime(folder)  # The cache is pruned by age.
    return folder


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _cuda_libraries() -> list[Path]:
    """Return the libraries that torch is linked with and that would talk to a GPU."""
    torch_folder = _package_folder("torch")
    linked = sorted(torch_folder.glob("lib/libtorch_cuda*.so")) if torch_folder else []
    if not linked:
        raise Unsupported("the virtual GPU needs a CUDA build of torch, and this stack has none")
    return sorted({Path(path).resolve() for path in _REPLACED_LIBRARIES.findall(_output_of("ldd", *linked))})


def _compile(libraries: list[Path], folder: Path) -> None:
    """Compile the stand-in into `folder`. A CUDA function that it does not implement gets a stub that ends the rank."""
    includes = [library.parent.parent / "include" for library in libraries]
    if triton_folder := _package_folder("triton"):  # The runtime's wheel lacks a header that its others include.
        includes.append(triton_folder / "backends" / "nvidia" / "include")
    includes = list(dict.fromkeys([*includes, *map(Path, _SYSTEM_HEADERS)]))

    functions = _CUDA_FUNCTION.findall(_output_of("nm", "--dynamic", "--defined-only", *libraries))
    functions += _DRIVER_FUNCTION.findall(_header("cuda.h", includes))
    unknown_calls = folder / "unknown.c"  # Their definitions are weak, so those in our own files take their place.
    lines = ['#include "stand_in.h"', *(f"UNKNOWN({name})" for name in sorted(set(functions)))]
    unknown_calls.write_text("\n".join(lines) + "\n", encoding="utf-8")

    compiler = [str(c_compiler()), "-fPIC", f"-I{_SOURCES}", *(f"-I{path}" for path in includes)]
    _output_of(*compiler, "-c", unknown_calls, "-o", folder / "unknown.o")  # Optimizing these would take seconds.
    _output_of(
        *compiler,
        f"-DSTACK_CUDA_VERSION={_version('cuda_runtime_api.h', 'CUDART_VERSION', includes)}",
        f"-DSTACK_NCCL_VERSION={_version('nccl.h', 'NCCL_VERSION_CODE', includes)}",
        *("-O2", "-shared", f"-Wl,-soname,{LIBRARY}", "-o", folder / LIBRARY),
        *sorted(_SOURCES.glob("*.c")),
        *(str(folder / "unknown.o"), "-ldl", "-lpthread"),
    )
    (folder / "unknown.o").unlink()
    (folder / "libcuda.so").symlink_to(LIBRARY)  # Triton links its launchers with -lcuda.


def _header(name: str, includes: list[Path]) -> str:
    """Return the text of the first header of this name in `includes`."""
    path = next((folder / name for folder in includes if (folder / name).exists()), None)
    if path is None:
        raise Unsupported(f"the virtual GPU needs the header {name}, which this stack's CUDA packages do not have")
    return path.read_text(encoding="utf-8", errors="replace")


def _version(header: str, macro: str, includes: list[Path]) -> str:
    """Return the number that a header defines as `macro`."""
    definition = re.search(rf"#define\s+{macro}\s+(\d+)", _header(header, includes))
    if definition is None:
        raise Unsupported(f"the virtual GPU could not read {macro} in {header}")
    return definition[1]


def _output_of(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise Unsupported(f"the virtual GPU could not be built, since {command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout
