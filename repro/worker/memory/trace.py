"""Runs one step under the CUDA allocator's own history, which sees compiled code as well as eager."""

from __future__ import annotations

import inspect
import pickle
import re
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from repro.protocol.records import Breakdown, MemoryKind, Phase
from repro.worker import operators
from repro.worker.memory.attribution import Label, Mark, ModuleCode, Sighting, attribute
from repro.worker.memory.origins import Origin, Origins
from repro.worker.train import Trainer
from repro.worker.wrapped_model import local_part


def trace_step(trainer: Trainer, step: int, dump: Path | None) -> Breakdown:
    enter = trainer.enter
    marks: list[Mark] = []

    def mark_phase(phase: Phase, step: int | None) -> None:
        """`attribute` finds these one-byte allocations in the history by this function's name."""
        # From the first forward to the last backward, FSDP may leave gathered copies in the parameters' places.
        at_rest = not marks or phase in ("optimizer", "record")
        marks.append(_mark(phase, trainer, at_rest))
        torch.UntypedStorage(1, device=trainer.subject.device)
        enter("record", None)  # This step is ours, so a failure in it is not the variant's.

    before = torch.cuda.memory._snapshot()["segments"]
    torch.cuda.memory._record_memory_history(stacks="python")
    trainer.enter, lookout = mark_phase, _Lookout(trainer.subject.device)
    job = trainer.subject.task.job
    # nvFuser compiles for a new length on threads that could not enter Python, since it holds the interpreter's lock.
    with nullcontext() if job.uses_thunder and job.training.dynamic_lengths else operators.observing(lookout):
        trainer.accumulate(step)
        trainer.update(step)
    mark_phase("record", None)
    trainer.enter = enter
    trainer.output = None  # What their graph still holds was saved for backward, and is seen to go now.
    snapshot = torch.cuda.memory._snapshot()
    torch.cuda.memory._record_memory_history(enabled=None)
    if dump:
        dump.write_bytes(pickle.dumps(snapshot))

    blocks = [block for segment in before for block in segment["blocks"] if block["state"] == "active_allocated"]
    alive = {block["address"]: block["requested_size"] for block in blocks}
    subject = trainer.subject
    history, origins = (
        snapshot["device_traces"][subject.device.index],
        Origins(subject.compiler.outputs(subject.module)),
    )
    return attribute(alive, history, marks, _module_code(trainer), lookout.sightings, origins)


class _Lookout:
    """An observer of operators, which notes each tensor that one returns."""

    def __init__(self, device: torch.device) -> None:
        self.sightings: list[Sighting] = []
        self._device = device
        self._before = self._allocations()
        self._thread = threading.local()

    def __call__(self, call: operators.Call, run: Callable[[], Any]) -> Any:
        if getattr(self._thread, "is_in_operator", False):  # The `empty` that an operator calls is not worth naming.
            return run()
        self._thread.is_in_operator = True
        try:
            result = run()
        finally:
            self._thread.is_in_operator = False
        allocations = self._allocations() - self._before
        for tensor in operators.cuda_tensors(result):
            origin = replace(_origin_of(tensor), made_by=call.name, executor="eager")
            self.sightings.append(Sighting(allocations, tensor.untyped_storage().data_ptr(), origin))
        return result

    def _allocations(self) -> int:
        return int(torch.cuda.memory_stats_as_nested_dict(self._device)["allocation"]["all"]["allocated"])


def _origin_of(tensor: torch.Tensor) -> Origin:
    """A view of a part of a storage says nothing of the shape of the whole."""
    elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    shape = tuple(tensor.shape) if tensor.numel() == elements else (elements,)
    return Origin(shape, str(tensor.dtype).removeprefix("torch."))


def _mark(phase: Phase, trainer: Trainer, with_parameters: bool) -> Mark:
    """Return the start of a phase, with the storages that we know by name at this moment."""
    labels: dict[int, Label] = {}
    tensors: dict[int, Origin] = {}

    def label(tensor: object, kind: MemoryKind, module: str) -> None:
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
            address = local_part(tensor).untyped_storage().data_ptr()
            known = labels.get(address, Label(kind, module)).module
            labels[address] = Label(kind, _common_module(known, module))
            tensors[address] = _origin_of(local_part(tensor))

    label(trainer.output, "temporaries", "logits")
    for held in trainer.subject.parameters() if with_parameters else ():
        module = re.sub(r"\.\d+(?=\.|$)", ".*", held.piece.name.rpartition(".")[0])
        label(held.tensor, "parameters", module)
        label(held.tensor.grad, "gradients", module)
        for value in trainer.optimizer.state.get(held.tensor, {}).values():
            label(value, "optimizer state", module)
    for held in trainer.subject.buffers():
        label(held.tensor, "parameters", "buffers")
    return Mark(phase, labels, tensors)


def _common_module(first: str | None, second: str) -> str | None:
    """FSDP keeps several parameters in one storage, which then belongs to the module that has them all."""
    shared = []
    for ours, theirs in zip((first or "").split("."), second.split("."), strict=False):
        if ours != theirs:
            break
        shared.append(ours)
    return ".".join(shared) or None


def _module_code(trainer: Trainer) -> list[ModuleCode]:
    """Where the source of each of the model's own classes lies, to tell a module from a stack frame."""
    classes = {base for module in trainer.subject.model.modules() for base in type(module).__mro__}
    task = trainer.subject.task
    owners = {each.__name__: each for each in classes if each.__module__.startswith(task.package)} | {"loss": task.loss}
    code = []
    for name, owner in owners.items():
        lines, first = inspect.getsourcelines(owner)
        code.append(ModuleCode(name, inspect.getfile(owner), range(first, first + len(lines))))
    return code
