"""The schema of a case file. docs/cases.md describes its keys, and the docstrings here appear in editors."""

import datetime
import json
import re
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    PositiveFloat,
    Tag,
    create_model,
    model_validator,
)

from repro.case.flags import Flags
from repro.case.invariants import Bug, Invariant, PositiveSize, Reported
from repro.protocol.job import Dtype, OptimizerName, Start
from repro.protocol.virtual_gpu import GpuName, gpu_named
from repro.registry.models import MODEL_FAMILIES, ModelFamily
from repro.stack.spec import Pins, StackSpec
from repro.utils.schema import FORMAT, Schema, key_error

LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def check_name(name: str) -> str:
    """Return the name of a variant or a cell, or raise ValueError if it would not be safe as the name of a folder."""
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
    """The path of the script, relative to the case."""
    args: list[Text] = []
    """Its command line arguments."""
    gpus: Annotated[int, Field(ge=1, le=16)] | None = None
    """The number of virtual GPUs that it sees, if that is more than gpus_per_node, as when it spawns its own ranks."""


class OptimizerChoice(Schema):
    """The optimizer. Its learning_rate and weight_decay are set under `flags`."""

    shorthand: ClassVar[str] = "name"

    name: OptimizerName = "adamw"
    implementation: Literal["fused", "foreach", "loop"] | None = None
    """The default is fused on a GPU, and a loop over the parameters on the CPU."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0
    """The momentum, which only sgd has."""

    @model_validator(mode="after")
    def _check_momentum(self) -> "OptimizerChoice":
        if self.momentum and self.name != "sgd":
            raise key_error("momentum", f"momentum applies to sgd, not to {self.name}")
        return self


def _model_key(family: ModelFamily) -> Any:
    """Return the type and the field of the key that selects a family of models."""
    value_type: Any = (
        Script if family.trains_itself else FileName if family.runs_user_code or family.names_config else str
    )
    return value_type | None, Field(None, description=family.key_description)


if TYPE_CHECKING:
    _ModelKeys = Schema
else:
    _KEYS = {family.case_key: _model_key(family) for family in MODEL_FAMILIES.values()}
    _ModelKeys = create_model("_ModelKeys", __base__=Schema, **_KEYS)


class Overrides(_ModelKeys):
    """The settings of a case, a cell or a variant. What a cell or a variant leaves out, it takes from the case."""

    stack: StackChoice | None = None
    """A shipped stack's name, or pins and a date."""
    pins: Pins = []
    """Versions that replace the stack's."""
    nodes: Count | None = None
    """The number of nodes. The default is 1."""
    gpus_per_node: Count | None = None
    """The number of ranks on each node. The default is 8 if any variant is distributed, and otherwise 1."""
    files: list[FileName] = []
    """Further text files that the workload or the script imports or reads."""
    config: dict[str, Any] = {}
    """Overrides of the model's config, and tie_embeddings."""
    cpu_config: dict[str, Any] = {}
    """The sizes to use on CPU ranks, in place of those that the downscaling rule chooses."""
    dtype: Dtype | None = None
    """The dtype of the parameters. The default is bfloat16, but a workload keeps its own."""
    optimizer: OptimizerChoice | None = None
    """The optimizer. The default is adamw."""
    flags: Flags = Field(default_factory=Flags)
    executors: Annotated[list[Executor], Field(min_length=1)] | None = None
    """Thunder's executors by name, in place of those that `compile` chooses."""
    depths: Annotated[list[Count], AfterValidator(_check_depths)] | None = None
    """At scale one-gpu, measure memory at these three layer counts and extrapolate to the model's."""
    env: Variables = {}
    """Environment variables of the ranks."""


class Cell(Overrides):
    """One row of a matrix. Its settings override those of the case, and a variant's override its own."""

    variants: Annotated[list[str], Field(min_length=1)] | None = None
    """The variants that the cell runs, its reference first. The default is all of them."""


class Case(Overrides):
    """A bug report, or a property to guard, as something that can be run."""

    format: int = FORMAT
    title: Annotated[str, Field(min_length=1)]
    issue: str | None = None
    """The URL of the report."""
    date: datetime.date | None = None
    """Flags mean what they meant on this day. The default is the stack's as_of."""
    stack: StackChoice
    """A shipped stack's name, or pins and a date."""
    start: Start = "shared"
    """own: each variant initializes the model as the benchmark does. shared: all start from one set of weights."""
    batches: Literal["different", "same"] = "different"
    """Whether ranks get different batches. Equal ones, as in the benchmark, hide a missing reduction."""
    timeout: PositiveFloat = 600
    """The seconds that may pass without any rank reaching a new phase, such as forward or backward."""
    sandbox: bool = False
    """Whether the ranks run without the network, the user's files and the user's environment variables."""
    texts: dict[FileName, Text] = {}
    """Files by name, whose text stands in the case itself. A file of that name is then not looked for."""
    variants: Annotated[dict[Name, Overrides], Field(min_length=1)]
    """The ways to train, by name. The first is the reference, with which the others are compared."""
    matrix: dict[Name, Cell] = {}
    """Named cells, each of which runs the variants and is judged on its own."""
    gpu: Annotated[GpuName, BeforeValidator(lambda value: gpu_named(str(value)))] | None = None
    """The reporter's GPU, which a virtual GPU stands in for. By default that is an H100."""
    gpu_memory: PositiveSize | None = None
    """The size of the reporter's GPU, if it is not that of `gpu`."""
    reported: list[Reported] = []
    """The report's own figures, shown beside the measured ones."""
    invariants: list[Invariant]
    """The checks that should hold. `completes` is judged whether or not it is listed."""
    bug: Bug | None = None
    """What the report claims. A case without it expects every invariant to hold."""

    @property
    def resumption(self) -> Invariant | None:
        """The invariant that has the variants save a checkpoint and go on from it, if there is one."""
        return next((invariant for invariant in self.invariants if "checkpoint" in invariant.spec.needs), None)

    def cells(self) -> dict[str | None, list[str]]:
        """Return the names of the variants in each cell. A case without a matrix has one cell, named None."""
        everyone = list(self.variants)
        return {name: cell.variants or everyone for name, cell in self.matrix.items()} or {None: everyone}


def case_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of a case for editors, including the short forms that the reader accepts."""
    # Format 1 published the definition of `Overrides` under the name Setup, and other schemas may refer to it.
    schema = json.loads(json.dumps(Case.model_json_schema()).replace('Overrides"', 'Setup"'))
    definitions = schema["$defs"]
    for name in ("Invariant", "Claim"):  # Either may be just the name of a check.
        mapping = definitions[name]
        definitions[name] = {"anyOf": [{"enum": mapping["properties"]["check"]["enum"]}, mapping]}
    for name in ("Setup", "Cell"):
        definitions[name]["type"] = ["object", "null"]
    definitions["Reported"]["properties"]["peak_memory"] = {"type": "string", "examples": ["35.21 GB", "OOM"]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
