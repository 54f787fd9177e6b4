"""The records that the ranks of `repro doctor --site` write. Each is written before the next part is tried."""

from dataclasses import dataclass

NODE_FACTS = "node-facts.json"
GPU_FACTS = "gpu-facts.json"
CONNECTION = "connection.json"
ALL_REDUCE = "all-reduce.json"


@dataclass(frozen=True)
class NodeFacts:
    """What the first rank of a node finds without torch."""

    shared_memory_bytes: int
    """The room in /dev/shm, which is 0 if that cannot be written to."""
    locked_memory_bytes: int | None
    """The limit on locked memory, or None if there is none."""
    unusable_folders: dict[str, str]
    """Why a compiler could not use a folder, by the variable that names the folder."""
    missing_build_tools: list[str]
    interfaces: list[str]
    interface_variables: dict[str, str]
    """The variables that choose among the interfaces, if they are set."""
    rdma_adapters: list[str]
    """The InfiniBand or RoCE adapters that the kernel lists."""
    has_rdma_devices: bool
    """Whether the device files of any adapter can be seen, which in a container they must be given."""


@dataclass(frozen=True)
class GpuFacts:
    """What one rank finds of the driver and of its own GPU."""

    torch: str
    built_for_cuda: tuple[int, int] | None
    """The CUDA release of torch, or None if this is a build for the CPU."""
    driver_cuda: tuple[int, int] | None
    """The newest CUDA release that the driver supports, or None if there is no driver."""
    count: int = 0
    name: str | None = None
    total_bytes: int = 0
    free_bytes: int = 0
    capability: tuple[int, int] | None = None
    error: str | None = None
    """Why the rank could not run a kernel on its GPU."""


@dataclass(frozen=True)
class Connection:
    """Whether a rank could connect to every other rank over TCP."""

    error: str | None


@dataclass(frozen=True)
class AllReduce:
    """What came of an all-reduce with a known result."""

    error: str | None = None
    elements: int = 0
    wrong_elements: int = 0
    seconds: float = 0.0
    """The time that it took once it had been warmed up."""
