"""The ways in which a case can be made smaller."""

import os
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from repro.models.litgpt.config import TIE
from repro.models.litgpt.downscale import CPU, TargetSizes, first_layers
from repro.models.litgpt.downscale import downscale as smaller_config
from repro.run.plan import Plan, VariantPlan
from repro.search.expanded_case import ExpandedCase
from repro.utils.text import count

Point = dict[str, int]
"""A choice in each dimension. 0 is the smallest."""
Edit = Callable[[ExpandedCase], None]
_COUNTS = sorted({*(2**power for power in range(25)), 3, 6})
_OF_WIDTH = (
    "n_embd",
    "n_head",
    "n_query_groups",
    "head_size",
    "intermediate_size",
    "moe_intermediate_size",
    "latent_attention",
)
_OF_STEPS = ("max_iters", "warmup_iters")


@dataclass(frozen=True)
class Dimension:
    name: str
    original: str
    smaller: list[tuple[str, Edit]]
    """The smallest first, each with its description."""

    def describe(self, choice: int) -> str:
        return self.smaller[choice][0] if choice < len(self.smaller) else self.original


def at(point: Point, flat: ExpandedCase, dimensions: list[Dimension]) -> ExpandedCase:
    edited = deepcopy(flat)
    for dimension in dimensions:
        for _, edit in dimension.smaller[point[dimension.name] :][:1]:
            edit(edited)
    for variant in edited["variants"].values():
        if variant["cpu_config"]:  # Its sizes are in `config` by now, which the rule for CPUs would cut down again.
            variant["cpu_config"] = {
                key: variant["config"].get(key, each) for key, each in variant["cpu_config"].items()
            }
    return edited


def dimensions_of(flat: ExpandedCase, planned: list[VariantPlan], plan: Plan) -> list[Dimension]:
    """Those that save most time first."""
    ranks = max(each.variant.nodes * each.variant.gpus_per_node for each in planned)
    found = [_counted("ranks", "rank", ranks, _each(partial(_set_ranks, ranks)))]
    if all(each.variant.source.kind != "script" for each in planned):
        steps = max(each.variant.resolved_flags.training.steps for each in planned)
        found.append(_counted("steps", "step", steps, _each(_set_steps)))
    models = [each.launches[0].model if plan.runs_on_cpu_only else each.model for each in planned]
    if configs := [each.sized for each in models if each]:
        sized = dict(zip(flat["variants"], configs, strict=True)) if len(configs) == len(planned) else {}
        of_models = list(_of_models(sized, ranks)) if sized else []
        # On a virtual GPU a narrower model is no quicker, and its peak would be mostly cuBLAS's workspaces.
        is_virtual = plan.scale_spec.has_virtual_gpu and not plan.runs_on_cpu_only
        found += [dimension for dimension in of_models if dimension.name == "layers" or not is_virtual]
    return [each for each in [*found, *_of_settings(flat, planned)] if each.smaller]


def _each(change: Callable[[Any, ExpandedCase], None]) -> Callable[[Any, ExpandedCase], None]:
    def to_all(value: Any, flat: ExpandedCase) -> None:
        for variant in flat["variants"].values():
            change(value, variant)

    return to_all


def _counted(
    name: str, noun: str, original: int, change: Callable[[int, ExpandedCase], None], least: int = 1
) -> Dimension:
    smaller: list[tuple[str, Edit]] = [(count(n, noun), partial(change, n)) for n in _COUNTS if least <= n < original]
    return Dimension(name, count(original, noun), smaller)


