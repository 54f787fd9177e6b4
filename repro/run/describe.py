"""Describes a plan: in the words that a report uses, and with every choice resolved for `repro show`."""

import shlex
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import yaml

from repro.case.variant import Variant
from repro.models.base import SizedModel
from repro.protocol.io import to_jsonable
from repro.protocol.job import Job
from repro.results.run_spec import MEMORY, VALUES
from repro.run.plan import Plan, VariantPlan
from repro.utils.text import count, gigabytes, listing


@dataclass(frozen=True)
class Description:
    """The lines about a run that its reports show. They are stored in `run.json`, for display only."""

    title: str
    scale: str
    models: list[str]
    stacks: list[str]
    notes: list[str]
    rerun: str
    """The arguments of `repro` that repeat the run."""
    issue: str | None = None


def describe(plan: Plan) -> Description:
    """Return the description of a plan, with whatever is known of its stacks and models by now."""
    largest: dict[tuple[bool, str | None], Job] = {}  # For each kind of launch, the job with the most ranks.
    for job in (launch.job for _, launch in plan.launches):
        kind = (job.virtual_gpu is not None, None if job.model.family.trains_itself else job.backend)
        largest[kind] = max(largest.get(kind, job), job, key=attrgetter("ranks"))
    scale = f"{plan.scale}{', rehearsed' if plan.jobs.rehearses else ''}: " + listing(
        map(_describe_ranks, largest.values())
    )
    if plan.site.has_nodes:
        scale += f" on {count(plan.most_nodes, 'node')} (runtime {plan.site.runtime}, launcher {plan.site.launcher})"
    if plan.scale_reason:
        scale += f"; the default here ({plan.scale_reason})"
    return Description(
        title=plan.loaded.case.title,
        scale=scale,
        models=_distinct_lines(plan, [_describe_models(planned) for planned in plan.variants]),
        stacks=_distinct_lines(plan, [[planned.resolved_stack.describe()] for planned in plan.variants]),
        notes=_distinct_lines(plan, [_notes(planned, plan) for planned in plan.variants]),
        rerun=plan.options.arguments(plan.scale),
        issue=plan.loaded.case.issue,
    )


def _describe_ranks(job: Job) -> str:
    if job.virtual_gpu and job.computes_on_virtual_gpu:
        gpus = count(job.virtual_gpu.computing_devices, f"virtual {job.virtual_gpu.name}")
        gpus += " to a node" if job.ranks > job.virtual_gpu.computing_devices else ""
        return f"{count(job.ranks, 'rank')} with {gpus} (the CPU computes their values)"
    if gpu := job.virtual_gpu:
        return f"rank 0 of {job.ranks} on a virtual {gpu.name} of {gigabytes(gpu.memory_bytes)}"
    if job.rank_0_only:
        return f"rank 0 of {job.ranks} behind fake collectives"
    if job.model.family.trains_itself:  # It picks its own backend.
        return count(job.ranks, "rank")
    ranks = count(job.ranks, f"{job.backend} rank")
    return f"{ranks} sharing the GPU" if job.backend == "gloo" and job.uses_real_gpu else ranks


def _notes(planned: VariantPlan, plan: Plan) -> list[str]:
    """Return the notes on the variant's flags, and on every setting that has no effect in this run."""
    flags, site = planned.variant.resolved_flags, plan.site
    gpu_settings = {
        "dump_memory_snapshot": flags.dump_memory_snapshot,
        "gpu": plan.options.gpu or plan.loaded.case.gpu,
        "gpu_memory": plan.loaded.case.gpu_memory,
    }
    notes = (
        [*flags.notes, "the ranks run in a sandbox, with no network"] if plan.loaded.case.sandbox else list(flags.notes)
    )
    if plan.runs_on_cpu_only and not planned.skip_reason:
        notes += [f"{key} has no effect without a GPU" for key, value in gpu_settings.items() if value]
    return notes + [f"the site's {key} has no effect with runtime {site.runtime}" for key in site.idle_keys]


