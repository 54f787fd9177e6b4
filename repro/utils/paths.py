"""Where shipped data and caches are."""

import os
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).resolve().parent.parent
_DATA = PACKAGE / "data" if (PACKAGE / "data").is_dir() else PACKAGE.parent  # In a wheel, or in a checkout.

CASES = _DATA / "cases"
DOCKER = _DATA / "docker"
STACKS = DOCKER / "stacks"
LOCKS = DOCKER / "locks"


def cache_folder() -> Path:
    return Path(os.environ.get("REPRO_CACHE_DIR") or platformdirs.user_cache_dir("thunder-repro")).resolve()


def shipped(folder: Path) -> list[str]:
    """The names of the shipped cases or stacks."""
    return sorted(path.stem for path in folder.glob("*.yaml"))
