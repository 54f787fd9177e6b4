"""A case file.

The JSON Schema of a case, for editors.
"""

import ast
import datetime
import inspect
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, PositiveFloat, Tag, model_validator

from repro.case.flags import Flags
from repro.case.invariants import Bug, Invariant, PositiveSize, Reported
from repro.protocol.job import Dtype, OptimizerName, Start
from repro.protocol.virtual_gpu import GpuName, gpu_named
from repro.stack.spec import Pins, StackSpec
from repro.utils.schema import FORMAT, Schema, key_error

LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,63}", name):
        raise ValueError("a name is up to 64 letters, digits and the signs _ . + -, and begins with no sign")
    return name


def _check_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("not the name of an environment variable")
    if name in LAUNCHER_VARIABLES:
        raise ValueError("the launcher sets this variable; use nodes and gpus_per_node")
    return name


def _check_depths(depths: list[int]) -> list[int]:
    if len(depths) != 3 or len(set(depths)) != 3:
        raise ValueError("give three different layer counts, such as [2, 3, 4]")
    return sorted(depths)


Name = Annotated[str, AfterValidator(check_name)]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Variables = dict[Annotated[str, AfterValidator(_check_variable)], Text]
Executor = Literal[
    "default",
    "apex",
    "cudnn",
    "cudnn_layernorm",
    "fa3",
    "nvfuser",
    "sdpa",
    "torch",
    "torchcompile",
    "torchcompile_cat",
    "torchcompile_xentropy",
]
Count = Annotated[int, Field(ge=1, le=4096)]
StackChoice = Annotated[
    Annotated[str, Tag("<name>")] | Annotated[StackSpec, Tag("<inline>")],
    Discriminator(lambda value: "<name>" if isinstance(value, str) else "<inline>"),
]
FileName = Annotated[str, Field(pattern=r"^[^\x00]+$")]


class Script(Schema):
    """A reporter's own script, run unchanged on every rank."""

    shorthand: ClassVar[str] = "file"

    file: FileName
    """Relative to the case."""
    args: list[Text] = []


class OptimizerChoice(Schema):
    """learning_rate and weight_decay are flags."""

    shorthand: ClassVar[str] = "name"

    name: OptimizerName = "adamw"
    implementation: Literal["fused", "foreach", "loop"] | None = None
    """By default fused on a GPU and a loop on the CPU."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0
    """Of sgd."""

    @model_validator(mode="after")
    def _check_momentum(self) -> "OptimizerChoice":
        if self.momentum and self.name != "sgd":
            raise key_error("momentum", f"momentum applies to sgd, not to {self.name}")
        return self


class Overrides(Schema):
    """One way to run the case. What it leaves out, it takes from the case."""

    stack: StackChoice | None = None
    """A shipped stack's name, or pins and a date."""
    pins: Pins = []
    """Versions that replace the stack's."""
    nodes: Count | None = None
    """1 by default."""
    gpus_per_node: Count | None = None
    """By default 8 where any variant is distributed, and otherwise 1."""
    model: str | None = None
    """The name of a LitGPT config."""
    workload: FileName | None = None
    """In place of a model: a Python file beside the case, with build_model() and make_batch(generator)."""
    script: Script | None = None
    """In place of a model: a script that trains by itself."""
    files: list[FileName] = []
    """Further text files that the workload or the script imports or reads."""
    config: dict[str, Any] = {}
    """Overrides of the LitGPT config, and tie_embeddings."""
    cpu_config: dict[str, Any] = {}
    """Sizes that replace those of the shrinking rule at scale cpu."""
    dtype: Dtype | None = None
    """By default bfloat16, and for a workload its own."""
    optimizer: OptimizerChoice | None = None
    """adamw by default."""
    flags: Flags = Field(default_factory=Flags)
    executors: Annotated[list[Executor], Field(min_length=1)] | None = None
    """Thunder's executors by name, in place of those that `compile` chooses."""
    depths: Annotated[list[Count], AfterValidator(_check_depths)] | None = None
    """At scale one-gpu, measure memory at these three layer counts and extrapolate to the model's."""
    env: Variables = {}
    """Environment variables of the ranks."""


class Cell(Overrides):
    """One row of a matrix. It lies between the case and the variants."""

    variants: Annotated[list[str], Field(min_length=1)] | None = None
    """The variants that it runs, its reference first. By default all."""


class Case(Overrides):
    """A bug report, or a property to guard, as something that can be run."""

    format: int = FORMAT
    title: Annotated[str, Field(min_length=1)]
    issue: str | None = None
    """The report's address."""
    date: datetime.date | None = None
    """Flags mean what they meant on this day. By default the stack's as_of."""
    stack: StackChoice
    """A shipped stack's name, or pins and a date."""
    start: Start = "shared"
    """own: each variant initializes the model as the benchmark does. shared: all start from one set of weights."""
    batches: Literal["different", "same"] = "different"
    """Whether ranks get different batches. Equal ones, as in the benchmark, hide a missing reduction."""
    timeout: PositiveFloat = 600
    """The seconds that may pass with no rank reaching a new phase."""
    variants: Annotated[dict[Name, Overrides], Field(min_length=1)]
    """The first is the reference."""
    matrix: dict[Name, Cell] = {}
    """Named cells, each of which runs the variants and is judged on its own."""
    gpu: Annotated[GpuName, BeforeValidator(lambda value: gpu_named(str(value)))] | None = None
    """The reporter's GPU, which a virtual GPU stands in for. By default that is an H100."""
    gpu_memory: PositiveSize | None = None
    """The size of the reporter's GPU, if it is not that of `gpu`."""
    reported: list[Reported] = []
    """The report's own figures, shown beside the measured ones."""
    invariants: list[Invariant]
    """`completes` is judged whether or not it is listed."""
    bug: Bug | None = None
    """Without it, the case expects every invariant to hold."""

    def cells(self) -> dict[str | None, list[str]]:
        """The variants of each cell. A case with no matrix has the one cell None."""
        cells: dict[str | None, list[str]] = {
            name: cell.variants or list(self.variants) for name, cell in self.matrix.items()
        }
        return cells or {None: list(self.variants)}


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
    for name in ("Overrides", "Cell"):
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
