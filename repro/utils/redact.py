"""Removes secrets and home folders from text that is about to leave this machine."""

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
"""A shorter value is taken for a setting, because replacing it would damage ordinary numbers and words."""
_TOKENS = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|(?:github_pat_|glpat-|nvapi-|pypi-|xox[abp]-)"
    r"[\w-]{20,}|sk-[\w-]{32,}|AKIA[0-9A-Z]{16})"
    r"|(?<=://)[^\s/@\"']{1,500}(?=@)"  # The user and password of an address.
)
_HOMES = r"/(?:home|Users)/[\w.@-]+"


class Redactor:
    """A callable that redacts text. Its replacements need no quoting, so JSON and YAML stay valid."""

    def __init__(self, case: str) -> None:
        """Collect the secrets in this process's environment and in every `env` of the case, which is given as text."""
        self._case, self._named = case, _secrets(os.environ.items())
        with suppress(BadInput):
            self._named += _secrets(_stated_variables(case))
        secrets = {value for _, value in self._named}
        # A secret may also appear escaped, inside a JSON string or a single-quoted YAML string.
        spellings = {form for text in secrets for form in (text, json.dumps(text)[1:-1], text.replace("'", "''"))}
        self._secrets = sorted(spellings, key=len, reverse=True)
        homes = {re.escape(str(home)) for home in (Path.home(), Path.home().resolve()) if home != Path("/")}
        self._homes = re.compile(rf"(?:{'|'.join([*sorted(homes, key=len, reverse=True), _HOMES])})(?![\w.@-])")

    def fit_for_its_case(self) -> "Redactor":
        """Return this redactor. Raise `BadInput` if it would change the case's meaning or leave a secret in it."""
        settings = json.dumps(_without_free_text(_load(self._case)))
        for name, value in self._named:
            if value != REMOVED and value in settings:
                raise BadInput(f"{name} looks like a secret, and its value is a word that the case needs; unset it")
        for name, value in _secrets(_stated_variables(self(self._case))):
            if value != REMOVED:
                raise BadInput(f"the case's {name} looks like a secret and could not be removed; take it out yourself")
        return self

    def __call__(self, text: str) -> str:
        """Return the text with secrets and tokens replaced by REMOVED, and home folders by /HOME."""
        for secret in self._secrets:
            text = text.replace(secret, REMOVED)
        return self._homes.sub("/HOME", _TOKENS.sub(REMOVED, text))


def _secrets(variables: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return the names and values of the environment variables that look like secrets."""
    named = [(name, value) for name, value in variables if names_a_secret(name)]
    return [(name, value) for name, value in named if len(value) >= _SHORTEST_SECRET and not value.isdigit()]


def _load(text: str) -> object:
    """Parse a case without validating it, since an old case may name a stack that this version lacks."""
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise BadInput("the case cannot be searched for secrets, since it is not valid YAML") from None


def _without_free_text(value: object) -> object:
    """Return a parsed case without the keys whose text may be redacted freely."""
    if not isinstance(value, dict):
        return value
    return {key: _without_free_text(nested) for key, nested in value.items() if key not in ("env", "title", "issue")}


def _stated_variables(text: str) -> Iterator[tuple[str, str]]:
    """Yield the environment variables that a case sets, at its top level, in a variant or in a cell."""
    case = _load(text)
    groups = [_mapping(_mapping(case).get(key)) for key in ("variants", "matrix")]
    for overrides in [case, *(member for group in groups for member in group.values())]:
        stated = _mapping(_mapping(overrides).get("env"))
        yield from ((name, value) for name, value in stated.items() if isinstance(value, str))


def _mapping(value: object) -> dict[str, object]:
    return value if isinstance(value, dict) else {}
