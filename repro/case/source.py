"""What a variant trains: a LitGPT model, a workload or a script, and the keys that each leaves no room for.

The files that a case names. They are read as text, and never run on the host.
"""

import ast
import re
from dataclasses import dataclass, field
from pathlib import Path

from repro.case.flags import Flags
from repro.case.schema import Overrides
from repro.registry.models import MODEL_FAMILIES, ModelFamily
from repro.utils.yaml_file import Location, YamlFile

Setups = list[tuple[Location, Overrides]]

_OF_LITGPT = ("config", "cpu_config", "depths")
_IDLE_KEYS = {"litgpt": ("files",), "workload": _OF_LITGPT, "script": (*_OF_LITGPT, "dtype", "optimizer", "executors")}
_IDLE_FLAGS = {
    "litgpt": (),
    "workload": ("n_layers", "block_size", "dynamic", "micro_batch_size"),
    "script": tuple(name for name in Flags.model_fields if name != "model_name"),
}
_WHY = {
    "litgpt": "a LitGPT model",
    "workload": "a workload, which makes its own model and batches",
    "script": "a script, which runs unchanged; pass it `args`",
}


@dataclass(frozen=True)
class ModelSource:
    kind: str
    name: str
    """Of the LitGPT config, or of the main file."""
    files: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)

    @property
    def family(self) -> ModelFamily:
        return MODEL_FAMILIES[self.kind]


def source_of(document: YamlFile, setups: Setups) -> ModelSource | None:
    """That of the last layer that names one."""
    for place, setup in reversed(setups):
        flag = setup.flags.model_name
        if setup.model and flag and setup.model.casefold() != flag.casefold():
            message = f"model_name '{flag}' contradicts model '{setup.model}'"
            raise document.error((*place, "flags", "model_name"), message)
        stated = {"model": setup.model or flag, "workload": setup.workload, "script": setup.script}
        keys = [key for key, value in stated.items() if value]
        if keys[1:]:
            raise document.error((*place, keys[1]), f"'{keys[0]}' and '{keys[1]}' exclude each other; keep one")
        if not keys:
            continue
        if setup.script:
            source = _with_files("script", setup.script.file, setup.script.args, document, place, setups)
        elif setup.workload:
            source = _with_files("workload", setup.workload, [], document, place, setups)
        else:
            source = ModelSource("litgpt", str(stated["model"]))
        _refuse_idle_keys(source.kind, document, setups)
        return source
    return None


def _with_files(
    kind: str, file: str, arguments: list[str], document: YamlFile, place: Location, setups: Setups
) -> ModelSource:
    name, text = read_file(document, (*place, kind), file)
    check_python(document, (*place, kind), name, text, kind == "workload")
    files = {name: text}
    for layer, setup in setups:
        for index, stated in enumerate(setup.files):
            other, content = read_file(document, (*layer, "files", index), stated)
            if files.setdefault(other, content) != content:
                raise document.error((*layer, "files", index), f"two files are named {Path(stated).name}; rename one")
    return ModelSource(kind, name, files, arguments)


def _refuse_idle_keys(kind: str, document: YamlFile, setups: Setups) -> None:
    for place, setup in setups:
        flags = [name for name in _IDLE_FLAGS[kind] if getattr(setup.flags, name) != Flags.model_fields[name].default]
        keys: list[Location] = [(key,) for key in _IDLE_KEYS[kind] if getattr(setup, key)]
        for key in [*keys, *(("flags", name) for name in flags)]:
            raise document.error((*place, *key), f"'{key[-1]}' does not apply to {_WHY[kind]}")


MOST_BYTES = 2**20
_NEEDED = {"build_model": "build_model()", "make_batch": "make_batch(generator)"}


def copies_folder(case: Path) -> Path:
    """Where a run folder, a bundle or an image keeps them. If it exists, no other place is looked in."""
    return case.with_suffix(".files")


def read_file(document: YamlFile, place: Location, stated: str) -> tuple[str, str]:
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


def check_python(document: YamlFile, place: Location, name: str, text: str, is_workload: bool) -> None:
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
