"""Compiles an environment's modules once, so that no rank has to. That is most of the time of an install."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def compile_bytecode(environment: Path, like: Path | None, keep_open: Sequence[int] = ()) -> None:
    """uv links one copy of a package into every environment, so what `like` has compiled serves here too."""
    for cache in like.glob("lib/**/__pycache__") if like else ():
        assert like is not None
        ours = environment / cache.relative_to(like)
        for compiled in cache.iterdir():
            source = f"{compiled.name.partition('.')[0]}.py"
            with suppress(OSError):
                if (ours.parent / source).samefile(cache.parent / source):
                    ours.mkdir(exist_ok=True)
                    os.link(compiled, ours / compiled.name)
    # It fails on the templates and Python 2 files that some packages ship, which nothing imports.
    options = ["-I", "-W", "ignore", "-m", "compileall", "-qq", "-j0", "-x", "site-packages/.*/tests/"]
    command = [str(environment / "bin" / "python"), *options, str(environment / "lib")]
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, pass_fds=keep_open)
