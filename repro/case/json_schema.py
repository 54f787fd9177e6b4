"""The JSON Schema of a case, for editors."""

from typing import Any

from repro.case.schema import Case


def case_json_schema() -> dict[str, Any]:
    schema = Case.model_json_schema()
    definitions = schema["$defs"]
    for name in ("Invariant", "Claim"):  # Either may be just the check's name.
        full = definitions[name]
        definitions[name] = {"anyOf": [{"enum": full["properties"]["check"]["enum"]}, full]}
    for name in ("Setup", "Cell"):
        definitions[name]["type"] = ["object", "null"]
    definitions["Reported"]["properties"]["peak_memory"] = {"type": "string", "examples": ["35.21 GB", "OOM"]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
