"""Takes secrets and home folders out of text that is about to leave this machine."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from repro.contract.privacy import names_a_secret

REMOVED = "REMOVED"
_SHORTEST_SECRET = 6
"""A shorter value is a setting, and would be found in every number and word."""
_TOKENS = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|(?:github_pat_|glpat-|nvapi-|pypi-|xox[abp]-)"
    r"[\w-]{20,}|sk-[\w-]{32,}|AKIA[0-9A-Z]{16})"
    r"|(?<=://)[^\s/@\"']{1,500}(?=@)"  # The user and password of an address.
)
_HOMES = r"/(?:home|Users)/[\w.@-]+"


class Scrubber:
    """What it puts in needs no quoting, so JSON and YAML stay valid."""

    def __init__(self, stated: Iterable[Mapping[str, str]] = ()) -> None:
        """`stated` has environment variables besides our own, such as a case's."""
        values = {value for each in (os.environ, *stated) for name, value in each.items() if names_a_secret(name)}
        secrets = {each for each in values if len(each) >= _SHORTEST_SECRET and not each.isdigit()}
        spellings = {form for each in secrets for form in (each, json.dumps(each)[1:-1], each.replace("'", "''"))}
        self._secrets = sorted(spellings, key=len, reverse=True)
        own = {re.escape(str(each)) for each in (Path.home(), Path.home().resolve()) if each != Path("/")}
        self._homes = re.compile(rf"(?:{'|'.join([*sorted(own, key=len, reverse=True), _HOMES])})(?![\w.@-])")

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REMOVED)
        return self._homes.sub("/HOME", _TOKENS.sub(REMOVED, text))
