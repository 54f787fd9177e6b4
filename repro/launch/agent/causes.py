"""Finds the cause of a node's failure in its log, and adds the remedy for the causes that are known."""

import re

_DOCKER_ERROR = re.compile(r"Error response from daemon: (.*)")
_PYXIS_ERROR = re.compile(r"error: pyxis: (.*)")
_PYXIS_NOISE = re.compile(r"\s*\[(INFO|WARN)\]|\s*$|printing |couldn't start container|if the image has an unusual")
_QUOTED_LINES = 3
"""How many of the last lines of enroot's own log are reported."""

_REMEDIES = {
    r"error setting rlimit": "leave that limit alone, as in `ulimits: {memlock: null}`",
    r"pyxis: .*error code: 40[13]": (
        "check the image's name, and put the registry's login in enroot's .credentials file, "
        "since enroot ignores `docker login`"
    ),
    r"pyxis: .*error code: 404": "the registry has no such image; push it with `repro image CASE --push`",
    r"pyxis: .*Command not found: nvidia-container-cli": "install libnvidia-container's tools on the node",
    r"pyxis: .*nvidia-container-cli: requirement error": "the node's driver is too old for the base image",
    r"pyxis: .*nvidia-container-cli: initialization error": "the node has no working GPU driver",
    r"pyxis: .*No such file or directory: \S+\.sq": "put the image's file in a folder that all nodes share",
    r"pyxis: .*No space left on device": "enroot's folders on the node are too small for the image",
}
"""The advice for a cause, by a pattern that it matches."""


def last_error(log: str) -> str:
    """Return the part of a node's log that best explains its exit: Docker's or pyxis's error, or else the last line."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    lines = [line for line in lines if "--help'" not in line and "WARNING" not in line]
    if errors := [match[1] for match in map(_DOCKER_ERROR.search, lines) if match]:
        return errors[-1].rpartition("Error response from daemon: ")[2]
    return _pyxis_error(lines) or (lines[-1] if lines else "")


def _pyxis_error(lines: list[str]) -> str | None:
    """Return the step at which pyxis failed, and the end of enroot's log, which pyxis quotes with an indent.

    The last lines of such a log are Slurm's, and say only that a plugin failed.
    """
    errors = [match[1] for match in map(_PYXIS_ERROR.search, lines) if match and not _PYXIS_NOISE.match(match[1])]
    steps = [error for error in errors if not error.startswith(" ")]
    quoted = [error.strip().removeprefix("[ERROR] ") for error in errors if error.startswith(" ")]
    parts = [*steps[-1:], "; ".join(quoted[-_QUOTED_LINES:])]
    return ": ".join(["pyxis", *filter(None, parts)]) if errors else None


def with_remedy(cause: str) -> str:
    """Return the cause of a node's failure, together with what to do about it if that is known."""
    if re.search("could not select device driver|failed to discover GPU vendor from CDI", cause):
        return "its Docker daemon has no GPU runtime; install the NVIDIA Container Toolkit, or use --scale cpu"
    remedy = next((remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, cause)), None)
    return f"{cause}; {remedy}" if remedy else cause
