"""What a rank runs on."""

from __future__ import annotations

import os
import platform
from importlib.metadata import distributions

from repro.protocol.io import recorded_variables
from repro.protocol.records import RankEnvironment


def environment(device: str | None = None, total: int | None = None, taken: int | None = None) -> RankEnvironment:
    """On the CPU unless `device` names another. Rank 0 lists the packages, and each node's first rank its variables."""
    variables = recorded_variables(os.environ) if os.environ["LOCAL_RANK"] == "0" else {}
    found = list(distributions()) if os.environ["RANK"] == "0" else []
    # Reversed, so that of two copies the one that is imported wins.
    packages = dict(sorted({str(each.metadata["Name"]): each.version for each in reversed(found)}.items()))
    name = device or f"{platform.machine()} CPU"
    return RankEnvironment(platform.python_version(), packages, name, total, taken, variables)
