"""Which versions of a package were published, and when."""

import json
import re
from collections.abc import Iterator
from datetime import date

from packaging.version import Version

from repro.stack.uv import Progress, UvFailed, uv_compile
from repro.utils import paths

Releases = dict[str, dict[str, date]]
"""By package and version, the oldest first."""

SHIPPED = paths.DOCKER / "releases.json"
_OLDEST_SHIPPED = {"torch": "2.2.0", "lightning-thunder": "0.1.0", "litgpt": "0.3.0"}
_PYTHON = "3.12"
"""Versions are listed whatever Python they need, up to this one."""


def shipped_releases() -> Releases:
    table = json.loads(SHIPPED.read_bytes())
    return {name: {each: date.fromisoformat(day) for each, day in days.items()} for name, days in table.items()}


def shipped_releases_now(progress: Progress) -> str:
    """The text of `SHIPPED` as the index has it today. Only Thunder's pre-releases are builds that people use."""
    table = {
        name: {
            each: str(day)
            for each, day in published(name, oldest, None, progress).items()
            if day and (name == "lightning-thunder" or not Version(each).is_prerelease)
        }
        for name, oldest in _OLDEST_SHIPPED.items()
    }
    return json.dumps(table, indent=1)


def published(package: str, oldest: str, newest: str | None, progress: Progress) -> dict[str, date | None]:
    """From one version to another, both included, with pre-releases and without those that were yanked."""
    progress(f"Listing the versions of {package}")
    return dict(reversed(list(_downwards(package, oldest, newest, progress))))


def _downwards(package: str, oldest: str, newest: str | None, progress: Progress) -> Iterator[tuple[str, date | None]]:
    """uv lists nothing, but knows the user's indexes and their credentials: so it is asked for one after another."""
    below = f",<={newest}" if newest else ""
    while found := _newest(f"{package}>={oldest}{below}", progress):
        yield found
        if Version(found[0]) <= Version(oldest):
            return
        public = Version(found[0]).public
        below = f",<={public},!={public}"  # `<` would leave out its pre-releases.


def _newest(requirement: str, progress: Progress) -> tuple[str, date | None] | None:
    options = ["--no-deps", "--prerelease=allow"]
    try:
        text = uv_compile([requirement], _PYTHON, "pylock.toml", "", options, f"look for {requirement}", progress)
    except UvFailed as error:
        if unbuilt := re.search(r"Failed to (?:download and )?build `[^`=]+==([^`]+)`", str(error)):
            return unbuilt[1], None
        if "No solution found" in str(error) and "hint: An index" not in str(error):
            return None
        raise
    version = max(re.findall(r'^version = "(.+)"', text, re.MULTILINE), key=Version)
    return version, _upload_day(text)


def _upload_day(pylock: str) -> date | None:
    days = re.findall(r"upload-time = (\d{4}-\d\d-\d\d)", pylock)
    return date.fromisoformat(min(days)) if days else None
