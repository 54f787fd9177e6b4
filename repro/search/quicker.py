"""Cuts a plan on the virtual GPU down to what a search needs, since a search runs it many times."""

from dataclasses import replace

from repro.run.plan import Plan, make_plan

FEW_LAYERS = 2


def quicker(plan: Plan, layers: int | None = None) -> Plan:
    """Return the plan with only the variants that the report's claims need, and with at most `layers` layers."""
    options = replace(plan.options, claimed_only=plan.scale_spec.has_virtual_gpu, layers=layers)
    return plan if options == plan.options else make_plan(options, plan.machine)


def has_layers_to_spare(plan: Plan) -> bool:
    """Return whether the excess may show on fewer layers. One that is judged by a GPU's size cannot."""
    case = plan.loaded.case
    ratios = {invariant.check for invariant in case.invariants if invariant.max_ratio is not None}
    claimed = {claim.check for claim in case.bug.claims} if case.bug else plan.jobs.checks
    models = [planned.model for planned in plan.variants]
    is_deep = all(model and model.full["n_layer"] > FEW_LAYERS for model in models)
    return plan.scale_spec.has_virtual_gpu and is_deep and claimed <= ratios
