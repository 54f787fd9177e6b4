"""The tables of everything that the project is meant to gain more of: checks, scales, model families and launchers.

A row says what its subject needs and can do, and names its code by an import path, so that reading a table imports
nothing else. Other modules ask a row for these properties, and never compare its name. This package uses only the
standard library, because the worker imports it too.
"""

from importlib import import_module
from typing import Any


def load(path: str) -> Any:
    """Import and return the object that a row names as `package.module:name`."""
    module, _, name = path.partition(":")
    return getattr(import_module(module), name)
