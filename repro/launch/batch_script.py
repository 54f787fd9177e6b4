"""Writes the Slurm batch script that starts an agent on every node. No text from the case is ever part of it."""

import shlex

from repro.launch.agent.messages import MARK
from repro.launch.base import LaunchRequest
from repro.launch.runtimes import WrappedCommand
from repro.protocol import records
from repro.registry import load

AGENT_INPUT = "orders.stream"
"""The host appends its messages to this file, and srun passes them on to every node."""
_JOBS_GPUS = (
    '$(uuids=$(nvidia-smi --id="${CUDA_VISIBLE_DEVICES:-none}" --query-gpu=uuid --format=csv,noheader 2>/dev/null)'
    ' && echo "$uuids" | paste -sd, - || echo "$SLURM_STEP_GPUS")'
)
"""The UUIDs of the GPUs that a program would use in the job step, or Slurm's numbers if the driver does not say.

Slurm's numbers follow its own configuration, which need not list the GPUs in the driver's order.
"""


def batch_script(request: LaunchRequest) -> str:
    """Return the script that runs an agent on every node, in the way that the site's runtime wraps it."""
    agent: WrappedCommand = load(request.site.runtime_spec.wrapper)(request, "$SLURM_NODEID", _JOBS_GPUS)
    directives = [
        f"--job-name={request.name}",
        f"--nodes={request.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={request.ranks_per_node}",
        *([f"--gres=gpu:{request.gpus_per_node}"] if request.gpus_per_node else []),
        "--no-requeue",
        f"--output={records.LAUNCH_LOG}",
        "--open-mode=append",
    ]
    # The other nodes live on when one fails, so that the host can tell which failed first.
    options = ["--kill-on-bad-exit=0", "--wait=0", "--input=all", "--output=node-%t.stream", "--error=node-%t.log"]
    options.append("--export=ALL")  # After `sbatch --export=NONE`, srun would drop the script's own variables too.
    options += [*agent.srun_options, *map(shlex.quote, request.site.options.srun)]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {directive}" for directive in directives),
        "",
        "node() {",
        *(f"  {line}" for line in _task(agent)),
        "}",
        "",
        *agent.preparation,
        f'srun --cpus-per-task="$SLURM_CPUS_PER_TASK" {" ".join(options)} \\',
        f'  bash -c "$(declare -f node); node" < <(exec tail -c +1 -f -s 0.2 --pid=$$ {AGENT_INPUT})',
    ]
    return "\n".join(lines) + "\n"


def _task(agent: WrappedCommand) -> list[str]:
    """Return the lines that each node runs.

    An NFS client holds back what is written to an open file for half a minute, during which the node would seem to be
    silent. So the task flushes its output every second. That loop ends with the task, whose /proc folder then goes.
    """
    return [
        'while sync -d "/proc/$$/fd/1"; do sleep 1; done </dev/null >/dev/null 2>&1 &',
        *agent.lines,
        'sync -d "/proc/$$/fd/2" 2>/dev/null',
        # Slurm does not keep each task's exit code, so the task prints it as an `AgentExited` message.
        f"""printf '\\n{MARK}{{"kind": "gone", "code": %d, "oom_kills": %d}}\\n' "$code" "${{kills:-0}}\"""",
    ]
