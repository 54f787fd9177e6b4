"""The locations of the shipped cases and stacks, and of the cache."""

import os
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the data inside the package, and a checkout has it beside the package.
_DATA = PACKAGE / "data" if (PACKAGE / "data").is_dir() else PACKAGE.parent

CASES = _DATA / "cases"
DOCKER = _DATA / "docker"
STACKS = DOCKER / "stacks"
LOCKS = DOCKER / "locks"


def cache_folder() -> Path:
    """Return the cache's folder, which is $REPRO_CACHE_DIR or else a folder in the user's cache."""
    return Path(os.environ.get("REPRO_CACHE_DIR") or platformdirs.user_cache_dir("thunder-repro")).resolve()


def shipped(folder: Path) -> list[str]:
    """Return the names of the shipped cases or stacks in a folder, in order."""
    return sorted(path.stem for path in folder.glob("*.yaml"))
