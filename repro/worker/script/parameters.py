"""Finds the parameters of a script's models, by the names that they have without any wrapper, and locates them."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from repro.protocol.shards import Shape, ShardLocation, ShardSpec
from repro.worker import compat
from repro.worker.dtensor import is_dtensor, locate_dtensor
from repro.worker.models.base import LocalShard, dtype_name, local_tensor

_WRAPPED = re.compile(r"_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module|forward_module|original_module)")
"""The attributes under which torch.compile, FSDP1, activation checkpointing and Fabric keep the module they wrap."""
_MOST_SAMPLES, _SMALLEST_SAMPLE = 1 << 22, 256


@dataclass(frozen=True, eq=False)
class WatchedParameter:
    """One parameter as this rank holds it."""

    spec: ShardSpec
    owner: torch.Tensor
    """The tensor that the optimizer steps. Under FSDP1 it may hold other parameters too."""
    part: slice | None = None
    """Under FSDP1, the elements of the flattened owner that are this parameter's."""

    def elements(self, tensor: torch.Tensor | None = None) -> torch.Tensor:
        """Return this rank's flat elements of the parameter, or of a tensor like its owner, such as the gradient."""
        if self.part is None:
            return LocalShard(self.spec, self.owner).elements(tensor)
        return (self.owner if tensor is None else tensor).detach().reshape(-1)[self.part]


def named_modules(models: Sequence[torch.nn.Module]) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield each module once, after the prefix of its tensors' names. Further models are numbered."""
    seen: set[int] = set()

    def walk(prefix: str, module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
        if id(module) not in seen:
            seen.add(id(module))
            yield prefix, module
            is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
            for name, child in module.named_children():
                yield from walk(prefix if is_ddp or _WRAPPED.fullmatch(name) else f"{prefix}{name}.", child)

    for number, model in enumerate(models, 1):
        yield from walk(f"model {number}: " if number > 1 else "", model)


def find_parameters(
    models: Sequence[torch.nn.Module], stepped: Iterable[torch.Tensor], rank: int
) -> list[WatchedParameter]:
    """Return the parameters of the models, and then any others among those that an optimizer steps."""
    located: list[tuple[str, torch.Tensor, slice | None, Shape, ShardLocation]] = []
    seen: set[int] = set()

    def add(name: str, tensor: torch.Tensor) -> None:
        if id(tensor) not in seen and tensor.is_floating_point() and not tensor.is_meta:
            seen.add(id(tensor))
            location = locate_dtensor(tensor) if is_dtensor(tensor) else ShardLocation("whole", rank)
            located.append((name, tensor, None, tuple(tensor.shape), location))

    for prefix, module in named_modules(models):
        if hasattr(vars(module).get("_handle"), "flat_param"):
            ranks = (
                dist.get_process_group_ranks(module.process_group) if module._handle.uses_sharded_strategy else [rank]
            )
            for path, owner, part, shape, offset in compat.fsdp1_pieces(module):
                name = ".".join(word for word in path.split(".") if not _WRAPPED.fullmatch(word))
                located.append((prefix + name, owner, part, shape, ShardLocation("flat", min(ranks), offset)))
                seen.add(id(owner))
        for name, parameter in module.named_parameters(recurse=False):
            add(prefix + name, parameter)
    for number, tensor in enumerate([tensor for tensor in stepped if id(tensor) not in seen], 1):
        add(f"parameter {number}", tensor)

    is_small = sum(math.prod(shape) for *_, shape, _ in located) <= _MOST_SAMPLES
    limit = _MOST_SAMPLES if is_small else max(_MOST_SAMPLES // len(located), _SMALLEST_SAMPLE)
    watched = []
    for name, owner, piece, shape, location in located:
        local_shape = (piece.stop - piece.start,) if piece else tuple(local_tensor(owner).shape)
        spec = ShardSpec.at(location, name, shape, dtype_name(owner.dtype), local_shape, limit)
        watched.append(WatchedParameter(spec, owner, piece))
    return watched
