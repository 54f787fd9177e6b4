"""Lists the installed LitGPT's configs for the host, which cannot import it."""

from __future__ import annotations

import dataclasses
import json
from importlib.metadata import version
from pathlib import Path

from litgpt.config import Config, name_to_config

from repro.protocol.io import write_text


def write_catalogue(path: Path) -> None:
    fields = [field for field in dataclasses.fields(Config) if field.name not in ("name", "hf_config")]
    defaults = {field.name: None if field.default is dataclasses.MISSING else field.default for field in fields}
    models = []
    for name, config in name_to_config.items():
        hub = config.get("hf_config", {})
        aliases = [hub["name"], f"{hub['org']}/{hub['name']}"] if "org" in hub else []
        entry = {
            "aliases": [alias for alias in aliases if alias != name],
            "config": {key: value for key, value in config.items() if key in defaults},
        }
        models.append(f"{json.dumps(name)}: {json.dumps(entry)}")
    # One model to a line keeps the diff between two releases readable.
    head = f'"litgpt": {json.dumps(version("litgpt"))},\n"defaults": {json.dumps(defaults)}'
    write_text(path, "{\n" + head + ',\n"models": {\n' + ",\n".join(models) + "\n}}\n")
