"""A plan in the words that a report uses."""

from dataclasses import dataclass

from repro.base.text import count, listing
from repro.case.model import SizedModel
from repro.run.plan import Plan
from repro.run.scale import HARDWARE

_SIZE_NAMES = {
    "n_layer": "layers",
    "n_embd": "width",
    "n_head": "heads",
    "n_query_groups": "query groups",
    "intermediate_size": "MLP",
    "moe_intermediate_size": "expert MLP",
    "padded_vocab_size": "vocabulary",
    "block_size": "sequence",
    "sliding_window_size": "window",
}


@dataclass(frozen=True)
class Description:
    title: str
    scale: str
    models: list[str]
    stacks: list[str]
    notes: list[str]
    rerun: str
    """The arguments of `repro`."""


def describe(plan: Plan) -> Description:
    hardware = HARDWARE[plan.scale]
    ranks = max(each.variant.meaning.ranks for each in plan.variants)
    scale = f"{plan.scale}: {count(ranks, f'{hardware.backend} rank')}"
    if plan.scale_reason:
        scale += f", the largest scale here ({plan.scale_reason})"
    names = [each.variant.name for each in plan.variants]
    models = [[_model(each.variant.model, each.model)] for each in plan.variants]
    return Description(
        title=plan.loaded.case.title,
        scale=scale,
        models=_by_variant(names, models),
        stacks=_by_variant(names, [[each.software.describe()] for each in plan.variants]),
        notes=_by_variant(names, [each.variant.meaning.notes for each in plan.variants]),
        rerun=plan.options.arguments(plan.scale),
    )


def _model(stated: str, model: SizedModel | None) -> str:
    if model is None:
        return f"{stated}; its name and sizes are checked once the stack is installed"
    changed = [key for key in _SIZE_NAMES if model.full.get(key) != model.sized.get(key)]
    changes = ", ".join(f"{_SIZE_NAMES[key]} {model.full[key]} -> {model.sized[key]}" for key in changed)
    return f"{model.name}, shrunk: {changes}" if changes else f"{model.name}, at full size"


def _by_variant(names: list[str], lines: list[list[str]]) -> list[str]:
    """Each distinct line once, with its variants' names unless it holds for all."""
    owners: dict[str, list[str]] = {}
    for name, own in zip(names, lines, strict=True):
        for line in own:
            owners.setdefault(line, []).append(name)
    return [line if found == names else f"{listing(found)}: {line}" for line, found in owners.items()]
