"""The files that a case names. They are read as text, and never run on the host."""

import ast
import re
from pathlib import Path

from repro.base.document import Document, Location

MOST_BYTES = 2**20
_NEEDED = {"build_model": "build_model()", "make_batch": "make_batch(generator)"}


def copies_folder(case: Path) -> Path:
    """Where a run folder, a bundle or an image keeps them. If it exists, no other place is looked in."""
    return case.with_suffix(".files")


def read_file(document: Document, place: Location, stated: str) -> tuple[str, str]:
    """Its bare name and its text."""
    name, copies = Path(stated).name, copies_folder(document.path)
    if not re.fullmatch(r"\w[\w .+-]{0,100}", name):
        raise document.error(place, f"'{name}' cannot travel with the case; name it in letters, digits and _ . + -")
    path = copies / name if copies.is_dir() else document.path.parent / stated
    try:
        if path.exists() and not path.is_file():
            raise document.error(place, f"{path} is not a file")
        if path.stat().st_size > MOST_BYTES:
            raise document.error(place, f"{path} is larger than the limit of {MOST_BYTES // 2**20} MiB")
        return name, path.read_bytes().decode()
    except OSError as error:
        raise document.error(place, f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise document.error(place, f"{path} is not UTF-8 text") from None


def check_python(document: Document, place: Location, name: str, text: str, is_workload: bool) -> None:
    if is_workload and not name.endswith(".py"):
        raise document.error(place, f"a workload is a .py file, and {name} is not")
    try:
        tree = ast.parse(text.encode(), name)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise document.error(place, f"{name} is not valid Python: {error}") from None
    bound = {_bound_name(node) for node in ast.walk(tree)}
    for function, call in _NEEDED.items():
        if is_workload and not bound & {function, "*"}:
            raise document.error(place, f"the workload {name} does not define {call}")


def _bound_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.alias):
        return node.asname or node.name
    return node.id if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) else None
