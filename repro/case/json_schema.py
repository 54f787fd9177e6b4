"""The JSON Schema of a case, for editors."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from repro.base.schema import Schema
from repro.case.schema import Case


def case_json_schema() -> dict[str, Any]:
    schema = Case.model_json_schema()
    definitions = schema["$defs"]
    for model in _with_subclasses(Schema):
        if own := schema if model is Case else definitions.get(model.__name__):
            for key, text in _key_docstrings(model):
                own["properties"][key] = dict(sorted({**own["properties"][key], "description": text}.items()))
    for name in ("Invariant", "Claim"):  # Either may be just the check's name.
        full = definitions[name]
        definitions[name] = {"anyOf": [{"enum": full["properties"]["check"]["enum"]}, full]}
    for name in ("Setup", "Cell"):
        definitions[name]["type"] = ["object", "null"]
    definitions["Reported"]["properties"]["peak_memory"] = {"type": "string", "examples": ["35.21 GB", "OOM"]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _with_subclasses(model: type[Schema]) -> list[type[Schema]]:
    return [model, *(each for child in model.__subclasses__() for each in _with_subclasses(child))]


def _key_docstrings(model: type[Schema]) -> Iterator[tuple[str, str]]:
    """Pydantic can read them too, but only on import, which costs every command a tenth of its start."""
    for owner in (each for each in reversed(model.__mro__) if issubclass(each, Schema)):
        (definition,) = ast.parse(inspect.getsource(owner)).body
        for pair in pairwise(ast.iter_child_nodes(definition)):
            match pair:
                case ast.AnnAssign(ast.Name(key)), ast.Expr(ast.Constant(str(text))) if key in model.model_fields:
                    yield key, inspect.cleandoc(text)
