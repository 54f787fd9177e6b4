"""The families of model that a case can train. A new one is a file in `repro/worker/models/` and a row here."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ModelFamily:
    """One way for a case to name a model, and what the host and the worker need to know about such models."""

    name: str
    """The `kind` of the model in `job.json`."""
    case_key: str
    """The key of a case that selects this family. Its value names a model or a file."""
    key_description: str
    """What that value is, for the JSON Schema of a case."""
    noun: str
    """What messages call a model of this family, as in "'files' does not apply to a LitGPT model"."""
    adapter: str | None
    """The import path of the worker's `ModelAdapter`, or None if the case's own file runs the training loop."""
    sizing: str | None = None
    """The import path of the host's `SizedModel`, or None if the model always runs at its own size."""
    packages: tuple[str, ...] = ()
    """The packages that the stack must have, besides torch."""
    adds_packages: bool = False
    """A stack that does not name these packages gets them, as of its own date."""
    runs_user_code: bool = False
    """The value of `case_key` is a Python file, which travels with the case and may have any size or side effect."""
    names_config: bool = False
    """The value of `case_key` leads to a `config.json`, which is read with the case and travels with it."""
    has_any_modules: bool = False
    """Its models may hold any module, such as dropout or a ReLU, and so calibration watches what they do."""
    required_functions: tuple[str, ...] = ()
    """The functions that this file must define, written as calls."""
    inapplicable_keys: tuple[str, ...] = ()
    """The keys of a case that would have no effect, and are refused."""
    inapplicable_flags: tuple[str, ...] = ()
    """The flags that would have no effect, and are refused. If the family has no adapter, all are."""
    default_dtype: Literal["bfloat16", "float32"] | None = None
    """None leaves the model in the dtype in which it was built."""
    initializes_like_benchmark: bool = False
    """With `start: own`, its initial weights depend on the wrapper, which may also build it on the meta device."""
    is_measured_from_meta: bool = False
    """To measure its memory under FSDP2, it is built on the meta device, so that no rank ever holds all of it."""
    has_measured_tolerances: bool = False
    """The default tolerances were measured on this family, so exceeding one on CPU ranks is a violation."""
    depth_key: str | None = None
    """The key of its config that holds the number of layers."""
    output_modules: tuple[str, ...] = ("lm_head",)
    """The modules that are taken to run last in the forward, wherever the model defines them."""

    @property
    def trains_itself(self) -> bool:
        """Whether the case's file runs unchanged, with its own training loop, devices and process group."""
        return self.adapter is None


_SIZE_KEYS = ("config", "cpu_config", "depths")

LITGPT = ModelFamily(
    name="litgpt",
    case_key="model",
    key_description="The name of a LitGPT config.",
    noun="a LitGPT model",
    adapter="repro.worker.models.litgpt:LitGpt",
    sizing="repro.models.litgpt.model:LitGptModel",
    packages=("litgpt",),
    inapplicable_keys=("files",),
    default_dtype="bfloat16",
    initializes_like_benchmark=True,
    has_measured_tolerances=True,
    depth_key="n_layer",
)
"""The family of Thunder's benchmark, which the flag `model_name` selects too."""

HUGGING_FACE = ModelFamily(
    name="huggingface",
    case_key="hf_model",
    key_description="In place of a model: a transformers model, as its name on the hub, a folder or a config.json.",
    noun="a transformers model",
    adapter="repro.worker.models.huggingface:HuggingFace",
    sizing="repro.models.huggingface:HuggingFaceModel",
    packages=("transformers",),
    adds_packages=True,
    names_config=True,
    has_any_modules=True,
    inapplicable_keys=("files",),
    default_dtype="bfloat16",
    is_measured_from_meta=True,
    depth_key="n_layer",
)
"""The family that the flag `use_hf` selects too."""

WORKLOAD = ModelFamily(
    name="workload",
    case_key="workload",
    key_description="In place of a model: a Python file beside the case, with build_model() and make_batch().",
    noun="a workload, which makes its own model and batches",
    adapter="repro.worker.models.workload:Workload",
    runs_user_code=True,
    has_any_modules=True,
    required_functions=("build_model()", "make_batch(generator)"),
    inapplicable_keys=_SIZE_KEYS,
    inapplicable_flags=("n_layers", "block_size", "dynamic", "micro_batch_size", "sequence_parallel", "use_hf"),
)

_ROWS = [
    LITGPT,
    HUGGING_FACE,
    WORKLOAD,
    ModelFamily(
        name="script",
        case_key="script",
        key_description="In place of a model: a script with its own training loop, which every rank runs unchanged.",
        noun="a script, which runs unchanged; pass it `args`",
        adapter=None,
        runs_user_code=True,
        inapplicable_keys=(*_SIZE_KEYS, "dtype", "optimizer", "executors"),
    ),
]

MODEL_FAMILIES = {family.name: family for family in _ROWS}
