"""A case with every key spelt out for each variant, so that it can be edited; and its way back to a file."""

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
from repro.case.write import case_text
from repro.models.litgpt.config import TIE
from repro.protocol.io import write_text
from repro.protocol.job import OptimizerConfig
from repro.results.reader import LaunchRecords
from repro.results.run_spec import UNLIMITED
from repro.run.plan import Plan, VariantPlan
from repro.utils.schema import FORMAT
from repro.verdict.judge import Verdict
from repro.verdict.status import candidates

ExpandedCase = dict[str, Any]
_MERGED = ("config", "cpu_config", "env", "flags")
_ALWAYS_SPELT = ("model_name", "n_layers", "block_size")
"""As `model` and in `config`."""


def flattened(plan: Plan, verdict: Verdict) -> tuple[ExpandedCase, list[VariantPlan]]:
    """Only the cell, the variants and the invariants that the first violation needs."""
    case, main = plan.loaded.case, [each for each in verdict.findings if each.role == "main"]
    claims = case.bug.claims if case.bug else [Claim(check=each.check) for each in main if each.result == "violated"]

    def meeting(claim: Claim) -> list[Any]:
        found = candidates(claim, main) if case.bug else [each for each in main if each.check == claim.check]
        return [
            e for e in found if e.result == "violated" and (claim.says or "").casefold() in e.summary.casefold()
        ] or [each for each in found if each.result == "violated"]

    cell = meeting(claims[0])[0].cell
    met = {claim: first for claim in claims if (first := next((e for e in meeting(claim) if e.cell == cell), None))}
    invariants = [each for each in case.invariants if each.check in {claim.check for claim in met}]
    planned = [each for each in plan.variants if each.variant.cell == cell]
    names = {each.variant for each in met.values()}
    if any(each.compares for each in invariants):
        names |= {each.variant.name for each in planned[: 1 + (names == {planned[0].variant.name})]}
    planned = [each for each in planned if each.variant.name in names]
    bug = case.bug.model_dump(exclude_defaults=True) if case.bug else {}
    bug["violates"] = [
        claim.model_dump(exclude_none=True, exclude={"cell"}) | ({"variant": found.variant} if planned[1:] else {})
        for claim, found in met.items()
        if not (claim.check == "completes" and "error" in bug)
    ]
    bug["shows_at"] = [] if plan.scale_spec.is_as_reported or "only_at" in bug else [plan.scale]
    flat = {
        "format": FORMAT,
        **case.model_dump(include={"title", "issue", "start", "batches", "timeout"}, exclude_defaults=True),
        "date": plan.loaded.day,
        **_stated_gpu(plan),
        "variants": {each.variant.name: _spelt_out(each, plan) for each in planned},
        "invariants": [
            each.model_dump(exclude_none=True) | ({} if each.max is None else {"max": f"{int(each.max)} B"})
            for each in invariants
        ],
        "bug": {key: value for key, value in bug.items() if value},
    }
    return flat, planned


def _stated_gpu(plan: Plan) -> ExpandedCase:
    case = plan.loaded.case
    if plan.options.gpu:
        return {"gpu": plan.options.gpu}
    size = {"gpu_memory": f"{int(case.gpu_memory)} B"} if case.gpu_memory else {}
    return case.model_dump(include={"gpu"}, exclude_none=True) | size


def _spelt_out(planned: VariantPlan, plan: Plan) -> ExpandedCase:
    variant, source = planned.variant, planned.variant.source
    flags = variant.layers.flags().stated()
    sized = planned.launches[0].model if plan.runs_on_cpu_only else None
    sources = {"litgpt": {"model": source.name}, "workload": {"workload": source.name}}
    return deepcopy(
        {
            "stack": variant.stack.name
            if variant.stack.name != "inline"
            else variant.stack.spec.model_dump(exclude_defaults=True),
            "pins": planned.resolved_stack.pins,
            "nodes": variant.nodes,
            "gpus_per_node": variant.gpus_per_node,
            **sources.get(source.kind, {"script": {"file": source.name, "args": source.arguments}}),
            "files": [each for each in source.files if each != source.name],
            "config": (sized.overrides if sized else variant.config) | ({TIE: True} if variant.tie_embeddings else {}),
            "cpu_config": variant.cpu_config,
            "dtype": None if (source.kind, variant.dtype) == ("litgpt", "bfloat16") else variant.dtype,
            "optimizer": None if variant.optimizer == OptimizerConfig() else asdict(variant.optimizer),
            "flags": {
                name: flags[name]
                for name, field in Flags.model_fields.items()
                if flags.get(name, field.default) != field.default and name not in _ALWAYS_SPELT
            },
            "executors": next((each.executors for _, each in reversed(variant.layers.setups) if each.executors), None),
            "depths": variant.depths,
            "env": variant.env,
        }
    )


def spell_out_executors(flat: ExpandedCase, planned: list[VariantPlan], records: Path) -> None:
    """Name the executors that each variant ran with. An executor cannot be left out while `default` brings it back."""
    for variant, launch in ((item.variant, launch) for item in planned for launch in item.launches):
        for name in (launch.name, UNLIMITED):
            trained = LaunchRecords(variant.name, records / variant.label / name).passes["main"]
            given = trained.summaries[0].executors_given if trained.finished else []
            if given and set(given) <= set(get_args(Executor)):
                flat["variants"][variant.name]["executors"] = given


def factored(flat: ExpandedCase) -> ExpandedCase:
    """With what all variants share said once."""
    variants = {
        name: {key: value for key, value in each.items() if value} for name, each in deepcopy(flat["variants"]).items()
    }
    first, shared = deepcopy(next(iter(variants.values()))), {}
    for key, value in first.items():
        if key in _MERGED:
            common = {
                k: v for k, v in value.items() if all((k, v) in e.get(key, {}).items() for e in variants.values())
            }
            shared[key] = common
            for each in variants.values():
                each[key] = {k: v for k, v in each.get(key, {}).items() if k not in common}
        elif key == "stack" or all(each.get(key) == value for each in variants.values()):
            shared[key] = value
            for each in (each for each in variants.values() if each[key] == value):
                del each[key]
    own = {name: {key: value for key, value in each.items() if value} for name, each in variants.items()}
    keys = list(flat)
    head, tail = (
        {key: flat[key] for key in part}
        for part in (keys[: keys.index("variants")], keys[keys.index("variants") + 1 :])
    )
    return head | {key: value for key, value in shared.items() if value} | {"variants": own} | tail


def write_flat(flat: ExpandedCase, planned: list[VariantPlan], path: Path, comments: list[str]) -> None:
    """With its files and locks beside it."""
    for each in planned:
        for name, text in each.variant.source.files.items():
            write_text(copies_folder(path) / name, text)
    write_text(path, case_text(factored(flat), comments))
    originals = {each.variant.name: each.variant.stack for each in planned}
    for variant in (each for each in load_case(path).variants if each.stack.name == "inline"):
        ours, theirs = variant.stack, originals[variant.name]
        for source, target in (
            (theirs.lock_path, ours.lock_path),
            (theirs.for_gpus().lock_path, ours.for_gpus().lock_path),
            (theirs.catalogue_path, ours.catalogue_path),
        ):
            if source.exists():
                shutil.copyfile(source, target)
