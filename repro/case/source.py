"""Finds what a variant trains, and reads the files that it needs. The host never runs those files."""

import ast
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from repro.case.flags import Flags
from repro.case.hf_config import config_file_name, hub_name_of, read_config
from repro.case.schema import Case, Overrides, Script
from repro.registry.models import HUGGING_FACE, LITGPT, MODEL_FAMILIES, ModelFamily
from repro.utils.yaml_file import Location, YamlFile

MAX_FILE_BYTES = 2**20
ASKS_FOR_CUDA = re.compile(r"""\.cuda\b|["'](cuda|nccl)\b|:nccl""")
_CAN_DO_WITHOUT_CUDA = re.compile(r"""is_available|["']gloo["']""")

Sections = list[tuple[Location, Overrides]]
"""The sections of a case that apply to one variant, each with its place in the file: case, cell and variant."""


@dataclass(frozen=True)
class ModelSource:
    """The model, workload or script that a variant trains."""

    family: ModelFamily
    name: str
    """The name of the model, or of the main file."""
    files: dict[str, str] = field(default_factory=dict)
    """The text of the main file and of every file listed under `files`, by name."""
    arguments: list[str] = field(default_factory=list)
    """The command line arguments of a script."""
    gpus: int = 1
    """The least number of virtual GPUs that a script sees."""

    @property
    def needs_cuda(self) -> bool:
        """Whether it is a script that asks for a GPU, and has no sign of a way to do without one."""
        text = self.files[self.name] if self.family.trains_itself else ""
        return bool(ASKS_FOR_CUDA.search(text)) and not _CAN_DO_WITHOUT_CUDA.search(text)


def copies_folder(case: Path) -> Path:
    """Return where a run folder, a bundle or an image keeps a case's files. If it exists, only it is looked in."""
    return case.with_suffix(".files")


def model_source(document: YamlFile, sections: Sections) -> ModelSource | None:
    """Return the model that the last section to name one has, or None if no section names any."""
    by_section = ((place, _stated_models(document, place, section)) for place, section in reversed(sections))
    place, stated = next(((place, stated) for place, stated in by_section if stated), ((), []))
    if not stated:
        return None
    (family, value), *others = stated
    if others:
        second_key = others[0][0].case_key
        raise document.error(
            (*place, second_key), f"'{family.case_key}' and '{second_key}' exclude each other; keep one"
        )
    key = (*place, family.case_key)
    uses_hf = [section.flags.use_hf for _, section in sections if "use_hf" in section.flags.model_fields_set]
    if family is LITGPT and any(uses_hf[-1:]):
        family, value = HUGGING_FACE, hub_name_of(str(value), document, key)
    if isinstance(value, Script):
        source = ModelSource(family, value.file, arguments=value.args, gpus=value.gpus or 1)
    elif family.names_config:
        source = _with_config(family, value, document, key, sections)
    else:
        source = ModelSource(family, value)
    if family.runs_user_code:
        source = _with_files(source, document, key, sections)
    _refuse_inapplicable_keys(family, document, sections)
    return source


def _stated_models(document: YamlFile, place: Location, section: Overrides) -> list[tuple[ModelFamily, str | Script]]:
    """Return each family whose key the section states, with the key's value."""
    values = {family: getattr(section, family.case_key) for family in MODEL_FAMILIES.values()}
    model, flag = values[LITGPT], section.flags.model_name
    if model and flag and model.casefold() != flag.casefold():
        raise document.error((*place, "flags", "model_name"), f"model_name '{flag}' contradicts model '{model}'")
    values[LITGPT] = model or flag
    return [(family, value) for family, value in values.items() if value]


def _refuse_inapplicable_keys(family: ModelFamily, document: YamlFile, sections: Sections) -> None:
    """Raise BadInput for a key or flag that would silently have no effect on a model of this family."""
    every_flag = [name for name in Flags.model_fields if name != "model_name"]
    flags = every_flag if family.trains_itself else family.inapplicable_flags
    for place, section in sections:
        stated: list[Location] = [(key,) for key in family.inapplicable_keys if getattr(section, key)]
        stated += [("flags", name) for name in section.flags.changed(*flags)]
        if stated:
            raise document.error((*place, *stated[0]), f"'{stated[0][-1]}' does not apply to {family.noun}")


def _with_config(
    family: ModelFamily, stated: str, document: YamlFile, place: Location, sections: Sections
) -> ModelSource:
    """Return the source with the text of its config. The case's own copy of that is used if there is one."""
    name, texts = config_file_name(stated), _texts(sections)
    if stated in texts or (copies_folder(document.path) / name).exists():
        return ModelSource(family, name, {name: texts.get(stated) or _read_file(document, place, name, {})[1]})
    return ModelSource(family, name, {name: read_config(stated, document, place)})


def _texts(sections: Sections) -> dict[str, str]:
    return case.texts if isinstance(case := sections[0][1], Case) else {}


def _with_files(source: ModelSource, document: YamlFile, place: Location, sections: Sections) -> ModelSource:
    """Return the source with the text of its main file, and of the files that the sections list."""
    texts = _texts(sections)
    main_name, main_text = _read_file(document, place, source.name, texts)
    _check_python(source.family, document, place, main_name, main_text)
    files = {main_name: main_text}
    for section_place, section in sections:
        for index, stated in enumerate(section.files):
            name, text = _read_file(document, (*section_place, "files", index), stated, texts)
            if files.setdefault(name, text) != text:
                raise document.error((*section_place, "files", index), f"two files are named {name}; rename one")
    return replace(source, name=main_name, files=files)


def _read_file(document: YamlFile, place: Location, stated: str, texts: dict[str, str]) -> tuple[str, str]:
    """Return the bare name and the text of a file that the case names at `place`."""
    name, copies = Path(stated).name, copies_folder(document.path)
    if not re.fullmatch(r"\w[\w .+-]{0,100}", name):
        raise document.error(place, f"'{name}' cannot travel with the case; name it in letters, digits and _ . + -")
    if stated in texts:
        return name, texts[stated]
    path = copies / name if copies.is_dir() else document.path.parent / stated
    try:
        if path.exists() and not path.is_file():
            raise document.error(place, f"{path} is not a file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise document.error(place, f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        return name, path.read_bytes().decode()
    except OSError as error:
        raise document.error(place, f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise document.error(place, f"{path} is not UTF-8 text") from None


def _check_python(family: ModelFamily, document: YamlFile, place: Location, name: str, text: str) -> None:
    """Raise BadInput unless the text is valid Python that defines the functions which the family requires."""
    if family.required_functions and not name.endswith(".py"):
        raise document.error(place, f"a {family.name} is a .py file, and {name} is not")
    try:
        tree = ast.parse(text.encode(), name)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise document.error(place, f"{name} is not valid Python: {error}") from None
    bound_names = {_bound_name(node) for node in ast.walk(tree)}
    for call in family.required_functions:
        if not bound_names & {call.partition("(")[0], "*"}:
            raise document.error(place, f"the {family.name} {name} does not define {call}")


def _bound_name(node: ast.AST) -> str | None:
    """Return the name that a definition, an import or an assignment binds."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.alias):
        return node.asname or node.name
    return node.id if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) else None
