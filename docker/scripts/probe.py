"""Runs in a base image, and prints what a build must know about it."""

import json
import platform
import re
import sys
from importlib import metadata

found = reversed(list(metadata.distributions()))  # Of two copies, the one that is imported wins.
versions = {re.sub(r"[-_.]+", "-", each.metadata["Name"] or "").lower(): each.version for each in found}
answer = {
    "python": f"{sys.version_info.major}.{sys.version_info.minor}",
    "machine": platform.machine(),
    "glibc": platform.libc_ver()[1],
    "versions": versions,
    "torch_requires": (metadata.requires("torch") or []) if "torch" in versions else [],
}
print(json.dumps(answer))
