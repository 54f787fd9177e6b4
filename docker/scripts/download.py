"""Download a shipped stack and the dependencies of `repro` into an image that is being built by hand.

The Dockerfile runs `download.py STACK BASE_IMAGE` on the base's Python. It leaves the same files in /opt/repro that
`repro image` would have put into the build context, because it calls the same code. That code needs packages that the
base may lack, so the script first installs them into a temporary virtual environment and runs itself again there.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path("/opt/repro")


def run_again_with_dependencies(stack_name: str, base_reference: str) -> int:
    """Probe the base image, install uv and the dependencies of `repro`, and run `install` with them."""
    probed = subprocess.check_output([sys.executable, ROOT / "docker/scripts/probe.py"], text=True).splitlines()[-1]
    (uv_entry,) = re.findall(r"^uv==.*\n(?: .*\n)*", (ROOT / "requirements.txt").read_text(), re.MULTILINE)
    with tempfile.TemporaryDirectory() as scratch:
        # NGC's images set PIP_CONSTRAINT to versions of their own, which would conflict with the locked ones.
        environment = {name: value for name, value in os.environ.items() if name != "PIP_CONSTRAINT"}
        environment.update(PYTHONPATH=str(ROOT), REPRO_CACHE_DIR=f"{scratch}/cache", UV_CACHE_DIR=f"{scratch}/uv")
        venv.create(f"{scratch}/venv", with_pip=True)
        python, requirements = f"{scratch}/venv/bin/python", Path(scratch, "requirements.txt")
        requirements.write_text((ROOT / "docker/tools.txt").read_text() + uv_entry)
        pip_options = ["--quiet", "--no-cache-dir", "--no-compile", "--no-deps", "--require-hashes"]
        subprocess.run([python, "-m", "pip", "install", *pip_options, "-r", requirements], env=environment, check=True)
        return subprocess.run([python, "-u", __file__, stack_name, base_reference, probed], env=environment).returncode


def install(stack_name: str, base_reference: str, probed: str) -> None:
    """Write the stack and the runner into /opt/repro. `probed` is what probe.py printed on the base's Python."""
    from repro.container.reference import NAMESPACE
    from repro.container.stages import BaseImage, RunnerStage, StackStage
    from repro.protocol.io import write_json
    from repro.protocol.records import Image
    from repro.stack.interpreter import IMAGE, stack_key
    from repro.stack.lock import base_lock
    from repro.stack.spec import shipped_stack
    from repro.utils.errors import BadInput, CannotRun

    base = BaseImage(**json.loads(probed))
    try:
        stack = shipped_stack(stack_name)
        stack_stage = StackStage(
            stack,
            key=stack_key(stack.spec, [], pinned_torch=False),
            lock=base_lock(stack, print),
            gpu_lock=lambda: base_lock(stack.for_gpus(), print),
            moved=[],
            pinned_torch=False,
            own_base=base_reference == stack.spec.base,
        )
        for stage in (stack_stage, RunnerStage()):
            stage.install(ROOT, lambda: base, print)
    except (BadInput, CannotRun, ValueError) as error:
        sys.exit(str(error))
    write_json(ROOT / IMAGE, Image(f"{NAMESPACE}/{stack_name}:by-hand", base_reference))


if __name__ == "__main__":
    if len(sys.argv) == 3:
        sys.exit(run_again_with_dependencies(*sys.argv[1:]))
    install(*sys.argv[1:])
