"""Checks and splits the names of images. Names end up in commands and builds, so they are checked strictly."""

import re
from typing import Annotated

from pydantic import AfterValidator

NAMESPACE = "thunder-repro"
"""The prefix of every image that `repro` builds."""
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?P<repository>(?:[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]+)?/)?{_PART}(?:/{_PART})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@sha256:[0-9a-f]{64})?",
    re.ASCII,
)


def check_reference(text: str) -> str:
    """Return the text if it is a valid image name, and raise ValueError otherwise."""
    if len(text) > 400 or not _REFERENCE.fullmatch(text):
        raise ValueError(f"{text!r:.120} is not an image; write it like registry.example/name:tag, in lower case")
    return text


def split(reference: str) -> tuple[str, str | None]:
    """Return the repository and the tag of an image name. The tag is None if the name has none."""
    parts = _REFERENCE.fullmatch(check_reference(reference))
    assert parts is not None
    return parts["repository"], parts["tag"]


def is_ours(reference: str) -> bool:
    """Return whether a build of ours gave this name. Such a name is never pulled, since anyone could own it."""
    return reference.startswith(f"{NAMESPACE}/")


def is_fixed(reference: str) -> bool:
    """Return whether a name always means the same image, because it has a digest or the hash that our builds give."""
    parts = _REFERENCE.fullmatch(reference)
    return parts is not None and ("@" in reference or re.fullmatch(r"[0-9a-f]{16}", parts["tag"] or "") is not None)


Reference = Annotated[str, AfterValidator(check_reference)]
"""The type of a field that holds an image name, in a file that people write."""
