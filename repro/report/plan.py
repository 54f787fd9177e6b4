"""`repro show`: a plan with every choice resolved."""

from typing import Any

import yaml

from repro.protocol.io import to_jsonable
from repro.run.describe import describe
from repro.run.plan import Plan


def plan_data(plan: Plan) -> dict[str, Any]:
    about, question, case = describe(plan), plan.question(), plan.loaded.case
    variants = {
        each.variant.label: {
            "stack": each.resolved_stack.stack.name,
            "pins": each.resolved_stack.pins,
            "base": plan.site.base_image or each.resolved_stack.stack.spec.base,
            "nodes": each.variant.nodes,
            "gpus_per_node": each.variant.gpus_per_node,
            "env": each.variant.env,
            "cannot_run": each.skip_reason,
            "jobs": {
                launch.name: to_jsonable(launch.job) | {"files": list(launch.job.files)} for launch in each.launches
            },
        }
        for each in plan.variants
    }
    return {
        "case": question.case,
        "title": case.title,
        "issue": case.issue,
        "date": str(plan.loaded.day),
        "scale": plan.scale,
        "runs_on": about.scale,
        "runtime": plan.site.runtime,
        "launcher": plan.site.launcher,
        "models": about.models,
        "stacks": about.stacks,
        "stack_match": question.stack_match,
        "notes": about.notes,
        "invariants": [each.model_dump(mode="json", exclude_none=True) for each in case.invariants],
        "bug": case.bug and case.bug.model_dump(mode="json", exclude_none=True),
        "gpu": plan.jobs.gpu.name if plan.scale_spec.has_virtual_gpu else plan.options.gpu or case.gpu,
        "gpu_memory": question.gpu_memory,
        "reported": [each.model_dump(mode="json", exclude_none=True) for each in case.reported],
        "expected": question.expected,
        "a_pass_is_inconclusive_because": question.doubts,
        "variants": variants,
    }


def plan_text(plan: Plan) -> str:
    return yaml.safe_dump(plan_data(plan), sort_keys=False, default_flow_style=None, width=110, allow_unicode=True)
