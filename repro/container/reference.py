"""Names of images. They go into commands and Dockerfiles, so nothing else may pass for one."""

import re
from typing import Annotated

from pydantic import AfterValidator

NAMESPACE = "thunder-repro"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?P<repository>(?:[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]+)?/)?{_PART}(?:/{_PART})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@sha256:[0-9a-f]{64})?",
    re.ASCII,
)


def check_reference(text: str) -> str:
    if len(text) > 400 or not _REFERENCE.fullmatch(text):
        raise ValueError(f"{text!r:.120} is not an image; write it like registry.example/name:tag, in lower case")
    return text


def split(reference: str) -> tuple[str, str | None]:
    """The repository and the tag."""
    found = _REFERENCE.fullmatch(check_reference(reference))
    assert found is not None
    return found["repository"], found["tag"]


def is_ours(reference: str) -> bool:
    """A tag that a build here gave. No registry is asked for it: the name could be anyone's there."""
    return reference.startswith(f"{NAMESPACE}/")


Reference = Annotated[str, AfterValidator(check_reference)]