def _describe_models(planned: VariantPlan) -> list[str]:
    """Return a line for each size at which the variant's model is trained."""
    source = planned.variant.source
    if source.family.sizing is None:
        return [f"the {source.family.name} {shlex.join([source.name, *source.arguments])}, at its own size"]
    if planned.model is None:
        return [f"{source.name}; its name and sizes are checked once the stack is installed"]
    if planned.skip_reason:
        return []
    # Reduced depths are not listed as models of their own, since their figures are marked as extrapolated.
    listed = [launch for launch in planned.launches if launch.name in (VALUES, MEMORY)]
    models = {launch.name: launch.model for launch in listed if launch.model} or {MEMORY: planned.model}
    sizes = {name: _describe_size(model) for name, model in models.items()}
    model_name = planned.model.name.removesuffix(".json")
    if len(set(sizes.values())) == 1:
        return [f"{model_name}, {sizes.popitem()[1]}"]
    return [f"{model_name}, for {name} {size}" for name, size in sizes.items()]


def _describe_size(model: SizedModel) -> str:
    changes = model.size_changes()
    return f"shrunk: {', '.join(changes)}" if changes else "at full size"


def _distinct_lines(plan: Plan, lines_by_variant: list[list[str]]) -> list[str]:
    """Return each distinct line once. Unless it is about all variants, it begins with the ones that it is about."""
    everyone = plan.loaded.variants
    subjects: dict[str, list[Variant]] = {}
    for variant, lines in zip(everyone, lines_by_variant, strict=True):
        for line in lines:
            subjects.setdefault(line, []).append(variant)

    def shortest_name(variants: list[Variant]) -> str:
        """Name whole cells, or a variant in all its cells, where that says exactly which variants are meant."""
        for key in (attrgetter("cell"), attrgetter("name")):
            names = dict.fromkeys(map(key, variants))
            if sum(key(variant) in names for variant in everyone) == len(variants):
                return listing(names)
        return listing(variant.label for variant in variants)

    return [
        line if len(variants) == len(everyone) else f"{shortest_name(variants)}: {line}"
        for line, variants in subjects.items()
    ]


def plan_data(plan: Plan) -> dict[str, Any]:
    """Return the plan as the data that `repro show --json` prints."""
    description, spec, case = describe(plan), plan.run_spec(), plan.loaded.case
    variants = {
        planned.variant.label: {
            "stack": planned.resolved_stack.stack.name,
            "pins": planned.resolved_stack.pins,
            "base": plan.site.base_image or planned.resolved_stack.stack.spec.base,
            "nodes": planned.variant.nodes,
            "gpus_per_node": planned.variant.gpus_per_node,
            "env": planned.variant.env,
            "cannot_run": planned.skip_reason,
            "jobs": {
                launch.name: to_jsonable(launch.job) | {"files": list(launch.job.files)} for launch in planned.launches
            },
        }
        for planned in plan.variants
    }
    return {
        "case": spec.case,
        "title": case.title,
        "issue": case.issue,
        "date": str(plan.loaded.day),
        "scale": plan.scale,
        "runs_on": description.scale,
        "runtime": plan.site.runtime,
        "launcher": plan.site.launcher,
        "models": description.models,
        "stacks": description.stacks,
        "stack_match": spec.stack_match,
        "notes": description.notes,
        "invariants": [invariant.model_dump(mode="json", exclude_none=True) for invariant in case.invariants],
        "bug": case.bug and case.bug.model_dump(mode="json", exclude_none=True),
        "gpu": plan.jobs.gpu.name if plan.scale_spec.has_virtual_gpu else plan.options.gpu or case.gpu,
        "gpu_memory": spec.gpu_memory,
        "reported": [row.model_dump(mode="json", exclude_none=True) for row in case.reported],
        "expected": spec.expected,
        "a_pass_is_inconclusive_because": spec.doubts,
        "variants": variants,
    }


def plan_text(plan: Plan) -> str:
    """Return the same data as YAML."""
    return yaml.safe_dump(plan_data(plan), sort_keys=False, default_flow_style=None, width=110, allow_unicode=True)
