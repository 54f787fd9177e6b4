"""Runs a backward pass on the virtual GPU in one fixed order, where autograd's threads would race.

Autograd gives a graph's CUDA nodes to one thread and its other nodes to the caller's. Since January 2025 Thunder's
backward is a node on the meta device, so it races with the hooks of PyTorch's sharding wrappers, and gradients that
lose stay unsharded. How many lose depends on the host's load, which must not decide a figure.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import torch

from repro.protocol.job import Job
from repro.worker.operators import include_dispatch_key

# It is not the forward's thread, because torch gives each thread a cuBLAS workspace, and a real run has two.
_THREAD = ThreadPoolExecutor(max_workers=1, initializer=include_dispatch_key)


def run_backward(loss: torch.Tensor, job: Job) -> None:
    """Call `loss.backward()`, on one thread if the job is on a virtual GPU and has the race."""
    if job.virtual_gpu and job.compiler.kind == "thunder_fx" and job.sharding.kind != "none":
        _THREAD.submit(_backward_on_this_thread, loss).result()
    else:
        loss.backward()


def _backward_on_this_thread(loss: torch.Tensor) -> None:
    with torch.autograd.set_multithreading_enabled(False):
        loss.backward()
