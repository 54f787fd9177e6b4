"""Repeats a pass on an unwrapped model in a higher precision, which shows how large the pass's rounding error is.

The host calibrates its tolerances from the difference. The repetition has the pass's initial weights, batches,
random draws and optimizer, and rounds its weights to the pass's dtype after each step. It has no wrapper and no
compiler, and averages its gradients through collectives that no wrapper uses for that, so it cannot share their bugs.
"""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean

import torch
import torch.distributed as dist

from repro.protocol.io import write_json
from repro.protocol.job import MixedPrecision
from repro.protocol.records import CALIBRATION, REACHES, CalibrationRecord, PassSummary
from repro.protocol.shards import ShardSpec
from repro.worker.capture.op_observer import ChoiceObserver, FunctionObserver, SeenOps
from repro.worker.capture.recorder import HistoryRecorder, ValueRecorder
from repro.worker.capture.same_draws import drawing_as_in
from repro.worker.capture.snapshot import all_gather, broadcast_from
from repro.worker.models.base import ModelAdapter, dtype_name, make_adapter
from repro.worker.rank_log import RankLog
from repro.worker.train import PhaseLogger, Trainer, TrainingObserver
from repro.worker.wrapped_model import WrappedModel

InitialShards = list[tuple[ShardSpec, torch.Tensor]]
"""The flat elements of one rank's parameters and buffers before training, on the CPU."""
_COPIES = 6
"""The repetition holds the weights, the gradients, Adam's two moments, and two more copies while it averages."""
_HOST_COPIES = 4
"""Beside a GPU, the host holds this many copies of the model while the initial weights are passed around."""


class _CannotCalibrate(Exception):
    """The pass cannot be repeated, for the reason in the message. All ranks raise this together."""


def copy_start(model: WrappedModel) -> InitialShards | None:
    """Copy this rank's initial weights, or return None if a model of this size cannot be calibrated here."""
    if model.unwrapped.parameter_elements * model.job.ranks > model.job.calibrate_up_to or not _fits_in_memory(model):
        return None
    return [(shard.spec, shard.elements().to("cpu", copy=True)) for shard in chain(model.parameters(), model.buffers())]


def _fits_in_memory(model: WrappedModel) -> bool:
    """Return whether the free memory holds a whole model in the higher precision for each rank of this machine."""
    has_float32 = any(shard.tensor.element_size() > 2 for shard in model.parameters())
    copy_bytes = model.unwrapped.parameter_elements * (8 if has_float32 else 4)
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    host_bytes = _free_host_bytes()
    if model.device.type == "cpu":
        return _COPIES * copy_bytes * ranks <= host_bytes
    torch.cuda.empty_cache()
    ranks_on_gpu = ranks if model.job.backend == "gloo" else 1
    fits_on_gpu = _COPIES * copy_bytes * ranks_on_gpu <= torch.cuda.mem_get_info(model.device)[0]
    return bool(fits_on_gpu and _HOST_COPIES * copy_bytes * ranks <= host_bytes)


