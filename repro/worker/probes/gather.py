"""Shares a small Python value among the ranks."""

from __future__ import annotations

from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


def from_all(value: T) -> list[T]:
    """Every rank's, by rank."""
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
