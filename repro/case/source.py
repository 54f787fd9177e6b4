"""What a variant trains: a LitGPT model, a workload or a script, and the keys that each leaves no room for."""

from dataclasses import dataclass, field
from pathlib import Path

from repro.base.document import Document, Location
from repro.case.files import check_python, read_file
from repro.case.flags import Flags
from repro.case.schema import Setup
from repro.contract.job import ModelKind

Setups = list[tuple[Location, Setup]]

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
class Source:
    kind: ModelKind
    name: str
    """Of the LitGPT config, or of the main file."""
    files: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)


def source_of(document: Document, setups: Setups) -> Source | None:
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
            source = Source("litgpt", str(stated["model"]))
        _refuse_idle_keys(source.kind, document, setups)
        return source
    return None


def _with_files(
    kind: ModelKind, file: str, arguments: list[str], document: Document, place: Location, setups: Setups
) -> Source:
    name, text = read_file(document, (*place, kind), file)
    check_python(document, (*place, kind), name, text, kind == "workload")
    files = {name: text}
    for layer, setup in setups:
        for index, stated in enumerate(setup.files):
            other, content = read_file(document, (*layer, "files", index), stated)
            if files.setdefault(other, content) != content:
                raise document.error((*layer, "files", index), f"two files are named {Path(stated).name}; rename one")
    return Source(kind, name, files, arguments)


def _refuse_idle_keys(kind: ModelKind, document: Document, setups: Setups) -> None:
    for place, setup in setups:
        flags = [name for name in _IDLE_FLAGS[kind] if getattr(setup.flags, name) != Flags.model_fields[name].default]
        keys: list[Location] = [(key,) for key in _IDLE_KEYS[kind] if getattr(setup, key)]
        for key in [*keys, *(("flags", name) for name in flags)]:
            raise document.error((*place, *key), f"'{key[-1]}' does not apply to {_WHY[kind]}")
