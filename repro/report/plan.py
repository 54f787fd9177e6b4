"""Shows a plan with every choice resolved, for `repro show`."""

from typing import Any

import yaml

from repro.protocol.io import to_jsonable
from repro.run.describe import describe
from repro.run.plan import Plan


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
