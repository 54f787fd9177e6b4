"""The ways to distribute a model over ranks. A new one is a subclass of `ParallelStrategy` and a row here."""

from repro.protocol.job import ShardingKind
from repro.worker.parallel.base import ParallelStrategy
from repro.worker.parallel.pytorch import Ddp, Fsdp1, Fsdp2
from repro.worker.parallel.thunder import ThunderDdp, ThunderFsdp

STRATEGIES: dict[ShardingKind, type[ParallelStrategy]] = {
    "none": ParallelStrategy,
    "ddp": Ddp,
    "fsdp1": Fsdp1,
    "fsdp2": Fsdp2,
    "thunder_ddp": ThunderDdp,
    "thunder_fsdp": ThunderFsdp,
}
