"""Finds the `config.json` of a transformers model, beside the case or on the hub. Nothing else is fetched."""

import json
import re
from functools import cache
from pathlib import Path

from repro.utils import paths
from repro.utils.errors import CannotRun
from repro.utils.text import suggest
from repro.utils.yaml_file import Location, YamlFile

_CONFIG = "config.json"
_MAX_BYTES = 2**20


def config_file_name(stated: str) -> str:
    """Return the name under which the config travels with a case. Given such a name, this returns the same."""
    stem = re.sub(r"[^A-Za-z0-9_.+]+", "-", stated.removesuffix(".json"))[-90:].strip(".+-")
    return f"{stem}.json" if stem else _CONFIG


def read_config(stated: str, document: YamlFile, place: Location) -> str:
    """Return the text of the config that a case names at `place` by a file, a folder or a name on the hub."""
    try:
        path = document.path.parent / stated
        if not (path.exists() or stated.endswith(".json")):
            path = _download(stated)
        path = path / _CONFIG if path.is_dir() else path
        if path.stat().st_size > _MAX_BYTES or not path.is_file():
            raise ValueError(f"{path} is not a file of at most {_MAX_BYTES // 2**20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise document.error(place, f"{error.filename} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise document.error(place, f"{path} is not UTF-8 text") from None
    except ValueError as error:
        raise document.error(place, str(error)) from None


@cache
def _download(name: str) -> Path:
    """Return the config in the hub's own cache. Raise ValueError if the name is at fault, and else CannotRun."""
    from huggingface_hub import errors, hf_hub_download  # Few cases need it, and importing it takes time.

    remedy = f"put its {_CONFIG} beside the case and name that"
    try:
        return Path(hf_hub_download(name, _CONFIG))
    except errors.HFValidationError:
        raise ValueError(f"'{name}' is neither a file or folder beside the case, nor a name on the hub") from None
    except (errors.LocalEntryNotFoundError, ConnectionError):
        raise CannotRun(f"the hub did not give the config of {name}; check the network, or {remedy}") from None
    except errors.HfHubHTTPError:
        message = f"the hub gives no {_CONFIG} for '{name}'; check the name, set HF_TOKEN if it is gated, or {remedy}"
        raise ValueError(message) from None


def hub_name_of(model: str, document: YamlFile, place: Location) -> str:
    """Return the name on the hub of the model that a LitGPT config was made from."""
    if "/" in model:
        return model
    hub_names = {
        name: alias
        for path in sorted(paths.LOCKS.glob("*.models.json"))
        for name, entry in json.loads(path.read_text(encoding="utf-8"))["models"].items()
        for alias in entry["aliases"]
        if "/" in alias
    }
    if hub_name := next((alias for name, alias in hub_names.items() if name.casefold() == model.casefold()), None):
        return str(hub_name)
    raise document.error(place, f"use_hf: LitGPT has no name on the hub for '{model}'; {suggest(model, hub_names)}")
