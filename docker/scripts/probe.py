"""Print, as one line of JSON, what a build must know about a base image. This runs on the base's Python."""

import json
import platform
import re
import sys
from importlib import metadata

# Of two copies of a package, Python imports the first. The order is reversed so that the first one wins here too.
packages = reversed(list(metadata.distributions()))
versions = {re.sub(r"[-_.]+", "-", package.metadata["Name"] or "").lower(): package.version for package in packages}
base_image = {
    "python": f"{sys.version_info.major}.{sys.version_info.minor}",
    "machine": platform.machine(),
    "glibc": platform.libc_ver()[1],
    "versions": versions,
    "torch_requires": (metadata.requires("torch") or []) if "torch" in versions else [],
}
print(json.dumps(base_image))
