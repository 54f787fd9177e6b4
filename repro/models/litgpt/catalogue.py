"""The model names and sizes of a LitGPT release, readable without importing it."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repro.stack.interpreter import Interpreter
from repro.stack.spec import Stack
from repro.utils import paths
from repro.utils.cache import cache_part, used
from repro.utils.errors import CannotRun
from repro.utils.text import suggest


@dataclass(frozen=True)
class Catalogue:
    litgpt: str
    defaults: dict[str, Any]
    models: dict[str, dict[str, Any]]

    @classmethod
    def read(cls, path: Path) -> "Catalogue":
        try:
            return cls(**json.loads(path.read_text(encoding="utf-8")))
        except (ValueError, TypeError) as error:
            raise CannotRun(f"{path} is damaged ({error}); delete it, or renew it with `repro lock`") from None

    def find(self, name: str) -> str:
        """LitGPT's own spelling of `name`, which may have an organisation and be in any letter case."""
        spellings = {alias: model for model, entry in reversed(self.models.items()) for alias in entry["aliases"]}
        spellings |= {model: model for model in self.models}
        found = spellings.get(name) or {key.casefold(): model for key, model in spellings.items()}.get(name.casefold())
        if found is None:
            raise ValueError(f"unknown model '{name}' in LitGPT {self.litgpt}; {suggest(name, spellings)}")
        return found

    def config(self, model: str) -> dict[str, Any]:
        return {**self.defaults, **self.models[model]["config"]}


def known_catalogue(stack: Stack | None, litgpt: str | None) -> Catalogue | None:
    """The catalogue of that LitGPT release, if one was shipped, written beside the stack's lock or cached."""
    if litgpt is None:
        return None
    candidates = [
        *([stack.catalogue_path] if stack else []),
        cache_path(litgpt),
        *sorted(paths.LOCKS.glob("*.models.json")),
    ]
    catalogues = (Catalogue.read(path) for path in candidates if path.exists())
    return next((each for each in catalogues if each.litgpt == litgpt), None)


def query_catalogue(interpreter: Interpreter, litgpt: str, path: Path | None = None) -> Catalogue:
    """Ask the installed LitGPT, and keep its answer at `path` or in the cache."""
    path = (path or cache_path(litgpt)).resolve()
    with interpreter.worker("catalogue", str(path)) as command:
        result = subprocess.run(
            command.arguments, cwd=command.folder, env=command.environment, capture_output=True, text=True
        )
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2]
        raise CannotRun(f"LitGPT {litgpt} cannot be imported in this stack: {reason}")
    return Catalogue.read(path)


def cache_path(litgpt: str) -> Path:
    return used(cache_part("catalogues") / f"litgpt-{litgpt}.json")
