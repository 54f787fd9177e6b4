"""Logs the collectives that a script's rank begins, and keeps track of those that have not ended.

Every collective passes through an operator of the namespace `c10d`, whether Python, DDP's reducer or a compiled graph
calls it. A kernel for the dispatch key BackendSelect sees each call and passes it on unchanged.
"""

import sys
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from repro.protocol import records
from repro.protocol.io import append_json
from repro.worker.case_files import CASE_FOLDER
from repro.worker.operators import operators_in

_LOWER_KEYS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_EQUAL_SIZES = {
    "allreduce_": "all_reduce",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "_allgather_base_": "all_gather_into_tensor",
    "_reduce_scatter_base_": "reduce_scatter_tensor",
}
"""The operators whose first tensor must have one size on all ranks, each with its name in `torch.distributed`."""
_OTHER_NAMES = {"allgather_": "all_gather", "alltoall_": "all_to_all", "alltoall_base_": "all_to_all_single"}


@dataclass(eq=False)
class PendingCollective:
    """A collective that has been begun, and is not known to have ended."""

    collective: records.Collective
    timeout: float
    """The seconds after which its process group gives up."""
    work: Any = None
    """Its handle, or None while the operator has not returned."""


class CollectiveLog:
    """Observes the collectives of this process from its creation on."""

    def __init__(self, rank_folder: Path) -> None:
        self._folder, self._lock = rank_folder, threading.Lock()
        self._pending: list[PendingCollective] = []
        self.begun = 0
        self._library, kernel = torch.library.Library("c10d", "IMPL"), torch._disable_dynamo(CollectiveLog._kernel)
        for operator in operators_in("c10d"):
            if any(parameter.name == "process_group" for parameter in operator._schema.arguments):
                self._library.impl(operator, partial(kernel, self, operator), "BackendSelect", with_keyset=True)

    def pending(self) -> list[PendingCollective]:
        """Return the collectives that have not ended, the oldest first, and let go of the others."""
        with self._lock:
            self._pending = [entry for entry in self._pending if entry.work is None or not entry.work.is_completed()]
            return list(self._pending)

    def _kernel(self, operator: Any, keys: Any, /, *arguments: Any, **keywords: Any) -> Any:
        names = [parameter.name for parameter in operator._schema.arguments]
        group = dist.ProcessGroup.unbox(arguments[names.index("process_group")])
        if group not in dist.distributed_c10d._world.pg_names:  # Only groups with a name can be matched between ranks.
            return operator.redispatch(keys & _LOWER_KEYS, *arguments, **keywords)
        entry = PendingCollective(_describe(operator, group, arguments[0]), _timeout_of(group))
        self.pending()
        with self._lock:
            self._pending.append(entry)
            self.begun += 1
            if self.begun <= records.MOST_COLLECTIVES:
                append_json(self._folder / records.COLLECTIVES.format(dist.get_rank()), entry.collective)
        try:
            result = operator.redispatch(keys & _LOWER_KEYS, *arguments, **keywords)
            entry.work = work_in(result)
            return result
        finally:
            if entry.work is None:
                with self._lock:
                    self._pending.remove(entry)


def work_in(result: Any) -> Any:
    """Return the handle among the results of a `c10d` operator, or None if it has none."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None


def script_line(frame: FrameType | None) -> str:
    """Return the innermost line of the case's own files in a stack, as `FILE:LINE`."""
    while frame and Path(frame.f_code.co_filename).parent != CASE_FOLDER:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "no line of the script"


def main_frame() -> FrameType:
    """Return the innermost frame of the main thread. Autograd's own threads have no frame of the script."""
    return sys._current_frames()[threading.main_thread().ident or 0]


def _describe(operator: Any, group: Any, tensors: Any) -> records.Collective:
    while isinstance(tensors, list) and tensors:
        tensors = tensors[0]
    name, size = operator._schema.name.removeprefix("c10d::"), ""
    if name in _EQUAL_SIZES and tensors.layout == torch.strided:
        size = f"{tensors.numel()} {str(tensors.dtype).removeprefix('torch.')}"
    name = (_EQUAL_SIZES | _OTHER_NAMES).get(name, name.strip("_"))
    world = dist.distributed_c10d._world
    is_on_gpu = world.pg_map[group][0] == "nccl" or getattr(tensors, "is_cuda", False)
    ranks = tuple(dist.get_process_group_ranks(group))
    return records.Collective(name, world.pg_names[group], ranks, size, script_line(main_frame()), is_on_gpu)


def _timeout_of(group: Any) -> float:
    """Return the timeout of a process group, or 0 if its backend does not tell."""
    try:
        return float(group._get_backend(torch.device("cpu")).options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return 0
