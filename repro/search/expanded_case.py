"""Spells out every key of a case for each variant, so that a search can edit it, and writes such a case to a file."""

import shutil
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from repro.case.flags import Flags
from repro.case.invariants import Claim
from repro.case.load import load_case
from repro.case.schema import Executor
from repro.case.source import copies_folder
from repro.case.variant import TIE_EMBEDDINGS
from repro.case.write import case_text
from repro.protocol.io import write_text
from repro.protocol.job import FORMAT, OptimizerConfig
from repro.registry.checks import COMPLETES
from repro.results.finding import Finding
from repro.results.reader import LaunchRecords
from repro.results.run_spec import UNLIMITED
from repro.run.plan import Plan, VariantPlan
from repro.verdict.judge import Verdict
from repro.verdict.status import candidates, claim_matches

ExpandedCase = dict[str, Any]
"""The data of a case file in which no variant inherits anything."""

_MERGED_KEYS = ("config", "cpu_config", "env", "flags")
"""The keys whose mappings a variant merges with the case's. Any other key replaces the case's value."""
_FLAGS_STATED_ELSEWHERE = ("model_name", "use_hf", "n_layers", "block_size")
"""These are written as `model` or `hf_model`, and under `config`."""


def expand_case(plan: Plan, verdict: Verdict) -> tuple[ExpandedCase, list[VariantPlan]]:
    """Return the case with only the cell, variants and invariants that its first claim needs, and those variants."""
    case, met = plan.loaded.case, _met_claims(plan, verdict)
    invariants = [invariant for invariant in case.invariants if invariant.check in {claim.check for claim in met}]
    cell = [planned for planned in plan.variants if planned.variant.cell == next(iter(met.values())).cell]
    names, reference = {finding.variant for finding in met.values()}, cell[0].variant.name
    if any(invariant.compares for invariant in invariants):  # A comparison needs the reference and one other variant.
        names |= {planned.variant.name for planned in cell[: 2 if names == {reference} else 1]}
    variants = [planned for planned in cell if planned.variant.name in names]
    bug = case.bug.model_dump(exclude_defaults=True) if case.bug else {}
    bug["violates"] = [
        claim.model_dump(exclude_none=True, exclude={"cell"}) | ({"variant": finding.variant} if variants[1:] else {})
        for claim, finding in met.items()
        if not (claim.spec is COMPLETES and "error" in bug)
    ]
    bug["shows_at"] = [] if plan.scale_spec.is_as_reported or "only_at" in bug else [plan.scale]
    expanded = {
        "format": FORMAT,
        **case.model_dump(include={"title", "issue", "start", "batches", "timeout"}, exclude_defaults=True),
        "date": plan.loaded.day,
        **_gpu_keys(plan),
        "variants": {planned.variant.name: _expand_variant(planned, plan) for planned in variants},
        "invariants": [
            invariant.model_dump(exclude_none=True)
            | ({} if invariant.max is None else {"max": f"{int(invariant.max)} B"})
            for invariant in invariants
        ],
        "bug": _without_empty(bug),
    }
    return expanded, variants


def _met_claims(plan: Plan, verdict: Verdict) -> dict[Claim, Finding]:
    """Return the claims that are met in the same cell as the first one, each with a finding that meets it.

    A case without a bug claims whatever was violated.
    """
    bug, findings = plan.loaded.case.bug, [finding for finding in verdict.findings if finding.role != "control"]
    violated = [finding for finding in findings if finding.result == "violated"]

    def meeting(claim: Claim) -> list[Finding]:
        eligible = candidates(claim, findings) if bug else findings
        same_check = [finding for finding in violated if finding in eligible and finding.check == claim.check]
        return [finding for finding in same_check if claim_matches(claim, finding)] or same_check

    claims = bug.claims if bug else [Claim(check=finding.check) for finding in violated]
    cell = meeting(claims[0])[0].cell
    in_cell = {claim: [finding for finding in meeting(claim) if finding.cell == cell] for claim in claims}
    return {claim: met[0] for claim, met in in_cell.items() if met}


def _gpu_keys(plan: Plan) -> dict[str, Any]:
    case = plan.loaded.case
    if plan.options.gpu:
        return {"gpu": plan.options.gpu}
    return _without_empty({"gpu": case.gpu, "gpu_memory": case.gpu_memory and f"{int(case.gpu_memory)} B"})


