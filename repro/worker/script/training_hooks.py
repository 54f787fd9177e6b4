"""Follows a script's own training loop through torch's global hooks, and tells `TrainingRecord` what it does.

A step is all the forwards and backwards up to an optimizer's step, with the steps of any other optimizers that follow.
"""

import atexit
import multiprocessing.util
import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules import module as module_hooks
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from repro.protocol import records
from repro.protocol.io import write_json
from repro.protocol.job import Job
from repro.worker.capture.op_observer import SeenOps
from repro.worker.models.base import dtype_name, local_tensor
from repro.worker.script.comparison import coarsest_dtype_behind
from repro.worker.script.forward_watch import ForwardWatch
from repro.worker.script.parameters import find_parameters, named_modules
from repro.worker.script.perturbation import Perturbation
from repro.worker.script.training_record import TrainingRecord


class TrainingHooks:
    """The hooks of one process, and what they have seen."""

    def __init__(self, job: Job, rank_folder: Path) -> None:
        self._job, self._launch_folder = job, rank_folder.parent
        self._forwards = ForwardWatch(counts_choices=job.perturbation is not None)
        self._perturbation = Perturbation(job.perturbation)
        self._record: TrainingRecord | None = None
        self._losses: list[torch.Tensor] = []
        self._unscaled_loss: torch.Tensor | None = None
        self._has_stepped, self._steps_taken = False, 0
        self._seen_ops: list[SeenOps] = []
        self._first_losses: list[torch.Tensor] = []
        self._dtypes: set[Any] = set()
        self._groups: set[tuple[bool, float, float]] = set()

    def install(self) -> None:
        """Register the hooks. Under torch.compile they do nothing, and so leave its graphs whole."""
        module_hooks.register_module_module_registration_hook(_unless_compiling(self._forwards.note_module))
        module_hooks.register_module_parameter_registration_hook(_unless_compiling(self._forwards.note_module))
        module_hooks.register_module_forward_pre_hook(_unless_compiling(self._before_forward))
        register_optimizer_step_pre_hook(_unless_compiling(self._before_step))
        register_optimizer_step_post_hook(_unless_compiling(self._after_step))
        torch.autograd.backward = _announcing(torch.autograd.backward, self._before_backward)
        torch.amp.GradScaler.scale = _announcing(torch.amp.GradScaler.scale, self._before_scaling)

    @property
    def _is_recording(self) -> bool:
        return self._record is None or not self._record.is_full

    def _takes_step(self, optimizer: Any) -> bool:
        """Return whether a call of `step` is training.

        A fused optimizer skips a step whose scaled gradients overflowed. `get_state_dict` steps a new optimizer with a
        learning rate of 0, and after no backward, only to create its state.
        """
        is_idle = not self._losses and not any(group.get("lr", 1) for group in optimizer.param_groups)
        return not (is_idle or getattr(optimizer, "found_inf", None))

    def _before_forward(self, module: torch.nn.Module, _: Any) -> None:
        if self._forwards.begins_training_forward(module):
            self._end_step()
            if self._job.perturbation and self._record is None:
                self._forwards.note_module(module)
                self._perturbation.apply(find_parameters(self._forwards.models_with(module.parameters()), [], 0))
            if self._is_recording:
                self._forwards.watch(module)

    def _before_scaling(self, _: Any, outputs: Any = None, **__: Any) -> None:
        self._unscaled_loss = outputs if isinstance(outputs, torch.Tensor) else None

    def _before_backward(self, tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
        if torch._C._current_graph_task_id() != -1:  # Reentrant checkpointing starts a backward inside another.
            return
        self._end_step()
        loss, self._unscaled_loss = tensors if self._unscaled_loss is None else self._unscaled_loss, None
        if self._is_recording:
            self._forwards.end_forwards()
            if isinstance(loss, torch.Tensor) and grad_tensors is None and loss.numel() == 1:
                self._losses.append(local_tensor(loss).clone())
                if self._record is None:
                    self._dtypes.add(coarsest_dtype_behind(torch, [loss]))

    def _before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        """Record the gradients, or arrange for that if the step is given a closure that computes them."""
        closure = kwargs.get("closure") or next(filter(callable, args[1:]), None)
        if closure is None:
            self._add_gradients(optimizer)
            return None

        def recording_closure() -> Any:
            loss = closure()
            self._add_gradients(optimizer)
            return loss

        return args[:1], kwargs | {"closure": recording_closure}

    def _add_gradients(self, optimizer: Any) -> None:
        stepped = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        if self._record is None and self._takes_step(optimizer):
            self._rank, self._ranks = _rank_and_world_size()
            self._models = self._forwards.models_with(stepped)
            parameters = find_parameters(self._models, stepped, self._rank)
            self._dtypes |= {parameter.spec.dtype for parameter in parameters}
            folder = records.rank_folder(self._launch_folder, self._rank) / records.TRAINING
            self._record = TrainingRecord(self._job, folder, parameters, self._perturbation)
            self._record.watch.exempt_nonfinite(self._buffers())
            # A process that multiprocessing has started runs only its finalizers. In any other, atexit runs this one
            # before torch's own exit handlers.
            atexit.register(multiprocessing.util.Finalize(None, self._finish, exitpriority=0))
        if self._record and self._is_recording and self._takes_step(optimizer):
            self._record.add_gradients(optimizer)
            for group in optimizer.param_groups:
                rates = (float(group.get(key) or 0) for key in ("lr", "weight_decay"))
                self._groups.add((isinstance(optimizer, torch.optim.SGD), next(rates), next(rates)))

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self._record and self._takes_step(optimizer):
            self._has_stepped = True
            if self._is_recording:
                self._record.add_update(optimizer)

    def _end_step(self) -> None:
        """Write the step, if an optimizer has taken one since the last forward or backward."""
        if not (self._record and self._has_stepped):
            return
        if self._is_recording:
            self._record.end_step([float(loss) for loss in self._losses], self._forwards.digests, self._buffers())
            self._first_losses = self._first_losses or self._losses
            self._seen_ops.append(self._forwards.seen_ops)
        self._losses, self._forwards.digests, self._forwards.seen_ops = [], [], SeenOps()
        self._has_stepped, self._steps_taken = False, self._steps_taken + 1

    def _buffers(self) -> dict[str, torch.Tensor]:
        by_module = ((prefix, module.named_buffers(recurse=False)) for prefix, module in named_modules(self._models))
        return {prefix + name: local_tensor(buffer) for prefix, buffers in by_module for name, buffer in buffers}

    def _finish(self) -> None:
        self._end_step()
        record, forwards = self._record, self._forwards
        assert record is not None, "this is registered once there is one"
        if not record.steps:
            return
        record.finish()
        loss_dtype = dtype_name(self._first_losses[0].dtype) if self._first_losses else "float32"
        state = (record.watch.tensor_count, record.watch.first_nonfinite, forwards.draw_checksum)
        are_sgd, learning_rates, weight_decays = zip(*self._groups, strict=True)
        modules = (module for _, module in named_modules(self._models))
        observed = records.ObservedTraining(
            ranks=self._ranks,
            steps=record.steps,
            steps_taken=self._steps_taken,
            micro_steps=len(self._first_losses),
            optimizer="sgd" if all(are_sgd) else "adamw",
            learning_rate=max(learning_rates),
            weight_decay=max(weight_decays),
            compute_dtype=max(self._dtypes, key=lambda name: torch.finfo(getattr(torch, name)).eps),
            is_compiled=any(hasattr(module, "_orig_mod") or module._compiled_call_impl for module in modules),
            summary=records.PassSummary([], 0, [], loss_dtype, forwards.draws_random, [], *state),
            kinks={key: [seen.close_choices[key] for seen in self._seen_ops] for key in records.REACHES},
            routes=any(seen.routes for seen in self._seen_ops),
        )
        write_json(record.folder / records.OBSERVED, observed)


def _rank_and_world_size() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def _unless_compiling(hook: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*arguments: Any) -> Any:
        return None if torch.compiler.is_compiling() else hook(*arguments)

    return guarded


def _announcing(function: Callable[..., Any], listener: Callable[..., None]) -> Callable[..., Any]:
    """Return a function that tells the listener its arguments, and then calls the given one."""

    @wraps(function)
    def announced(*arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            listener(*arguments, **keywords)
        return function(*arguments, **keywords)

    return announced
