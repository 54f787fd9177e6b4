"""A sketch of every module's output, every gradient and every weight, step by step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from repro.protocol.records import Stage
from repro.worker.probes.history_pool import ZERO, Rows, Share, write_history
from repro.worker.probes.sketch import sketch_of
from repro.worker.probes.snapshot import Read, flat_part
from repro.worker.wrapped_model import WrappedModel, local_part

_ROWS_PER_TENSOR = 4
"""In one step: its gradient, its value, and the outputs of about two modules."""
_WATCHED_PARAMETERS = 10**8
"""The outputs of a larger model take too long to sketch."""


class History:
    """No rank speaks to another before training ends: a further collective could hide a race."""

    def __init__(self, subject: WrappedModel) -> None:
        job, self._subject = subject.task.job, subject
        tensors = len(list(subject.model.named_parameters(remove_duplicate=False)))
        fitting = max(1, job.history_rows // (_ROWS_PER_TENSOR * tensors))
        self._steps: list[Rows] = [{} for _ in range(min(job.training.steps, fitting) + 1 if job.history_rows else 0)]
        # A compiler would trace a hook, and so compile another program than the one under test.
        self._watches = subject.compiler.runs_hooks and subject.plain.parameters <= _WATCHED_PARAMETERS

    @contextmanager
    def outputs(self, step: int, index: int) -> Iterator[None]:
        """Around the forward of micro-batch `index`."""
        with ExitStack() as hooks:
            calls: Counter[str] = Counter()
            for name, module in self._subject.plain.modules.items() if self._watches else ():
                if step < len(self._steps) and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(partial(self._output, step, index, name, calls)))
            yield

    def _output(self, step: int, index: int, name: str, calls: Counter[str], *call: Any) -> None:
        tensors = (each for each in tree_leaves(call[2]) if type(each) is torch.Tensor and each.is_floating_point())
        output = next((each for each in tensors if each.layout == torch.strided and not each.is_nested), None)
        if output is None or torch._C._functorch.is_functorch_wrapped_tensor(output):
            return
        calls[name] += 1
        flat, rows = local_part(output).reshape(-1), self._steps[step]
        sketch = sketch_of(torch, flat, (index * 1021 + calls[name]) << 32)  # A stretch of indices for each call.
        before = rows.get(("forward", name), Share(0, 0, ZERO))
        rows["forward", name] = Share(0, before.elements + len(flat), sketch + before.sketch)  # type: ignore[operator]

    def gradients(self, step: int) -> None:
        self._add(step, "gradients", lambda parameter: parameter.grad)

    def weights(self, step: int) -> None:
        self._add(step, "update", lambda parameter: parameter)

    def _add(self, step: int, stage: Stage, read: Read) -> None:
        for held in self._subject.parameters() if step < len(self._steps) else ():
            piece, tensor = held.piece, read(held.tensor)
            sketch = None if tensor is None else sketch_of(torch, flat_part(piece, tensor), piece.offset)
            self._steps[step][stage, piece.name] = Share(piece.replica, piece.count, sketch)

    def write(self, folder: Path) -> None:
        """Every rank must call this. Rank 0 writes for all."""
        for rows in self._steps if dist.get_rank() else ():
            dist.gather_object(rows, None)
        if self._steps and dist.get_rank() == 0:
            write_history(folder, map(_gather, self._steps))


def _gather(rows: Rows) -> list[Rows]:
    ranks: list[Rows] = [{} for _ in range(dist.get_world_size())]
    dist.gather_object(rows, ranks)
    return ranks