def _set_ranks(most: int, ranks: int, variant: ExpandedCase) -> None:
    """Each rank keeps its number of micro-steps."""
    if batch := variant["flags"].get("global_batch_size"):
        variant["flags"]["global_batch_size"] = max(1, batch // most) * ranks
    if ranks < variant["nodes"] * variant["gpus_per_node"]:
        nodes = 1 if ranks % variant["gpus_per_node"] else ranks // variant["gpus_per_node"]
        variant["nodes"], variant["gpus_per_node"] = nodes, ranks // nodes


def _set_steps(steps: int, variant: ExpandedCase) -> None:
    variant["flags"] = {name: each for name, each in variant["flags"].items() if name not in _OF_STEPS} | {
        "max_iters": steps
    }


def _of_models(sized: dict[str, ExpandedCase], ranks: int) -> Iterator[Dimension]:
    """`sized` has each variant's whole config."""

    def configure(overrides: Callable[[ExpandedCase, Any], ExpandedCase], value: Any, flat: ExpandedCase) -> None:
        for name, variant in flat["variants"].items():
            variant["config"] |= overrides(sized[name], value)

    def by_rule(keys: tuple[str, ...], config: ExpandedCase, target: TargetSizes) -> ExpandedCase:
        return {key: each for key, each in smaller_config(config, {ranks}, target).items() if key in keys}

    def sizes(name: str, keys: tuple[str, ...], targets: list[TargetSizes]) -> Dimension:
        """By the rule that keeps a model's traits."""
        by_size = {by_rule(keys, first, each)[keys[0]]: each for each in targets}
        edit = partial(configure, partial(by_rule, keys))
        smaller: list[tuple[str, Edit]] = [
            (f"a {name} of {size}", partial(edit, by_size[size])) for size in sorted(by_size) if size < first[keys[0]]
        ]
        return Dimension(name, f"a {name} of {first[keys[0]]}", smaller)

    first = next(iter(sized.values()))
    yield _counted("layers", "layer", max(each["n_layer"] for each in sized.values()), partial(configure, first_layers))
    widths = [TargetSizes(n, CPU.vocabulary, CPU.sequence, None) for n in _COUNTS if 16 <= n < first["n_embd"]]
    yield sizes("width", _OF_WIDTH, widths)
    lengths = [
        TargetSizes(CPU.width, CPU.vocabulary, n, None) for n in _COUNTS if 2 <= n < first["block_size"] and n % 3
    ]
    yield sizes("sequence", ("block_size", "sliding_window_size"), lengths)
    yield sizes("vocabulary", ("padded_vocab_size",), [CPU])
    if first["padded_vocab_size"] % ranks:

        def divisible(flat: ExpandedCase) -> None:
            multiple = max(each["nodes"] * each["gpus_per_node"] for each in flat["variants"].values())
            for name, variant in flat["variants"].items():
                size = (sized[name] | variant["config"])["padded_vocab_size"]
                variant["config"]["padded_vocab_size"] = size + -size % multiple

        yield Dimension(
            "indivisible vocabulary", "an indivisible vocabulary", [("one that the ranks divide", divisible)]
        )


def _of_settings(flat: ExpandedCase, planned: list[VariantPlan]) -> Iterator[Dimension]:
    def remove(section: str, key: str, variant: ExpandedCase) -> None:
        variant[section].pop(key, None)
        if key == "compile":
            variant["executors"] = None

    def optional(name: str, text: str, edit: Edit) -> Dimension:
        return Dimension(name, text, [("none", edit)])

    def without(executor: str, edited: ExpandedCase) -> None:
        for each in planned:
            variant = edited["variants"][each.variant.name]
            if executor in (executors := variant["executors"] or each.variant.resolved_flags.compiler.executors):
                variant["executors"] = [other for other in executors if other != executor] or ["torch"]

    lists = (
        flat["variants"][item.variant.name]["executors"] or item.variant.resolved_flags.compiler.executors
        for item in planned
    )
    executors = (name for names in lists for name in names if name != "torch")
    for executor in dict.fromkeys(executors):
        text = "Thunder's default executors" if executor == "default" else f"the executor {executor}"
        yield optional(f"executor {executor}", text, partial(without, executor))
    for section, keys in (("flags", None), ("env", None), ("config", (TIE,))):
        stated = [each for variant in flat["variants"].values() for each in variant[section].items()]
        for key in (each for each in dict(stated) if each not in _OF_STEPS and each in (keys or (each,))):
            if section == "env" and key in os.environ:  # The ranks would inherit it, and it would seem needless.
                continue
            values = ", ".join(dict.fromkeys(str(value) for name, value in stated if name == key))
            yield optional(f"{section}.{key}", f"{key}: {values}", partial(_each(partial(remove, section)), key))
    for key in (each for each in ("start", "batches") if each in flat):
        yield optional(key, f"{key}: {flat[key]}", partial(_drop, key))


def _drop(key: str, flat: ExpandedCase) -> None:
    del flat[key]