def _expand_variant(planned: VariantPlan, plan: Plan) -> dict[str, Any]:
    """Return every key of one variant. On CPU ranks, its `config` has the sizes that really ran."""
    variant, source, flags = planned.variant, planned.variant.source, planned.variant.overrides.flags()
    downscaled = planned.launches[0].model if plan.runs_on_cpu_only else None
    config, stack = downscaled.overrides if downscaled else variant.config, variant.stack
    model = {"file": source.name, "args": source.arguments} if source.family.trains_itself else source.name
    changed_flags = [name for name in flags.changed(*Flags.model_fields) if name not in _FLAGS_STATED_ELSEWHERE]
    return deepcopy(
        {
            "stack": stack.spec.model_dump(exclude_defaults=True) if stack.name == "inline" else stack.name,
            "pins": planned.resolved_stack.pins,
            "nodes": variant.nodes,
            "gpus_per_node": variant.gpus_per_node,
            source.family.case_key: model,
            "files": [name for name in source.files if name != source.name],
            "config": config | ({TIE_EMBEDDINGS: True} if variant.tie_embeddings else {}),
            "cpu_config": variant.cpu_config,
            "dtype": None if variant.dtype == variant.overrides.default_dtype(source.family) else variant.dtype,
            "optimizer": None if variant.optimizer == OptimizerConfig() else asdict(variant.optimizer),
            "flags": {name: getattr(flags, name) for name in changed_flags},
            "executors": variant.overrides.last("executors"),
            "depths": variant.depths,
            "env": variant.env,
        }
    )


def spell_out_executors(case: ExpandedCase, variants: list[VariantPlan], records: Path) -> None:
    """Name the executors that each variant ran with. An executor cannot be left out while `default` brings it back."""
    for planned in variants:
        variant = planned.variant
        for name in (*(launch.name for launch in planned.launches), UNLIMITED):
            main_pass = LaunchRecords(variant.name, records / variant.label / name).passes["main"]
            executors = main_pass.summaries[0].executors_given if main_pass.finished else []
            if executors and set(executors) <= set(get_args(Executor)):
                case["variants"][variant.name]["executors"] = executors


def write_expanded(case: ExpandedCase, variants: list[VariantPlan], path: Path, comments: list[str]) -> None:
    """Write the case to `path`, with its files and the locks of its inline stacks beside it."""
    for planned in variants:
        for name, text in planned.variant.source.files.items():
            write_text(copies_folder(path) / name, text)
    write_text(path, case_text(_with_shared_keys_hoisted(case), comments))
    original_stacks = {planned.variant.name: planned.variant.stack for planned in variants}
    for variant in (variant for variant in load_case(path).variants if variant.stack.name == "inline"):
        new, old = variant.stack, original_stacks[variant.name]
        for source, target in (
            (old.lock_path, new.lock_path),
            (old.for_gpus().lock_path, new.for_gpus().lock_path),
            (old.catalogue_path, new.catalogue_path),
        ):
            if source.exists():
                shutil.copyfile(source, target)


def _with_shared_keys_hoisted(case: ExpandedCase) -> dict[str, Any]:
    """Return the case with whatever all its variants share stated once, just above `variants`."""
    variants = {name: _without_empty(variant) for name, variant in deepcopy(case["variants"]).items()}
    shared = {}
    for key, value in deepcopy(next(iter(variants.values()))).items():
        if key in _MERGED_KEYS:
            mappings = [variant.get(key, {}) for variant in variants.values()]
            shared[key] = dict(pair for pair in value.items() if all(pair in mapping.items() for mapping in mappings))
            for variant, mapping in zip(variants.values(), mappings, strict=True):
                variant[key] = {name: setting for name, setting in mapping.items() if name not in shared[key]}
        elif key == "stack" or all(variant.get(key) == value for variant in variants.values()):  # A case needs a stack.
            shared[key] = value
            for variant in (variant for variant in variants.values() if variant[key] == value):
                del variant[key]
    head = {key: case[key] for key in list(case)[: list(case).index("variants")]}
    own_keys = {name: _without_empty(variant) for name, variant in variants.items()}
    return head | _without_empty(shared) | case | {"variants": own_keys}


def _without_empty(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value}
