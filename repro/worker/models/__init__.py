"""What can be trained: a LitGPT model, or a case's own workload."""

from __future__ import annotations

import importlib

import torch

from repro.protocol.job import Job
from repro.worker.models.base import Batch, Task

__all__ = ["Batch", "Task", "task_class", "task_of"]

_TASKS = {"litgpt": "LitGpt", "workload": "Workload"}


def task_class(job: Job) -> type[Task]:
    """Imported only now, since a stack need not have LitGPT."""
    found: type[Task] = getattr(importlib.import_module(f"{__name__}.{job.model.kind}"), _TASKS[job.model.kind])
    return found


def task_of(job: Job, device: torch.device) -> Task:
    return task_class(job)(job, device)
