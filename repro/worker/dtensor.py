"""Reads from a DTensor's own mesh and placements which of its elements this rank holds."""

from functools import lru_cache
from typing import Any

import torch

from repro.protocol.shards import ShardLocation, Split
from repro.worker.rank_log import Unsupported


def is_dtensor(tensor: Any) -> bool:
    """Return whether this is a DTensor. The class has moved between releases, and importing it takes time."""
    return isinstance(tensor, torch.Tensor) and hasattr(tensor, "placements")


def locate_dtensor(tensor: Any) -> ShardLocation:
    """Return the location of this rank's part. Its replica is named after the lowest rank that has a part of it."""
    mesh = tensor.device_mesh
    splits, ranks = [], mesh.mesh
    for mesh_dim, (placement, coordinate) in enumerate(zip(tensor.placements, mesh.get_coordinate(), strict=True)):
        if placement.is_replicate():
            ranks = ranks.narrow(mesh_dim, coordinate, 1)
        elif hasattr(placement, "dim"):
            pieces = int(getattr(placement, "split_factor", 1))
            splits.append(Split(placement.dim % tensor.ndim, coordinate, mesh.size(mesh_dim), pieces))
        else:
            raise Unsupported(f"a weight with the placement {placement} cannot be recorded")
    return _located(int(ranks.min()), tuple(tensor.shape), tuple(splits))


_located = lru_cache(4096)(ShardLocation.in_dtensor)


def placed_like(tensor: Any, parameter: Any) -> Any:
    """Return a gradient with its parameter's placements. That of a sequence-parallel norm is still a partial sum."""
    if not (is_dtensor(tensor) and is_dtensor(parameter)) or tensor.placements == parameter.placements:
        return tensor
    return tensor.detach().redistribute(placements=parameter.placements)


def by_mesh(parameters: Any) -> list[list[torch.Tensor]]:
    """Group parameters by their device mesh, if any. One fused or foreach call cannot mix the groups."""
    groups: dict[Any, list[torch.Tensor]] = {}
    for parameter in parameters:
        groups.setdefault(parameter.device_mesh if is_dtensor(parameter) else None, []).append(parameter)
    return list(groups.values())
