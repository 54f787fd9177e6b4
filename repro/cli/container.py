"""The entry point of `docker run IMAGE [OPTIONS]`, which runs the case that was built into the image."""

import json
import os
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from repro.cli.main import main
from repro.stack.interpreter import ARGUMENTS, ROOT


def become_owner_of(folder: Path) -> None:
    """Switch from root to the user who owns the folder, or its nearest parent that exists.

    Root in a container would otherwise leave files in a mounted folder that its owner cannot delete.
    """
    owner = next(path for path in (folder, *folder.parents) if path.exists()).stat()
    if os.geteuid() == 0 and owner.st_uid:
        with suppress(PermissionError):
            os.setgid(owner.st_gid)
            os.setuid(owner.st_uid)
    if os.geteuid():  # The image does not know this user, and torch asks for a name and a home.
        os.environ.update(USER="repro", HOME="/tmp")


def run_image_case(options: list[str]) -> None:
    """Run `repro run` with the arguments that are stored in the image, followed by the user's options."""
    stored = Path(ROOT / ARGUMENTS)
    if not stored.exists():
        print("This image has a stack and no case. `repro image CASE` builds one with both.", file=sys.stderr)
        sys.exit(2)
    words = [part for word in options for part in (word.split("=", 1) if word.startswith("--out=") else [word])]
    out = next((value for name, value in pairwise(words) if name == "--out"), "runs")
    become_owner_of(Path(out).absolute())
    sys.argv = [f"{ROOT}/bin/repro", "run", *json.loads(stored.read_bytes()), *options]
    main()


if __name__ == "__main__":
    run_image_case(sys.argv[1:])
