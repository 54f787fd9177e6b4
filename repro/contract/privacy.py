"""Which environment variables may be written down."""

from __future__ import annotations

import re
from collections.abc import Mapping

_ALLOWED = re.compile(
    r"(CUBLAS|CUDNN|GLOO|NCCL|NVFUSER|NVTE|PYTORCH|THUNDER|TORCH|TORCHDYNAMO|TORCHINDUCTOR)_\w+"
    r"|CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING|MODULE_LOADING|VERSION)"
    r"|NVIDIA_(BUILD_ID|PYTORCH_VERSION|TF32_OVERRIDE)|OMP_NUM_THREADS"
)
_SECRET = re.compile(r"TOKEN(?!IZ|S)|SECRET|PASSW|CREDENTIAL|APIKEY|(^|_)(KEY|AUTH|PAT)(_|$)", re.IGNORECASE)


def names_a_secret(variable: str) -> bool:
    return _SECRET.search(variable) is not None


def recorded_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Those that steer torch and its libraries, such as NGC's TF32 override. No secret, and no path."""
    allowed = (name for name in sorted(environment) if _ALLOWED.fullmatch(name) and not names_a_secret(name))
    return {name: environment[name] for name in allowed if "/" not in environment[name]}
