"""The base class of the schemas for files that people write, and validation with errors as `file:line: cause`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, core_schema

from repro.utils.errors import BadInput
from repro.utils.text import suggest
from repro.utils.yaml_file import YamlFile, canonical

FORMAT = 1
"""The version of the case and site formats that this release reads."""
_SHOWN_ERRORS = 10


class Schema(BaseModel):
    """A mapping in which unknown keys are errors, dashes stand for underscores, and null means the default."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, use_attribute_docstrings=True
    )

    aliases: ClassVar[dict[str, str]] = {}
    """Other accepted spellings of keys, each with the key that it stands for."""
    shorthand: ClassVar[str | None] = None
    """The key that gets the value when a file has plain text in place of the whole mapping."""

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        """Normalise the keys and fill in the defaults for nulls, before pydantic validates the values."""
        if isinstance(data, str) and cls.shorthand:
            data = {cls.shorthand: data}
        if not isinstance(data, dict):
            return {} if data is None else data
        tidy = {}
        for key, value in data.items():
            name = cls.aliases.get(canonical(key), canonical(key))
            if name not in cls.model_fields:
                raise key_error(key, f"unknown key '{key}'; {suggest(name, cls.model_fields)}")
            if name in tidy:
                raise key_error(key, f"'{key}' repeats '{name}'")
            field = cls.model_fields[name]
            tidy[name] = field.get_default(call_default_factory=True) if value is None else value
            if value is None and field.is_required():
                raise key_error(key, f"'{key}' has no value")
        return tidy


@dataclass(frozen=True, eq=False)
class OneOf:
    """Restricts `Annotated[str, OneOf(table)]` to the names in a table, as a `Literal` of them would."""

    names: Iterable[str]

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        return core_schema.literal_schema(list(self.names))


def key_error(key: str, message: str) -> PydanticCustomError:
    """Return an error that points at one key, for a validator of a whole mapping to raise."""
    return PydanticCustomError("key", "{message}", {"key": key, "message": message})


S = TypeVar("S", bound=Schema)


def parse(schema: type[S], document: YamlFile) -> S:
    """Validate a YAML file against a schema. Raise `BadInput` with one `file:line: cause` line for each error."""
    # The format is checked first, since the keys of a later format would otherwise be reported as misspelt.
    stated = document.data.get("format")
    if stated not in (None, str(FORMAT)):
        raise document.error(
            ("format",), f"format {stated} is not one that this version reads; upgrade it, or use format {FORMAT}"
        )
    try:
        return schema.model_validate(document.data)
    except ValidationError as error:
        messages = [str(_explain(document, details)) for details in error.errors()[:_SHOWN_ERRORS]]
        raise BadInput("\n".join(messages)) from None


def _explain(document: YamlFile, details: ErrorDetails) -> BadInput:
    """Reword one of pydantic's errors for the user, and give it the line of the value that it is about."""
    location, kind, context = details["loc"], details["type"], details.get("ctx", {})
    # pydantic also puts markers such as `[key]` and the tags of union members into a location.
    keys = [part for part in location if isinstance(part, str) and not part.startswith(("[", "<"))]
    key = keys[-1] if keys else "file"
    if kind == "key":
        return document.error((*location, context["key"]), context["message"])
    if kind == "missing":
        return document.error(location, f"'{key}' is required")
    given = details["input"]
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"])
        return document.error(location, f"{key}: {given!r:.80} is not valid; {suggest(str(given), choices)}")
    if kind == "value_error":
        return document.error(location, f"{key}: {context['error']}")
    if kind.startswith("date_"):
        return document.error(location, f"{key}: {given!r:.80} is not a date; write year-month-day, like 2024-07-24")
    wanted = "should be `key: value` pairs" if kind in ("model_type", "dict_type") else details["msg"]
    # Shorten pydantic's "Input should be a valid integer, unable to parse ..." to "should be a valid integer".
    wanted = re.sub(r"^\w+ (?=should)|, unable to parse.*| after validation.*", "", wanted)
    return document.error(location, f"{key}: {wanted} (found {given!r:.80})")
