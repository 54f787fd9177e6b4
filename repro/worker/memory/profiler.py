"""Runs a pass that measures memory and time.

The job's own steps give the peaks and the step times. Anything that could disturb those figures, such as tracing
allocations or collecting garbage, happens in extra steps after them.
"""

import gc
import inspect
import math
import os
import pickle
import re
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from repro.protocol import records
from repro.protocol.io import append_json, write_json
from repro.protocol.job import Job, ProfilingConfig
from repro.worker import operators
from repro.worker.memory.attribution import (
    BlockLabel,
    ModuleCode,
    OriginFinder,
    PhaseMark,
    ReturnedTensor,
    TensorOrigin,
    attribute,
)
from repro.worker.models.base import dtype_name, local_tensor
from repro.worker.rank_log import RankLog
from repro.worker.train import PhaseLogger, Trainer, TrainingObserver, TrainingState
from repro.worker.wrapped_model import WrappedModel

_WATCHDOG_SECONDS = 0.3
"""The pause after each step on a virtual GPU, where a step takes no time.

torch holds a collective's tensors until its watchdog, which looks every 0.1 s, has seen the collective end. Without
the pause, the tensors of several steps would be held at once.
"""


def profile(model: WrappedModel, config: ProfilingConfig, log: RankLog) -> None:
    """Record the peaks and times of the job's steps, then the breakdown and the growth if `config` asks for them."""
    log.enter("optimizer")
    trainer, phases, meter = Trainer(model), PhaseLogger(log), _PeakMeter(log)
    meters = [meter] if model.device.type == "cuda" else []
    trainer.run(*meters, phases, _StepTimer(model.job, log))

    extra_step = model.job.training.steps + 1
    if config.explain or config.dump_snapshot:
        dump_path = log.folder / records.MEMORY_SNAPSHOT if config.dump_snapshot else None
        garbage = _collect_garbage()
        write_json(log.pass_folder / records.BREAKDOWN, _trace_step(trainer, extra_step, log, dump_path))
        # If the traced step left garbage too, then every step does, and it belongs in the figure.
        if garbage and not _collect_garbage():
            meter.write_record(garbage)
    growth_steps = range(extra_step, extra_step + config.growth_steps)
    trainer.run(phases, _GrowthSampler(model, trainer.state, log), steps=growth_steps)


class _StepTimer(TrainingObserver):
    """Records how long each step takes."""

    def __init__(self, job: Job, log: RankLog) -> None:
        self._job, self._log = job, log

    def on_step_begin(self, step: int) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, step: int) -> None:
        self._log.write_step(records.Step(step, math.nan, [], time.perf_counter() - self._began))
        if self._job.virtual_gpu and self._job.ranks > 1:
            time.sleep(_WATCHDOG_SECONDS)


class _PeakMeter(TrainingObserver):
    """Records the peak GPU memory of each phase. The largest is what `max_memory_allocated` gives if never reset."""

    def __init__(self, log: RankLog) -> None:
        self._log, self._phase = log, "setup"
        self._peaks: dict[str, int] = {}
        self._reserved = 0

    def on_phase(self, phase: records.Phase, step: int | None) -> None:
        self._peaks[self._phase] = max(self._peaks.get(self._phase, 0), torch.cuda.max_memory_allocated())
        self._reserved = max(self._reserved, torch.cuda.max_memory_reserved())
        torch.cuda.reset_peak_memory_stats()
        self._phase = f"first {phase}" if step == 1 else phase

    def on_finish(self) -> None:
        self.on_phase("record", None)
        self._log.enter("record")
        self.write_record(garbage=0)

    def write_record(self, garbage: int) -> None:
        """Write the peaks, with the bytes of them that were uncollected garbage."""
        write_json(self._log.pass_folder / records.MEMORY, records.MemoryRecord(self._peaks, self._reserved, garbage))


class _GrowthSampler(TrainingObserver):
    """Records what is still allocated after each step, once garbage has been collected."""

    def __init__(self, model: WrappedModel, state: TrainingState, log: RankLog) -> None:
        self._on_gpu, self._state, self._log = model.device.type == "cuda", state, log

    def on_step_end(self, step: int) -> None:
        self._state.output = None
        gc.collect()
        device_bytes = torch.cuda.memory_stats()["requested_bytes.all.current"] if self._on_gpu else None
        host_bytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        sample = records.GrowthSample(device_bytes, host_bytes, len(gc.get_objects()))
        append_json(self._log.pass_folder / records.GROWTH, sample)


def _collect_garbage() -> int:
    """Collect garbage, and return the bytes of GPU memory that only reference cycles were holding."""
    before = torch.cuda.memory_allocated()
    gc.collect()
    return int(before - torch.cuda.memory_allocated())


