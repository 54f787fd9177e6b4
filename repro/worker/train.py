"""The worker's one training loop, which takes its steps as Thunder's benchmark does.

The loop records nothing itself. It reports events to observers, which capture values or measure memory.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from repro.protocol.job import Job
from repro.protocol.records import Phase
from repro.worker import compat
from repro.worker.dtensor import by_mesh
from repro.worker.models.base import Batch
from repro.worker.operators import include_dispatch_key
from repro.worker.rank_log import RankLog
from repro.worker.wrapped_model import WrappedModel

# This is not the forward's thread, because torch gives each thread a cuBLAS workspace, and a real run has two.
_BACKWARD_THREAD = ThreadPoolExecutor(max_workers=1, initializer=include_dispatch_key)


@dataclass
class TrainingState:
    """What a training loop keeps from step to step, besides the model."""

    optimizer: torch.optim.Optimizer
    output: torch.Tensor | None = None
    """The latest forward's output. The benchmark keeps it until the next forward returns, which counts in its peak."""
    grad_norm: torch.Tensor | None = None
    """The norm that the latest gradients had before they were clipped."""


class TrainingObserver:
    """Receives the events of a training run, in the order of the methods below. By default it ignores them all.

    An observer never sees the `Trainer`, so anything that can report these events can drive it.
    """

    def on_phase(self, phase: Phase, step: int | None) -> None:
        """Handle the start of a forward, a backward or an optimizer step."""

    def on_start(self, state: TrainingState) -> None:
        """Handle the start of the run, when the model has its initial weights and the optimizer exists."""

    def on_step_begin(self, step: int) -> None:
        """Handle the start of a step. Steps are counted from 1."""

    def on_forward(self, step: int, batch_index: int, scope: ExitStack) -> None:
        """Handle the start of a micro-batch's forward. Contexts entered on `scope` are left when it returns."""

    def on_loss(self, digests: list[str], read_loss: Callable[[], float]) -> None:
        """Handle the end of a micro-batch's backward. Calling `read_loss` allocates memory and waits for the GPU."""

    def on_gradients(self, step: int) -> None:
        """Handle the moment at which the step's gradients are complete, before the optimizer uses them."""

    def on_step_end(self, step: int) -> None:
        """Handle the end of a step, when the weights are updated and the gradients cleared."""

    def on_finish(self) -> None:
        """Handle the end of the run. This is not called if a step raised."""


class PhaseLogger(TrainingObserver):
    """Logs each phase, so that the host can follow a rank's progress and tell where it failed."""

    def __init__(self, log: RankLog, is_variant: bool = True) -> None:
        """Set `is_variant` to False for training that the worker adds, whose failure is not the variant's."""
        self._log, self._is_variant = log, is_variant

    def on_phase(self, phase: Phase, step: int | None) -> None:
        self._log.enter(phase if self._is_variant else "record", step)


class Trainer:
    """Trains a model with a new optimizer."""

    def __init__(self, model: WrappedModel) -> None:
        self.model, self.job = model, model.job
        self.state = TrainingState(_make_optimizer(model))

    def run(self, *observers: TrainingObserver, steps: Iterable[int] | None = None) -> None:
        """Take the job's steps, or the given ones, and report each event to the observers in their order."""
        for observer in observers:
            observer.on_start(self.state)
        for step in self.job.steps_to_take if steps is None else steps:
            for observer in observers:
                observer.on_step_begin(step)
            self.compute_gradients(step, observers)
            for observer in observers:
                observer.on_gradients(step)
            _enter_phase("optimizer", step, observers)
            self.update_weights()
            for observer in observers:
                observer.on_step_end(step)
        for observer in observers:
            observer.on_finish()

    def compute_gradients(self, step: int, observers: Sequence[TrainingObserver]) -> None:
        """Run the forward and the backward of each of this rank's micro-batches."""
        training = self.job.training
        first = self.job.dp_rank(dist.get_rank()) * training.accumulation
        *earlier, last = range(first, first + training.accumulation)
        with compat.cudnn_attention_first() if training.prefer_cudnn_attention else nullcontext():
            with self.model.strategy.no_sync(self.model.module) if training.no_sync else nullcontext():
                for batch_index in earlier:
                    self._train_on(step, batch_index, observers)
            self._train_on(step, last, observers)

    def update_weights(self) -> None:
        """Clip the gradients if the job says so, step the optimizer, clear the gradients, and wait for the GPU."""
        if max_norm := self.job.training.grad_clip:
            self.state.grad_norm = self.model.strategy.clip_gradients(self.model.module, max_norm)
        self.state.optimizer.step()
        self.state.optimizer.zero_grad(set_to_none=True)
        if self.model.device.type == "cuda":
            torch.cuda.synchronize()

    def _train_on(self, step: int, batch_index: int, observers: Sequence[TrainingObserver]) -> None:
        adapter = self.model.adapter
        _enter_phase("forward", step, observers)
        batch = adapter.batch(step, batch_index)
        with ExitStack() as scope:
            for observer in observers:
                observer.on_forward(step, batch_index, scope)
            if dtype := self.job.mixed_precision.autocast:
                scope.enter_context(torch.autocast(self.model.device.type, getattr(torch, dtype)))
            self.state.output = output = adapter.forward(self.model.module, batch)
        loss = adapter.loss(output, batch) / self.job.training.accumulation
        _enter_phase("backward", step, observers)
        _backward(loss, self.job)
        for observer in observers:
            observer.on_loss(batch.digests, partial(self._read_loss, output, batch))

    def _read_loss(self, output: torch.Tensor, batch: Batch) -> float:
        """Compute the loss again in at least float32, because a bfloat16 loss near 5 moves in steps of 0.03."""
        precise_output = output.detach().to(torch.promote_types(output.dtype, torch.float32))
        return float(self.model.adapter.loss(precise_output, batch).item())


def _enter_phase(phase: Phase, step: int, observers: Sequence[TrainingObserver]) -> None:
    for observer in observers:
        observer.on_phase(phase, step)


def _make_optimizer(model: WrappedModel) -> torch.optim.Optimizer:
    config, training = model.job.optimizer, model.job.training
    implementation = config.implementation or ("fused" if model.device.type == "cuda" else "loop")
    optimizer_class = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}[config.name]
    return optimizer_class(
        [{"params": parameters} for parameters in by_mesh(model.module.parameters())],
        lr=training.learning_rate,
        weight_decay=training.weight_decay,
        **({"momentum": config.momentum} if config.name == "sgd" else {"betas": tuple(training.betas)}),
        **({"fused": True} if implementation == "fused" else {"foreach": implementation == "foreach"}),
    )


def _backward(loss: torch.Tensor, job: Job) -> None:
    """Call `loss.backward()`, on a single thread if autograd's threads would race on the virtual GPU.

    Autograd gives a graph's CUDA nodes to one thread and its other nodes to the caller's. Since January 2025 Thunder's
    backward is a node on the meta device, so it races with the hooks of PyTorch's sharding wrappers, and gradients that
    lose the race stay unsharded. How many lose depends on the host's load, which must not decide a memory figure.
    """
    if job.virtual_gpu and job.compiler.kind == "thunder_fx" and job.sharding.kind != "none":
        _BACKWARD_THREAD.submit(_backward_on_this_thread, loss).result()
    else:
        loss.backward()


def _backward_on_this_thread(loss: torch.Tensor) -> None:
    with torch.autograd.set_multithreading_enabled(False):
        loss.backward()
