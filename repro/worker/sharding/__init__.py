"""Ways to spread a model over ranks. A new one is a subclass of `Scheme` and a line in `SCHEMES`."""

from repro.protocol.job import ShardingKind
from repro.worker.sharding.ddp import Ddp
from repro.worker.sharding.fsdp1 import Fsdp1
from repro.worker.sharding.fsdp2 import Fsdp2
from repro.worker.sharding.scheme import Placement, Scheme
from repro.worker.sharding.thunder import ThunderDdp, ThunderFsdp

__all__ = ["SCHEMES", "Placement", "Scheme"]

SCHEMES: dict[ShardingKind, type[Scheme]] = {
    "none": Scheme,
    "ddp": Ddp,
    "fsdp1": Fsdp1,
    "fsdp2": Fsdp2,
    "thunder_ddp": ThunderDdp,
    "thunder_fsdp": ThunderFsdp,
}