def _trace_step(trainer: Trainer, step: int, log: RankLog, dump_path: Path | None) -> records.Breakdown:
    """Take one step under the CUDA allocator's history, which sees compiled code too, and explain its peak."""
    model, job = trainer.model, trainer.job
    segments = torch.cuda.memory._snapshot()["segments"]
    torch.cuda.memory._record_memory_history(stacks="python")
    marker, spotter = _PhaseMarker(model, trainer.state, log), _TensorSpotter(model.device)
    # nvFuser compiles for a new length on threads that could not enter Python, since it holds the interpreter's lock.
    with nullcontext() if job.uses_thunder and job.training.dynamic_lengths else operators.observing(spotter):
        trainer.run(marker, steps=[step])
    marker.mark_phase("record")
    trainer.state.output = None  # Whatever its graph still holds was saved for backward, and is now seen to be freed.
    snapshot = torch.cuda.memory._snapshot()
    torch.cuda.memory._record_memory_history(enabled=None)
    if dump_path:
        dump_path.write_bytes(pickle.dumps(snapshot))

    blocks = [block for segment in segments for block in segment["blocks"] if block["state"] == "active_allocated"]
    existing = {block["address"]: block["requested_size"] for block in blocks}
    history = snapshot["device_traces"][model.device.index]
    origins = OriginFinder(model.compiler.trace_outputs(model.module))
    return attribute(existing, history, marker.marks, _module_code(model), spotter.returned, origins)


class _PhaseMarker(TrainingObserver):
    """Marks the start of each phase in the allocator's history, and notes which storages have a known purpose then."""

    def __init__(self, model: WrappedModel, state: TrainingState, log: RankLog) -> None:
        self._model, self._state, self._log = model, state, log
        self.marks: list[PhaseMark] = []

    def on_phase(self, phase: records.Phase, step: int | None) -> None:
        self.mark_phase(phase)

    def mark_phase(self, phase: records.Phase) -> None:
        """Allocate one byte as a marker. `attribute` finds it in the history by the name of this function."""
        mark = PhaseMark(phase, {})
        _label(mark, self._state.output, "temporaries", "logits")
        # From the first forward to the last backward, FSDP may leave gathered copies in the parameters' places.
        if not self.marks or phase in ("optimizer", "record"):
            self._label_parameters(mark)
        for shard in self._model.buffers():
            _label(mark, shard.tensor, "parameters", "buffers")
        self.marks.append(mark)
        torch.UntypedStorage(1, device=self._model.device)
        self._log.enter("record")  # The worker added this step, so a failure in it is not the variant's.

    def _label_parameters(self, mark: PhaseMark) -> None:
        for shard in self._model.parameters():
            module = re.sub(r"\.\d+(?=\.|$)", ".*", shard.spec.name.rpartition(".")[0])  # All layers count as one.
            _label(mark, shard.tensor, "parameters", module)
            _label(mark, shard.tensor.grad, "gradients", module)
            for value in self._state.optimizer.state.get(shard.tensor, {}).values():
                _label(mark, value, "optimizer state", module)


def _label(mark: PhaseMark, tensor: object, kind: records.MemoryKind, module: str) -> None:
    """Note the purpose of a CUDA tensor's storage in the mark.

    FSDP keeps several parameters in one storage, which then belongs to the module that contains them all.
    """
    if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
        address = local_tensor(tensor).untyped_storage().data_ptr()
        earlier = mark.labels.get(address, BlockLabel(kind, module)).module or ""
        pairs = zip(earlier.split("."), module.split("."), strict=False)
        common = ".".join(name for name, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        mark.labels[address] = BlockLabel(kind, common or None)
        mark.tensors[address] = _origin_of(local_tensor(tensor))


class _TensorSpotter:
    """An operator observer that notes each CUDA tensor that an operator returns."""

    def __init__(self, device: torch.device) -> None:
        self.returned: list[ReturnedTensor] = []
        self._device = device
        self._earlier_allocations = self._allocations()
        self._thread = threading.local()

    def __call__(self, call: operators.OperatorCall, run: Callable[[], Any]) -> Any:
        if getattr(self._thread, "is_in_operator", False):  # The `empty` that an operator calls is not worth naming.
            return run()
        self._thread.is_in_operator = True
        try:
            result = run()
        finally:
            self._thread.is_in_operator = False
        allocations = self._allocations() - self._earlier_allocations
        for tensor in operators.cuda_tensors(result):
            origin = replace(_origin_of(tensor), made_by=call.name, executor="eager")
            self.returned.append(ReturnedTensor(allocations, tensor.untyped_storage().data_ptr(), origin))
        return result

    def _allocations(self) -> int:
        return int(torch.cuda.memory_stats_as_nested_dict(self._device)["allocation"]["all"]["allocated"])


def _origin_of(tensor: torch.Tensor) -> TensorOrigin:
    """Return the shape and the dtype of a tensor's storage, which counts as flat if the tensor is only part of it."""
    elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    shape = tuple(tensor.shape) if tensor.numel() == elements else (elements,)
    return TensorOrigin(shape, dtype_name(tensor.dtype))


def _module_code(model: WrappedModel) -> list[ModuleCode]:
    """Return the source lines of the model's own classes and of its loss, to tell a module from a stack frame."""
    classes = {base for module in model.inner.modules() for base in type(module).__mro__}
    owners: dict[str, Any] = {cls.__name__: cls for cls in classes if cls.__module__.startswith(model.adapter.package)}
    code = []
    for name, owner in (owners | {"loss": model.adapter.loss}).items():
        lines, first = inspect.getsourcelines(owner)
        code.append(ModuleCode(name, inspect.getfile(owner), range(first, first + len(lines))))
    return code
