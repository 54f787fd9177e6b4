"""The options of `docker run` for a node, whoever starts it."""

from repro.container.docker_client import LABEL
from repro.launch.base import InImage, LaunchRequest
from repro.launch.site import Limit

_GPU_LIMITS: dict[Limit, int | None] = {"memlock": -1, "stack": 64 * 2**20}


def image_of(request: LaunchRequest) -> InImage:
    assert isinstance(request.stack, InImage), "a site with containers has its stacks in images"
    return request.stack


def run_options(request: LaunchRequest, network: str) -> list[str]:
    """All but the container's name and its GPUs. Nothing of the case is among them: that goes by standard input."""
    # With --init a signal ends the agent. With --rm an engine removes the container even if we are gone.
    options = ["--rm", "--interactive", "--init", "--pull=never", "--log-driver=none"]
    options += [f"--label={LABEL}={request.name}", f"--network={network}"]
    limits = request.site.ulimits
    if request.gpus_per_node:
        options.append("--ipc=host")
        limits = _GPU_LIMITS | limits
    return options + [f"--ulimit={name}={value}" for name, value in limits.items() if value is not None]
