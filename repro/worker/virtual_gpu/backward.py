"""Runs backward passes on the virtual GPU in one fixed order.

Autograd gives a graph's CUDA nodes to one thread and its other nodes to the caller's. Where a graph has both, the two
race, and memory can depend on the winner. With no kernels to wait for, the host's load would decide the figure.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import torch

from repro.worker.operators import include_dispatch_key

# It is not the forward's thread, because torch gives each thread a cuBLAS workspace, and a real GPU has two.
_THREAD = ThreadPoolExecutor(max_workers=1, initializer=include_dispatch_key)


def backward_in_order(loss: torch.Tensor) -> None:
    _THREAD.submit(_backward_on_this_thread, loss).result()


def _backward_on_this_thread(loss: torch.Tensor) -> None:
    with torch.autograd.set_multithreading_enabled(False):
        loss.backward()
