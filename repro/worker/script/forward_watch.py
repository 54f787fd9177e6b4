"""Watches the forwards of a script: which models it has, what it feeds them, and whether they draw random numbers."""

import hashlib
import weakref
import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from repro.worker.capture.op_observer import ChoiceObserver, SeenOps
from repro.worker.models.base import local_tensor

_MOST_ROWS = 4096
"""An input with more rows than this gets one digest for all of them."""


class ForwardWatch:
    """What the forwards of one process have shown. Only those that a backward could follow count."""

    def __init__(self, counts_choices: bool) -> None:
        self._counts_choices = counts_choices
        self._modules: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._hook: Any = None
        self._fed_module: int | None = None
        self._until_backward = ExitStack()
        self._random_state: int | None = None
        self.digests: list[str] = []
        """A digest of each sample since the list was last emptied."""
        self.seen_ops = SeenOps()
        self.draws_random, self.draw_checksum = False, 0

    def note_module(self, module: torch.nn.Module, *_: Any) -> None:
        """Remember a module, for as long as the script keeps it."""
        self._modules[id(module)] = module

    def models_with(self, parameters: Iterable[torch.Tensor]) -> list[torch.nn.Module]:
        """Return the outermost modules that hold any of these parameters, the oldest first."""
        modules, wanted = list(self._modules.values()), set(map(id, parameters))
        inner = {id(part) for module in modules for part in module.modules() if part is not module}
        outermost = (module for module in modules if id(module) not in inner)
        return [module for module in outermost if not wanted.isdisjoint(map(id, module.parameters()))]

    def begins_training_forward(self, module: torch.nn.Module) -> bool:
        """Return whether this call of a module is a model's, and not an inner, a recomputed or an evaluating one."""
        is_outermost = self._hook is None and torch._C._current_graph_task_id() == -1
        can_hook = not isinstance(module, torch.jit.ScriptModule)
        return is_outermost and can_hook and torch.is_grad_enabled() and next(module.parameters(), None) is not None

    def watch(self, model: torch.nn.Module) -> None:
        """Watch the forward that the model is about to run, and all that follows up to the backward."""
        self.note_module(model)
        # A global hook is not given the keyword arguments, so the model gets one of its own for this call.
        self._hook = model.register_forward_hook(self._after_forward, with_kwargs=True, always_call=True)
        if self._random_state is None:
            self._random_state = _random_state()
            if self._counts_choices:
                self._until_backward.enter_context(ChoiceObserver(self.seen_ops, next(model.parameters()).device))

    def _after_forward(self, model: torch.nn.Module, args: Any, kwargs: Any, _: Any = None) -> None:
        self._hook.remove()
        self._hook, self._fed_module = None, self._fed_module or id(model)
        if id(model) == self._fed_module and isinstance(kwargs, dict):
            self.digests += _digests(args, kwargs)

    def end_forwards(self) -> None:
        """Handle the start of a backward. If no forward was seen, as inside torch.compile, it may have drawn."""
        self._until_backward.close()
        if (state := _random_state()) != self._random_state:
            self.draws_random = True
            self.draw_checksum += state
        self._random_state = None


def _random_state() -> int:
    """Return a checksum of the state of torch's global generators."""
    on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
    return zlib.crc32(
        b"".join(bytes(generator.get_state().tolist()) for generator in (torch.default_generator, *on_gpu))
    )


def _digests(args: Any, kwargs: dict[str, Any]) -> list[str]:
    """Return a digest of each row of a model's first input, whatever its padding and its precision."""
    tensors = (leaf for leaf in tree_leaves((kwargs.get("input_ids"), args, kwargs)) if isinstance(leaf, torch.Tensor))
    first = next((tensor for tensor in tensors if tensor.ndim and tensor.layout == torch.strided), None)
    if first is None or first.is_nested or first.is_complex():
        return []
    inputs, mask = local_tensor(first).cpu(), kwargs.get("attention_mask")
    values = (inputs.bfloat16().view(torch.int16) if inputs.is_floating_point() else inputs.long()).numpy()
    rows = list(values) if len(values) <= _MOST_ROWS else [values]
    if isinstance(mask, torch.Tensor) and mask.shape == inputs.shape and len(rows) == len(mask):
        rows = [row[kept] for row, kept in zip(rows, mask.cpu().bool().numpy(), strict=True)]
    return [hashlib.sha256(row.tobytes()).hexdigest()[:12] for row in rows]
