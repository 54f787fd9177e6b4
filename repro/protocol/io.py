"""Writes records so that a reader never sees half of one, and decides which environment variables they may hold."""

import dataclasses
import errno
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def to_jsonable(value: Any) -> Any:
    """Convert a value to strict JSON data. NaN and the infinities, which JSON lacks, become strings.

    So that the text is valid Unicode, a byte that Python could not decode, as in a file name, becomes its escape.
    """
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return to_jsonable(dataclasses.asdict(value))
    if isinstance(value, dict):
        return {key: to_jsonable(member) for key, member in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_jsonable(member) for member in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block raises no exception."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically, creating its folder if necessary."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    """Write a value or a dataclass as a JSON file, atomically."""
    write_text(path, json.dumps(to_jsonable(value), indent=indent) + "\n")


def append_json(path: Path, value: Any) -> None:
    """Append a value or a dataclass as one line of a JSON Lines file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(to_jsonable(value)) + "\n")


_ALLOWED = re.compile(
    r"(CUBLAS|CUDNN|GLOO|NCCL|NVFUSER|NVTE|PYTORCH|THUNDER|TORCH|TORCHDYNAMO|TORCHINDUCTOR)_\w+"
    r"|CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING|MODULE_LOADING|VERSION)"
    r"|NVIDIA_(BUILD_ID|PYTORCH_VERSION|TF32_OVERRIDE)|OMP_NUM_THREADS"
)
_SECRET = re.compile(r"TOKEN(?!IZ|S)|SECRET|PASSW|CREDENTIAL|APIKEY|(^|_)(KEY|AUTH|PAT)(_|$)", re.IGNORECASE)


def names_a_secret(variable: str) -> bool:
    """Return whether the name of an environment variable suggests that it holds a secret."""
    return _SECRET.search(variable) is not None


def recorded_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that configure torch and its libraries, such as NGC's TF32 override.

    Records are shared with other people, so secrets and values that contain a path are left out.
    """
    allowed = (name for name in sorted(environment) if _ALLOWED.fullmatch(name) and not names_a_secret(name))
    return {name: environment[name] for name in allowed if "/" not in environment[name]}
