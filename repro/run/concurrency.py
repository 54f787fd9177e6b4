"""Which launches may run side by side."""

from repro.case.schema import Case
from repro.models.litgpt.memory_estimate import estimate
from repro.protocol.records import CONTEXT_BYTES
from repro.results.run_spec import RERUN, VALUES
from repro.run.jobs import Launch
from repro.run.plan import Plan, VariantPlan

ALONE = 1.0
_RESERVED_PER_ALLOCATED = 1.12
_LIGHT_MODEL_BYTES = 50e6
_IMPORT_BYTES, _RANK_BYTES = 0.6e9, 0.3e9
"""For torch and Thunder, which forked ranks share; and with room to spare, for each light rank."""
_VIRTUAL_RANK_BYTES = 3e9
"""A LitGPT model of any size on the virtual GPU, with its compilers, and with room to spare."""


def at_once(plan: Plan) -> int:
    """Unless the user says, two where all are light: one then trains while the other imports or waits."""
    if plan.options.jobs:
        return plan.options.jobs
    patient = plan.loaded.case.timeout >= Case.model_fields["timeout"].default
    launches = [(each, launch) for each in plan.variants for launch in each.launches]
    here = plan.scale_spec.values_on_cpu and not plan.site.has_nodes
    return 2 if here and patient and len(launches) > 1 and all(_is_light(plan, *each) for each in launches) else 1


def _is_light(plan: Plan, planned: VariantPlan, launch: Launch) -> bool:
    """Never a workload or a script, which may be of any size, and may use a fixed port or file."""
    if launch.model is not None and launch.job.virtual_gpu:
        return plan.machine.spare_bytes >= 2 * _VIRTUAL_RANK_BYTES
    if launch.model is None or launch.job.measuring:
        return False
    _, per_rank = estimate(launch.model.sized, planned.variant)
    needed = 2 * (_IMPORT_BYTES + launch.job.ranks * _RANK_BYTES)
    return per_rank <= _LIGHT_MODEL_BYTES and needed <= plan.machine.spare_bytes


def share_of(plan: Plan, planned: VariantPlan, launch: Launch) -> float:
    """How much of the machine the launch is expected to take. The report's figures decide nothing but this."""
    jobs = at_once(plan)
    if plan.site.launcher == "slurm":  # Slurm gives each job GPUs of its own.
        return 0.0
    if plan.scale_spec.values_on_cpu:
        return 1 / jobs
    if jobs == 1 or plan.scale_spec.is_as_reported or launch.name in (VALUES, RERUN) or "step_time" in plan.jobs.checks:
        return ALONE
    figures = [each.peak_memory for each in plan.loaded.case.reported if each.cell == planned.variant.cell]
    sizes = sorted(each for each in figures if isinstance(each, int))
    if not sizes or launch.model is None:
        return 1 / jobs
    depth = (launch.model.sized["n_layer"] + 4) / (launch.model.full["n_layer"] + 4)  # The head and the loss too.
    expected = sizes[len(sizes) // 2] * depth * _RESERVED_PER_ALLOCATED + CONTEXT_BYTES
    return float(min(ALONE, expected / plan.jobs.gpu_bytes))
