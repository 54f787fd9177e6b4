"""Turn the packages under /opt/repro into virtual environments, and check what those would import.

The Dockerfile runs this on the base's Python, so it uses only the standard library.
"""

import compileall
import importlib.util
import json
import os
import re
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path("/opt/repro")
MODULES = {"torch": "torch", "lightning-thunder": "thunder", "litgpt": "litgpt"}
TRITON_PATH = re.compile(r"TRITON_(PTXAS\w*|CUOBJDUMP|NVDISASM|LIBDEVICE|CUDACRT|CUDART|CUPTI\w*)_PATH")
"""The variables that make Triton use another CUDA toolkit than its own. That of the driver's library is not one."""


def make_environment(folder: Path, fallback_folders: list[str]) -> None:
    """Create a virtual environment around the packages in `folder`. It searches `fallback_folders` after them."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    lines = [f"import site; site.addsitedir({fallback!r})\n" for fallback in fallback_folders]
    (packages / "zz-repro.pth").write_text("".join(lines))
    # Compile now, because a container would lose its bytecode each time that it ends.
    compileall.compile_dir(packages, quiet=2, workers=0, rx=re.compile("site-packages/.*/tests/"))


def hide_base_toolkit(folder: Path) -> dict[str, str]:
    """Keep the base's CUDA toolkit from a stack's own Triton, and return the variables that the stack needs for that.

    NGC's images point Triton at their own ptxas, whose version an older Triton refuses. A stack can only set variables,
    and neither torch nor Triton takes an empty one for an absent one. So the stack empties them, and its interpreter
    removes those that are still empty when it starts. A value that a case or a site sets is therefore kept.
    """
    names = sorted(filter(TRITON_PATH.fullmatch, os.environ))
    (packages,) = folder.glob("lib/python*/site-packages")
    lines = [f"import os; os.environ.get({name!r}) or os.environ.pop({name!r}, None)\n" for name in names]
    (packages / "repro-triton.pth").write_text("".join(lines))
    return dict.fromkeys(names, "")


def finish_stack(folder: Path) -> None:
    """Create a stack's environment, exit if it imports the wrong packages, and replace its plan with stack.json."""
    stack = json.loads((folder / "planned.json").read_text())
    base_folders = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *site.getsitepackages()]
    make_environment(folder, base_folders if stack["kept"] else [])
    base_torch = origin("torch")
    if base_torch and not stack["kept"] and "LD_LIBRARY_PATH" in os.environ:
        # NGC lists its torch's libraries there, and they would be loaded in place of the pinned torch's.
        entries = os.environ["LD_LIBRARY_PATH"].split(os.pathsep)
        others = [entry for entry in entries if not Path(entry).resolve().is_relative_to(base_torch.parent.parent)]
        stack["environment"] = {"LD_LIBRARY_PATH": os.pathsep.join(others)}
    if not stack["kept"]:
        stack["environment"] |= hide_base_toolkit(folder)

    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | stack["environment"]
    origins = json.loads(subprocess.check_output([folder / "bin/python", __file__, "origins"], env=environment))
    if stack["kept"] and origins["torch"] != str(base_torch):
        sys.exit(f"the base's torch was swapped: Python would import {origins['torch']}, not {base_torch}")
    for name in stack["versions"].keys() & MODULES.keys() - set(stack["kept"]):
        if not Path(origins[name]).is_relative_to(folder):
            sys.exit(f"{name} was not replaced: Python would import {origins[name]}")
    (folder / "stack.json").write_text(json.dumps(stack))
    (folder / "planned.json").unlink()
    if not (ROOT / "first-stack").exists():
        (ROOT / "first-stack").symlink_to(folder)


def origin(module: str) -> Path | None:
    """Return the file from which this interpreter would import a module, without importing it."""
    spec = importlib.util.find_spec(module)
    return Path(spec.origin).resolve() if spec and spec.origin else None


def main() -> None:
    """Finish all that this build added. With the argument `origins`, only print where the main packages are."""
    if sys.argv[1:] == ["origins"]:
        print(json.dumps({name: str(origin(module)) for name, module in MODULES.items()}))
        return
    for planned in ROOT.glob("stacks/*/planned.json"):
        finish_stack(planned.parent)
    if (ROOT / "tools").exists():
        make_environment(ROOT / "tools", [str(ROOT)])
        compileall.compile_dir(ROOT / "repro", quiet=2)
        Path("/work").mkdir(exist_ok=True)
        Path("/work").chmod(0o1777)


if __name__ == "__main__":
    main()