def _free_host_bytes() -> int:
    """Return the memory that the machine has available, or the limit of our container if that is less."""
    sizes = [1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # These are the files of cgroup v2 and v1.
        with suppress(OSError, ValueError):
            sizes.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(sizes)


def calibrate(model: WrappedModel, start: InitialShards | None, log: RankLog) -> None:
    """Repeat the pass that began at `start` and record it, or record why that is impossible. Every rank calls this."""
    log.enter("record")
    try:
        record = _repeat_pass(model, start, log)
    except _CannotCalibrate as reason:
        record = CalibrationRecord(None, str(reason))
    if dist.get_rank() == 0:
        write_json(log.pass_folder / CALIBRATION, record)


def _repeat_pass(model: WrappedModel, start: InitialShards | None, log: RankLog) -> CalibrationRecord:
    if not all(all_gather(start is not None)) or start is None:
        raise _CannotCalibrate("the model is too large to train again in a higher precision")
    if model.device.type == "cuda":  # Ranks that share a GPU cannot use what another's allocator has cached.
        gc.collect()
        torch.cuda.empty_cache()
    starts, phases = _whole_start(model, start), PhaseLogger(log, is_variant=False)
    plain_loss: float | None = None
    plain_gradients: dict[str, torch.Tensor] = {}
    if model.job.model.family.has_any_modules:  # It may compute something else in another dtype, which this shows.
        plain_loss, plain_gradients = _first_step_in_own_dtype(model, starts, phases)
    with _failing_together():
        trainer = _UnwrappedTrainer(model, starts, raise_precision=True)
    trainer.run(phases, ValueRecorder(trainer.model, log), HistoryRecorder(trainer.model, log))
    log.finish_pass(PassSummary([], 0, [], draw_checksum=trainer.model.adapter.recorded_draws))
    exact = trainer.first_gradients
    errors = {name: float((grad - exact[name]).norm()) for name, grad in plain_gradients.items() if name in exact}
    return replace(trainer.calibration_record(), plain_loss=plain_loss, plain_errors=errors)


def _whole_start(model: WrappedModel, start: InitialShards) -> InitialShards:
    """Return the shards of the first replica of every parameter, from all ranks, and this rank's own buffers."""
    parameter_names = {shard.spec.name for shard in model.parameters()}
    own = [(spec, values) for spec, values in start if spec.name in parameter_names and spec.replica == 0]
    parameters = chain.from_iterable(broadcast_from(rank, own) for rank in range(dist.get_world_size()))
    return [*parameters, *((spec, values) for spec, values in start if spec.name not in parameter_names)]


def _first_step_in_own_dtype(
    model: WrappedModel, starts: InitialShards, phases: PhaseLogger
) -> tuple[float, dict[str, torch.Tensor]]:
    """Return the loss and the gradients of step 1, without wrappers but in the model's own dtype."""
    with _failing_together():
        trainer = _UnwrappedTrainer(model, starts, raise_precision=False)
    collector = _LossCollector()
    trainer.compute_gradients(1, [phases, collector])
    return fmean(all_gather(fmean(collector.losses))), trainer.first_gradients


class _LossCollector(TrainingObserver):
    """Keeps the loss of each micro-batch."""

    def __init__(self) -> None:
        self.losses: list[float] = []

    def on_loss(self, digests: list[str], read_loss: Callable[[], float]) -> None:
        self.losses.append(read_loss())


class _Watcher(TrainingObserver):
    """Makes the model draw the random numbers that the pass drew, and observes what it does. Enter it for each step.

    It acts from each forward to the end of its backward, and so leaves the making of the batches alone.
    """

    def __init__(self, adapter: ModelAdapter, module: torch.nn.Module, drew_in: torch.dtype | None) -> None:
        """`drew_in` is the model's own dtype, or None if the model draws nothing."""
        self._adapter, self._module, self._drew_in, self._modes = adapter, module, drew_in, ExitStack()
        self.seen: list[SeenOps] = []
        self.parameter_order: list[str] = []

    def __enter__(self) -> "_Watcher":
        self.seen.append(SeenOps())
        return self

    def __exit__(self, *exception: object) -> None:
        self._modes.close()

    def on_forward(self, step: int, batch_index: int, scope: ExitStack) -> None:
        adapter, seen = self._adapter, self.seen[-1]
        if self._drew_in:
            self._modes.enter_context(drawing_as_in(self._drew_in, adapter.higher_precision, adapter.device))
        if adapter.may_choose:
            self._modes.enter_context(ChoiceObserver(seen, adapter.device))
        if adapter.job.model.family.has_any_modules and not self.parameter_order:
            observer = self._modes.enter_context(FunctionObserver(seen, adapter.device, self._module))
            self.parameter_order = observer.parameter_order

    def on_loss(self, digests: list[str], read_loss: Callable[[], float]) -> None:
        self._modes.close()


class _UnwrappedTrainer(Trainer):
    """Trains a new, whole copy of a model on every rank, and averages the gradients itself."""

    def __init__(self, original: WrappedModel, starts: InitialShards, raise_precision: bool) -> None:
        job = original.job
        training = replace(job.training, no_sync=False, prefer_cudnn_attention=False)
        optimizer = replace(job.optimizer, implementation="loop")
        mixed = MixedPrecision(autocast=None if raise_precision else job.mixed_precision.autocast)
        plain_job = replace(job, training=training, optimizer=optimizer, mixed_precision=mixed)
        adapter = make_adapter(plain_job, original.device)
        module = adapter.build(original.device)
        self._stored_dtypes = {name: parameter.dtype for name, parameter in module.named_parameters()}
        bits = {torch.finfo(dtype).bits for dtype in self._stored_dtypes.values()}
        if 64 in bits:
            raise _CannotCalibrate("no precision is higher than float64")
        self._higher_dtype = torch.float64 if 32 in bits else torch.float32
        if raise_precision:
            module.to(self._higher_dtype)
            adapter.higher_precision = self._higher_dtype
        _load_start(module, starts)
        self._initial_buffers = [buffer.clone() for buffer in module.buffers()]
        own_dtype = max(self._stored_dtypes.values(), key=lambda dtype: torch.finfo(dtype).bits)
        own_dtype = getattr(torch, job.mixed_precision.param_dtype or job.mixed_precision.autocast or "", own_dtype)
        self._watcher = _Watcher(adapter, module, own_dtype if original.adapter.draws_random else None)
        self.first_gradients: dict[str, torch.Tensor] = {}
        """The gradients of step 1, which are kept only on rank 0 and for a user's model."""
        super().__init__(WrappedModel.without_wrappers(module, adapter, is_recorded=dist.get_rank() == 0))

    def compute_gradients(self, step: int, observers: Sequence[TrainingObserver]) -> None:
        has_any_modules = self.job.model.family.has_any_modules
        with _failing_together(), ExitStack() as scope:
            scope.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            scope.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
            if self.model.adapter.higher_precision:
                torch.set_float32_matmul_precision("highest")
                torch.backends.cudnn.allow_tf32 = False
                observers = [scope.enter_context(self._watcher), *observers]
            super().compute_gradients(step, observers)
        self._average_gradients()
        if step == 1 and has_any_modules and dist.get_rank() == 0:
            parameters = self.model.inner.named_parameters(remove_duplicate=False)
            self.first_gradients = {name: param.grad.clone() for name, param in parameters if param.grad is not None}

    def _average_gradients(self) -> None:
        """Average with a reduce and a broadcast. A parameter that no rank has a gradient for stays without one."""
        parameters = list(self.model.inner.parameters())
        flags_by_rank = all_gather([param.grad is not None for param in parameters])
        used = [param for param, *flags in zip(parameters, *flags_by_rank, strict=True) if any(flags)]
        gradients = [torch.zeros_like(param) if param.grad is None else param.grad.to_dense() for param in used]
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
        flat = flat.cpu() if dist.get_backend() == "gloo" else flat
        dist.reduce(flat, 0)
        dist.broadcast(flat, 0)
        for param, total in zip(used, flat.split([param.numel() for param in used]), strict=True):
            param.grad = torch.empty_like(param).copy_(total.view(param.shape)).div_(self.job.ranks)

    def update_weights(self) -> None:
        super().update_weights()
        for name, parameter in self.model.inner.named_parameters():
            parameter.detach().copy_(parameter.detach().to(self._stored_dtypes[name]))

    def calibration_record(self) -> CalibrationRecord:
        """Return what the ranks observed of the model while it trained. Every rank must call this."""
        by_rank = all_gather(self._watcher.seen)
        by_step = list(zip(*by_rank, strict=True))
        return CalibrationRecord(
            dtype=dtype_name(self._higher_dtype),
            autocast=next((seen.autocast for seen in chain(*by_step) if seen.autocast), None),
            order=self._watcher.parameter_order,
            keeps_state=not all(map(torch.equal, self._initial_buffers, self.model.inner.buffers())),
            routes=any(seen.routes for seen in chain(*by_step)),
            kinks={key: [fmean(seen.close_choices[key] for seen in ranks) for ranks in by_step] for key in REACHES},
        )


def _load_start(module: torch.nn.Module, starts: InitialShards) -> None:
    """Put the shards together in the parameters and buffers of a whole model."""
    parameters, buffers = dict(module.named_parameters(remove_duplicate=False)), dict(module.named_buffers())
    whole = {name: torch.zeros(param.numel(), dtype=param.dtype) for name, param in parameters.items()}
    for spec, values in starts:
        if spec.name in whole:
            whole[spec.name][spec.logical_slice] += values
    local_buffers = {spec.name: values for spec, values in starts if spec.name in buffers}
    for name, values in (whole | local_buffers).items():
        target = (parameters | buffers)[name].detach()
        target.copy_(values.view(target.shape))


@contextmanager
def _failing_together() -> Iterator[None]:
    """Raise `_CannotCalibrate` on every rank if the block fails on any, so that no rank waits for the others."""
    reason = None
    try:
        yield
    except _CannotCalibrate as error:
        reason = str(error)
    except Exception as error:
        reason = f"the model does not train in a higher precision ({type(error).__name__}: {error})"
    if first_reason := next(filter(None, all_gather(reason)), None):
        raise _CannotCalibrate(first_reason)
