"""The dimensions in which a case can be made smaller: ranks, steps, model sizes, executors and other settings."""

import os
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any

from repro.case.variant import TIE_EMBEDDINGS
from repro.models.downscale import CPU_SIZES, TargetSizes, downscale, first_layers
from repro.models.litgpt.model import LitGptModel
from repro.run.plan import Plan, VariantPlan
from repro.search.expanded_case import ExpandedCase
from repro.utils.text import count

Point = dict[str, int]
"""One choice in each dimension, by the dimension's name. Choice 0 is the smallest, and the last is the original."""
Edit = Callable[[ExpandedCase], None]
"""Changes a case in place."""
Settings = dict[str, Any]
"""The keys of one variant, or of one model config."""

_COUNTS = sorted({*(2**power for power in range(25)), 3, 6})
_WIDTH_KEYS = (
    *("n_embd", "n_head", "n_query_groups", "head_size"),
    *("intermediate_size", "moe_intermediate_size", "latent_attention"),
)
_STEP_FLAGS = ("max_iters", "warmup_iters")


@dataclass(frozen=True)
class Dimension:
    """One way to make a case smaller."""

    name: str
    original: str
    """What the case has, in words."""
    smaller: list[tuple[str, Edit]]
    """The smaller choices, the smallest first. Each has a description and the edit that makes it."""

    def describe(self, choice: int) -> str:
        """Return a choice in words."""
        return self.smaller[choice][0] if choice < len(self.smaller) else self.original


def case_at(point: Point, case: ExpandedCase, dimensions: list[Dimension]) -> ExpandedCase:
    """Return a copy of the case with the point's choices made."""
    edited = deepcopy(case)
    for dimension in dimensions:
        if point[dimension.name] < len(dimension.smaller):
            dimension.smaller[point[dimension.name]][1](edited)
    for variant in edited["variants"].values():
        # A size in `cpu_config` would override the edited one in `config`, so it follows that.
        variant["cpu_config"] = {key: variant["config"].get(key, size) for key, size in variant["cpu_config"].items()}
    return edited


def dimensions_of(case: ExpandedCase, variants: list[VariantPlan], plan: Plan) -> list[Dimension]:
    """Return every dimension in which the case can become smaller, with those that save the most time first."""
    ranks = max(planned.variant.nodes * planned.variant.gpus_per_node for planned in variants)
    dimensions = [_counted("rank", ranks, partial(_edit_variants, partial(_set_ranks, ranks)))]
    if not any(planned.variant.family.trains_itself for planned in variants):
        steps = max(planned.variant.resolved_flags.training.steps for planned in variants)
        dimensions.append(_counted("step", steps, partial(_edit_variants, _set_steps)))
    models = [planned.launches[0].model if plan.runs_on_cpu_only else planned.model for planned in variants]
    configs = [model.sized for model in models if isinstance(model, LitGptModel)]
    if len(configs) == len(variants):
        layers, *sizes = _litgpt_dimensions(dict(zip(case["variants"], configs, strict=True)), ranks)
        # On a virtual GPU a narrower model is no quicker, and its peak would be mostly cuBLAS's workspaces.
        is_virtual = plan.scale_spec.has_virtual_gpu and not plan.runs_on_cpu_only
        dimensions += [layers] if is_virtual else [layers, *sizes]
    dimensions += [*_executor_dimensions(case, variants), *_setting_dimensions(case)]
    return [dimension for dimension in dimensions if dimension.smaller]


def _counted(noun: str, original: int, change: Callable[[int, ExpandedCase], None]) -> Dimension:
    """Return a dimension that is a number of things, such as ranks."""
    smaller: list[tuple[str, Edit]] = [(count(n, noun), partial(change, n)) for n in _COUNTS if n < original]
    return Dimension(f"{noun}s", count(original, noun), smaller)


def _removable(name: str, description: str, remove: Edit) -> Dimension:
    """Return a dimension that is a setting which the case has or does not have."""
    return Dimension(name, description, [("none", remove)])


def _edit_variants(change: Callable[[Any, Settings], None], value: Any, case: ExpandedCase) -> None:
    for variant in case["variants"].values():
        change(value, variant)


