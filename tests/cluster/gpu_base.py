"""Builds a base image on which the stacks of 2024 get their GPU group, as they do on NVIDIA's images of that year."""

import subprocess
import tarfile

from tests.cluster import BASE
from tests.cluster.daemons import need_programs
from tests.support import need

GPU_BASE = "test/base:python3.10"


def build_gpu_base(dockerd, folder):
    """Add pyenv's Python 3.10, with its headers, to the plain base image. nvFuser has wheels for no other."""
    need_programs("pyenv")
    prefix = subprocess.run(["pyenv", "prefix", "3.10"], capture_output=True, text=True).stdout.strip()
    need(prefix, "pyenv has no Python 3.10")
    context = folder / "gpu-base"
    context.mkdir()
    with tarfile.open(context / "python.tar", "w") as archive:
        archive.add(prefix, ".", filter=lambda entry: None if "/site-packages/" in entry.name else entry)
    (context / "Dockerfile").write_text(f"FROM {BASE}\nADD python.tar /usr/local\nRUN ldconfig\n")
    dockerd("build", "--network=none", f"--tag={GPU_BASE}", context)
    return GPU_BASE
