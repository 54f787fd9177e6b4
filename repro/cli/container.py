"""What `docker run IMAGE [OPTIONS]` does: runs the image's case."""

import json
import os
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from repro.cli.main import main
from repro.stack.interpreter import ARGUMENTS, ROOT


def become_owner_of(folder: Path) -> None:
    """Root in a container would leave files in a mounted folder that its owner cannot delete."""
    owner = next(each for each in (folder, *folder.parents) if each.exists()).stat()
    if os.geteuid() == 0 and owner.st_uid:
        with suppress(PermissionError):
            os.setgid(owner.st_gid)
            os.setuid(owner.st_uid)
    if os.geteuid():  # The image does not know this user, and torch asks for a name and a home.
        os.environ.update(USER="repro", HOME="/tmp")


def run_case(options: list[str]) -> None:
    stated = Path(ROOT / ARGUMENTS)
    if not stated.exists():
        print("This image has a stack and no case. `repro image CASE` builds one with both.", file=sys.stderr)
        sys.exit(2)
    words = [part for each in options for part in (each.split("=", 1) if each.startswith("--out=") else [each])]
    become_owner_of(Path(next((value for name, value in pairwise(words) if name == "--out"), "runs")).absolute())
    sys.argv = [f"{ROOT}/bin/repro", "run", *json.loads(stated.read_bytes()), *options]
    main()


if __name__ == "__main__":
    run_case(sys.argv[1:])