def _set_ranks(original_ranks: int, ranks: int, variant: Settings) -> None:
    """Lower the world size, and the global batch with it, so that each rank keeps its number of micro-steps."""
    if batch := variant["flags"].get("global_batch_size"):
        variant["flags"]["global_batch_size"] = max(1, batch // original_ranks) * ranks
    if ranks < variant["nodes"] * variant["gpus_per_node"]:
        nodes = 1 if ranks % variant["gpus_per_node"] else ranks // variant["gpus_per_node"]
        variant["nodes"], variant["gpus_per_node"] = nodes, ranks // nodes


def _set_steps(steps: int, variant: Settings) -> None:
    other_flags = {name: value for name, value in variant["flags"].items() if name not in _STEP_FLAGS}
    variant["flags"] = other_flags | {"max_iters": steps}


def _litgpt_dimensions(configs: dict[str, Settings], ranks: int) -> Iterator[Dimension]:
    """Yield the layers, and then the other sizes of a LitGPT model. `configs` has each variant's whole config."""
    first = next(iter(configs.values()))

    def configure(overrides: Callable[[Settings, Any], Settings], value: Any, case: ExpandedCase) -> None:
        for name, variant in case["variants"].items():
            variant["config"] |= overrides(configs[name], value)

    def downscaled(name: str, keys: tuple[str, ...], targets: list[TargetSizes]) -> Dimension:
        """Return a dimension that changes only `keys`, by the rule that keeps a model's traits. The first names it."""

        def overrides(config: Settings, target: TargetSizes) -> Settings:
            return {key: size for key, size in downscale(config, {ranks}, target).items() if key in keys}

        targets_by_size = {overrides(first, target)[keys[0]]: target for target in targets}
        sizes = [size for size in sorted(targets_by_size) if size < first[keys[0]]]
        smaller: list[tuple[str, Edit]] = [
            (f"a {name} of {size}", partial(configure, overrides, targets_by_size[size])) for size in sizes
        ]
        return Dimension(name, f"a {name} of {first[keys[0]]}", smaller)

    def pad_vocabulary(case: ExpandedCase) -> None:
        multiple = max(variant["nodes"] * variant["gpus_per_node"] for variant in case["variants"].values())
        for name, variant in case["variants"].items():
            size = (configs[name] | variant["config"])["padded_vocab_size"]
            variant["config"]["padded_vocab_size"] = size + -size % multiple

    yield _counted("layer", max(config["n_layer"] for config in configs.values()), partial(configure, first_layers))
    widths = [replace(CPU_SIZES, width=width) for width in _COUNTS if 16 <= width < first["n_embd"]]
    yield downscaled("width", _WIDTH_KEYS, widths)
    lengths = [replace(CPU_SIZES, sequence=n) for n in _COUNTS if 2 <= n < first["block_size"] and n % 3]
    yield downscaled("sequence", ("block_size", "sliding_window_size"), lengths)
    yield downscaled("vocabulary", ("padded_vocab_size",), [CPU_SIZES])
    if first["padded_vocab_size"] % ranks:
        choices: list[tuple[str, Edit]] = [("one that the ranks divide", pad_vocabulary)]
        yield Dimension("indivisible vocabulary", "an indivisible vocabulary", choices)


def _executor_dimensions(case: ExpandedCase, variants: list[VariantPlan]) -> Iterator[Dimension]:
    """Yield a dimension for each of Thunder's executors but `torch`, which can run whatever the others would."""
    from_flags = {planned.variant.name: planned.variant.resolved_flags.compiler.executors for planned in variants}

    def remove(executor: str, edited: ExpandedCase) -> None:
        for name, variant in edited["variants"].items():
            if executor in (executors := variant["executors"] or from_flags[name]):
                variant["executors"] = [other for other in executors if other != executor] or ["torch"]

    lists = [variant["executors"] or from_flags[name] for name, variant in case["variants"].items()]
    for executor in dict.fromkeys(name for names in lists for name in names if name != "torch"):
        description = "Thunder's default executors" if executor == "default" else f"the executor {executor}"
        yield _removable(f"executor {executor}", description, partial(remove, executor))


def _setting_dimensions(case: ExpandedCase) -> Iterator[Dimension]:
    """Yield a dimension for each stated flag and environment variable, for tied weights, and for start and batches."""

    def remove(section: str, key: str, variant: Settings) -> None:
        variant[section].pop(key, None)
        if key == "compile":
            variant["executors"] = None

    is_removable: dict[str, Callable[[str], bool]] = {
        "flags": lambda key: key not in _STEP_FLAGS,
        "env": lambda key: key not in os.environ,  # The ranks would inherit it, and it would seem needless.
        "config": lambda key: key == TIE_EMBEDDINGS,
    }
    for section in is_removable:
        stated = [pair for variant in case["variants"].values() for pair in variant[section].items()]
        for key in filter(is_removable[section], dict(stated)):
            values = ", ".join(dict.fromkeys(str(value) for name, value in stated if name == key))
            edit = partial(_edit_variants, partial(remove, section), key)
            yield _removable(f"{section}.{key}", f"{key}: {values}", edit)
    for key in (key for key in ("start", "batches") if key in case):
        yield _removable(key, f"{key}: {case[key]}", methodcaller("pop", key))
