"""The observers that record the values of a pass. They are driven by events, and do not know the training loop."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from repro.protocol.records import Stage, Step
from repro.protocol.sketches import ZERO_SKETCH, ShardSketch, StepSketches
from repro.worker.capture.aggregate import write_history
from repro.worker.capture.finite_watch import FiniteWatch
from repro.worker.capture.norm_error import norm_error
from repro.worker.capture.sketch import UpdateState, sketch_of
from repro.worker.capture.snapshot import TensorReader, all_gather, gather_on_rank_0, write_snapshot
from repro.worker.dtensor import placed_like
from repro.worker.models.base import local_tensor
from repro.worker.rank_log import RankLog
from repro.worker.train import TrainingObserver, TrainingState
from repro.worker.wrapped_model import WrappedModel

_MOST_PARAMETERS_WITH_OUTPUTS = 10**8
"""The module outputs of a larger model take too long to sketch."""


class ValueRecorder(TrainingObserver):
    """Records the initial and final weights, the gradients of step 1, and each step's samples and loss.

    It logs the phase `record` before its work, so it must come before a `HistoryRecorder` among the observers.
    """

    def __init__(self, model: WrappedModel, log: RankLog) -> None:
        self._model, self._log = model, log
        self._snapshot = partial(write_snapshot, model.unwrapped.is_pooled, log.pass_folder)

    def on_start(self, state: TrainingState) -> None:
        self._state, self._optimizer = state, state.optimizer
        self._log.enter("record")
        self._snapshot("start", self._model.parameters())
        self._snapshot("buffers", self._model.buffers())
        # A pooled snapshot sketches the update of each sampled tensor, which needs all of its initial elements.
        self._initial_elements = {
            shard.spec.name: shard.elements().to("cpu", copy=True)
            for shard in self._model.parameters()
            if self._model.unwrapped.is_pooled and shard.spec.is_sampled
        }

    def on_step_begin(self, step: int) -> None:
        self._began = time.perf_counter()
        self._losses: list[float] = []
        self._digests: list[str] = []

    def on_loss(self, digests: list[str], read_loss: Callable[[], float]) -> None:
        self._losses.append(read_loss())
        if self._model.job.records_batches(dist.get_rank()):
            self._digests += digests

    def on_gradients(self, step: int) -> None:
        self._log.enter("record", step)
        self._norm_error = norm_error(self._optimizer) if self._model.job.training.grad_clip else 0.0
        if step == 1:
            self._snapshot("gradients", self._model.parameters(), lambda parameter: parameter.grad)

    def on_step_end(self, step: int) -> None:
        loss = sum(self._losses) / len(self._losses)
        grad_norm = None if self._state.grad_norm is None else float(self._state.grad_norm)
        seconds = time.perf_counter() - self._began
        self._log.write_step(Step(step, loss, self._digests, seconds, grad_norm, self._norm_error))
        self._log.enter("record", step)

    def on_finish(self) -> None:
        self._log.enter("record")
        updates = self._update_states() if self._model.unwrapped.is_pooled else None
        self._snapshot("end", self._model.parameters(), updates=updates)
        self._snapshot("gradient_rms", self._model.parameters(), self._gradient_rms)

    def _mean_squares(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """Return Adam's running mean of the squared gradient, or None if the optimizer has none."""
        return self._optimizer.state.get(parameter, {}).get("exp_avg_sq")

    def _gradient_rms(self, parameter: torch.Tensor) -> torch.Tensor | None:
        mean_squares = self._mean_squares(parameter)
        return None if mean_squares is None else local_tensor(placed_like(mean_squares, parameter)).sqrt()

    def _update_states(self) -> dict[str, UpdateState]:
        """Return what is needed to sketch the update of each sampled tensor. Every rank must call this."""
        mean_squares, local_sums = {}, {}
        for shard in self._model.parameters():
            if (name := shard.spec.name) in self._initial_elements:
                tensor = self._mean_squares(shard.tensor)
                mean_squares[name] = flat = None if tensor is None else shard.elements(tensor)
                local_sum = 0.0 if flat is None else float(flat.sum(dtype=torch.float32))
                local_sums[name] = (local_sum, shard.spec.held_elements)
        sums_by_rank, states = all_gather(local_sums), {}
        for name in mean_squares:
            total, elements = map(sum, zip(*(sums[name] for sums in sums_by_rank if name in sums), strict=True))
            states[name] = UpdateState(self._initial_elements[name], mean_squares[name], total / max(elements, 1))
        return states


