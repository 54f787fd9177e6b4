"""A plan in the words that a report uses."""

import shlex
from dataclasses import dataclass
from operator import attrgetter

from repro.case.variant import Variant
from repro.models.litgpt.model import SizedModel
from repro.protocol.job import Job
from repro.results.run_spec import MEMORY, VALUES
from repro.run.plan import Plan, VariantPlan
from repro.utils.text import count, gigabytes, listing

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
    issue: str | None = None


def describe(plan: Plan) -> Description:
    jobs = [launch.job for each in plan.variants for launch in each.launches]
    largest: dict[tuple[bool, str], Job] = {}  # Of each kind of launch, the one with the most ranks.
    for job in jobs:
        kind = (job.virtual_gpu is not None, "script" if job.model.kind == "script" else job.backend)
        largest[kind] = max(largest.get(kind, job), job, key=attrgetter("ranks"))
    scale = f"{plan.scale}: " + listing(map(_ranks, largest.values()))
    if plan.site.has_nodes:
        scale += f" on {count(plan.most_nodes, 'node')} (runtime {plan.site.runtime}, launcher {plan.site.launcher})"
    if plan.scale_reason:
        scale += f"; the default here ({plan.scale_reason})"
    return Description(
        title=plan.loaded.case.title,
        scale=scale,
        models=_by_owner(plan, [_models(each) for each in plan.variants]),
        stacks=_by_owner(plan, [[each.resolved_stack.describe()] for each in plan.variants]),
        notes=_by_owner(plan, [_notes(each, plan) for each in plan.variants]),
        rerun=plan.options.arguments(plan.scale),
        issue=plan.loaded.case.issue,
    )


def _ranks(job: Job) -> str:
    if gpu := job.virtual_gpu:
        return f"rank 0 of {job.ranks} on a virtual {gpu.name} of {gigabytes(gpu.memory_bytes)}"
    if job.rank_0_only:
        return f"rank 0 of {job.ranks} behind fake collectives"
    if job.model.kind == "script":  # It picks its own backend.
        return count(job.ranks, "rank")
    ranks = count(job.ranks, f"{job.backend} rank")
    return f"{ranks} sharing the GPU" if job.backend == "gloo" and job.uses_real_gpu else ranks


def _notes(planned: VariantPlan, plan: Plan) -> list[str]:
    meaning = planned.variant.resolved_flags
    asked = {
        "dump_memory_snapshot": meaning.dump_memory_snapshot,
        "gpu": plan.options.gpu or plan.loaded.case.gpu,
        "gpu_memory": plan.loaded.case.gpu_memory,
    }
    idle = [key for key, value in asked.items() if value and plan.runs_on_cpu_only and not planned.skip_reason]
    of_site = [f"the site's {key} has no effect with runtime {plan.site.runtime}" for key in plan.site.idle_keys]
    return meaning.notes + [f"{key} has no effect without a GPU" for key in idle] + of_site


def _models(planned: VariantPlan) -> list[str]:
    source = planned.variant.source
    if source.kind != "litgpt":
        return [f"the {source.kind} {shlex.join([source.name, *source.arguments])}, at its own size"]
    if planned.model is None:
        return [f"{planned.variant.model}; its name and sizes are checked once the stack is installed"]
    if planned.skip_reason:
        return []
    # Reduced depths are not a model of their own: their figures are marked as extrapolated.
    models = {each.name: each.model for each in planned.launches if each.model and each.name in (VALUES, MEMORY)}
    sizes = {name: _size(model) for name, model in (models or {MEMORY: planned.model}).items()}
    if len(set(sizes.values())) == 1:
        return [f"{planned.model.name}, {sizes.popitem()[1]}"]
    return [f"{planned.model.name}, for {name} {size}" for name, size in sizes.items()]


def _size(model: SizedModel) -> str:
    full, sized = model.full, model.sized
    changes = [
        f"{name} {full[key]} -> {sized[key]}" for key, name in _SIZE_NAMES.items() if full.get(key) != sized.get(key)
    ]
    return f"shrunk: {', '.join(changes)}" if changes else "at full size"


def _by_owner(plan: Plan, lines: list[list[str]]) -> list[str]:
    """Each distinct line once, with the cells or variants that it is about unless that is all of them."""
    everyone = [each.variant for each in plan.variants]
    owners: dict[str, list[Variant]] = {}
    for variant, own in zip(everyone, lines, strict=True):
        for line in own:
            owners.setdefault(line, []).append(variant)

    def names(found: list[Variant]) -> str:
        for key in (attrgetter("cell"), attrgetter("name")):
            keys = dict.fromkeys(map(key, found))
            if sum(key(each) in keys for each in everyone) == len(found):
                return listing(keys)
        return listing(each.label for each in found)

    return [line if len(found) == len(everyone) else f"{names(found)}: {line}" for line, found in owners.items()]
