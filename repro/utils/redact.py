"""Takes secrets and home folders out of text that is about to leave this machine."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from repro.protocol.io import names_a_secret
from repro.utils.errors import BadInput

REMOVED = "REMOVED"
_SHORTEST_SECRET = 6
"""A shorter value is a setting, and would be found in every number and word."""
_TOKENS = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|(?:github_pat_|glpat-|nvapi-|pypi-|xox[abp]-)"
    r"[\w-]{20,}|sk-[\w-]{32,}|AKIA[0-9A-Z]{16})"
    r"|(?<=://)[^\s/@\"']{1,500}(?=@)"  # The user and password of an address.
)
_HOMES = r"/(?:home|Users)/[\w.@-]+"


class Redactor:
    """What it puts in needs no quoting, so JSON and YAML stay valid."""

    def __init__(self, case: str) -> None:
        """The secrets are those of our own environment, and of every `env` in the text of `case`."""
        self._case, self._named = case, _secrets(os.environ.items())
        with suppress(BadInput):
            self._named += _secrets(_stated_variables(case))
        secrets = {value for _, value in self._named}
        spellings = {form for each in secrets for form in (each, json.dumps(each)[1:-1], each.replace("'", "''"))}
        self._secrets = sorted(spellings, key=len, reverse=True)
        own = {re.escape(str(each)) for each in (Path.home(), Path.home().resolve()) if each != Path("/")}
        self._homes = re.compile(rf"(?:{'|'.join([*sorted(own, key=len, reverse=True), _HOMES])})(?![\w.@-])")

    def fit_for_its_case(self) -> "Redactor":
        """Raises BadInput unless it leaves the case with all of its meaning and none of its secrets."""
        meaning = json.dumps(_meaning(_load(self._case)))
        for name, value in self._named:
            if value != REMOVED and value in meaning:
                raise BadInput(f"{name} looks like a secret, and its value is a word that the case needs; unset it")
        for name, value in _secrets(_stated_variables(self(self._case))):
            if value != REMOVED:
                raise BadInput(f"the case's {name} looks like a secret and could not be removed; take it out yourself")
        return self

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REMOVED)
        return self._homes.sub("/HOME", _TOKENS.sub(REMOVED, text))


def _secrets(variables: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    named = [(name, value) for name, value in variables if names_a_secret(name)]
    return [(name, value) for name, value in named if len(value) >= _SHORTEST_SECRET and not value.isdigit()]


def _load(text: str) -> object:
    """Loosely, since an old case may name a stack that this version lacks."""
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise BadInput("the case cannot be searched for secrets, since it is not valid YAML") from None


def _meaning(value: object) -> object:
    """A case less its free text."""
    if not isinstance(value, dict):
        return value
    return {key: _meaning(each) for key, each in value.items() if key not in ("env", "title", "issue")}


def _stated_variables(text: str) -> Iterator[tuple[str, str]]:
    case = _load(text)
    groups = [_mapping(_mapping(case).get(key)) for key in ("variants", "matrix")]
    for setup in [case, *(each for group in groups for each in group.values())]:
        stated = _mapping(_mapping(setup).get("env"))
        yield from ((name, value) for name, value in stated.items() if isinstance(value, str))


def _mapping(value: object) -> dict[str, object]:
    return value if isinstance(value, dict) else {}