class HistoryRecorder(TrainingObserver):
    """Sketches every module's output, every gradient and every weight at each step, for as many steps as fit.

    The host uses this history to find the first step and tensor at which two variants differ. The sketches stay on
    their rank until training ends, because an extra collective between the steps could hide a race.
    """

    def __init__(self, model: WrappedModel, log: RankLog) -> None:
        job, self._model, self._folder = model.job, model, log.pass_folder
        parameter_count = len(list(model.inner.named_parameters(remove_duplicate=False)))
        # A step has a sketch of each parameter's gradient and value. Its modules' outputs take about as many again.
        # They only locate a difference, so they get the rows that are left.
        steps_that_fit = max(1, job.history_rows // (2 * parameter_count))
        steps = min(job.training.steps, steps_that_fit)
        self._steps_with_outputs = min(steps, max(1, steps_that_fit - steps)) if job.history_rows else 0
        # Step 0 holds the initial weights.
        self._steps: list[StepSketches] = [{} for _ in range(steps + 1)] if job.history_rows else []
        # A compiler would trace a hook, and so compile another program than the one under test.
        is_small = model.unwrapped.parameter_elements <= _MOST_PARAMETERS_WITH_OUTPUTS
        has_outputs = model.compiler.runs_hooks and is_small and job.records_batches(dist.get_rank())
        self._hooked_modules = model.unwrapped.modules if has_outputs else {}

    def on_start(self, state: TrainingState) -> None:
        self.on_step_end(0)

    def on_forward(self, step: int, batch_index: int, scope: ExitStack) -> None:
        calls: Counter[str] = Counter()
        for name, module in self._hooked_modules.items():
            if step <= self._steps_with_outputs and not isinstance(module, torch.jit.ScriptModule):
                hook = partial(self._sketch_output, step, batch_index, name, calls)
                scope.enter_context(module.register_forward_hook(hook))

    def on_gradients(self, step: int) -> None:
        self._sketch_parameters(step, "gradients", lambda parameter: parameter.grad)

    def on_step_end(self, step: int) -> None:
        self._sketch_parameters(step, "update", lambda parameter: parameter)

    def on_finish(self) -> None:
        if self._steps and dist.get_rank() == 0:  # The steps are gathered one at a time, which bounds its memory.
            write_history(self._folder, map(gather_on_rank_0, self._steps))
        else:
            for sketches in self._steps:
                gather_on_rank_0(sketches)

    def _sketch_output(self, step: int, batch_index: int, name: str, calls: Counter[str], *hook_args: Any) -> None:
        """Add the first dense floating-point tensor that a module returned to that module's sketch of this step."""
        # A forward hook is given the module, its inputs and its outputs.
        output = next(filter(_is_dense_and_floating, tree_leaves(hook_args[2])), None)
        if output is None or torch._C._functorch.is_functorch_wrapped_tensor(output):
            return
        calls[name] += 1
        flat, sketches = local_tensor(output).reshape(-1), self._steps[step]
        # Each call in each micro-batch gets its own range of indices, as if all outputs were one long tensor.
        first_index = (batch_index * 1021 + calls[name]) << 32
        sketch = sketch_of(torch, flat, range(first_index, first_index + len(flat)))
        earlier = sketches.get(("forward", name), ShardSketch(0, 0, ZERO_SKETCH))
        assert earlier.sketch is not None
        sketches["forward", name] = ShardSketch(0, earlier.elements + len(flat), sketch + earlier.sketch)

    def _sketch_parameters(self, step: int, stage: Stage, read: TensorReader) -> None:
        for shard in self._model.parameters() if step < len(self._steps) else ():
            spec, tensor = shard.spec, read(shard.tensor)
            sketch = None if tensor is None else sketch_of(torch, shard.elements(tensor), spec.indices)
            self._steps[step][stage, spec.name] = ShardSketch(spec.replica, spec.held_elements, sketch)


class StateChecker(TrainingObserver):
    """Looks after every step for a NaN or an infinity in the buffers and in the optimizer's state."""

    def __init__(self, model: WrappedModel) -> None:
        self._model = model
        self.watch = FiniteWatch()

    def on_start(self, state: TrainingState) -> None:
        self._optimizer = state.optimizer
        self.watch.exempt_nonfinite(self._buffers())

    def on_step_end(self, step: int) -> None:
        states = {
            (shard.spec.name, key): shard.elements(value)
            for shard in self._model.parameters()
            for key, value in self._optimizer.state.get(shard.tensor, {}).items()
            if torch.is_tensor(value) and value.shape == shard.tensor.shape
        }
        self.watch.look(step, self._buffers(), states)

    def on_finish(self) -> None:
        del self._optimizer

    def _buffers(self) -> dict[str, torch.Tensor]:
        return {shard.spec.name: shard.elements() for shard in self._model.buffers()}


def _is_dense_and_floating(value: Any) -> bool:
    is_floating = type(value).__name__ in ("Tensor", "AsyncCollectiveTensor") and torch.is_floating_point(value)
    return bool(is_floating and value.layout == torch.strided and not value.is_nested)
