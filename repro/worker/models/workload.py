"""The adapter for a case's own model. docs/workloads.md describes the file that defines it."""

import hashlib
import importlib.util
import random
import sys
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from repro.protocol.job import Job
from repro.worker.case_files import CASE_FOLDER
from repro.worker.models.base import Batch, ModelAdapter, dtype_name
from repro.worker.rank_log import Unsupported


class Workload(ModelAdapter):
    """A model from a Python file with `build_model()` and `make_batch(generator)`. Its forward returns the loss."""

    package = "case_workload"

    def __init__(self, job: Job, device: torch.device) -> None:
        """Run the file afresh, so that what one training run leaves in its globals cannot affect another."""
        super().__init__(job, device)
        self.name = job.model.name
        sys.path[:] = dict.fromkeys([*sys.path, str(CASE_FOLDER)])
        spec = importlib.util.spec_from_file_location(self.package, CASE_FOLDER / self.name)
        assert spec and spec.loader, "the host accepts only .py files"
        self._file = sys.modules[self.package] = importlib.util.module_from_spec(spec)
        self._seed_everything()
        spec.loader.exec_module(self._file)
        self.blocks = tuple(getattr(self._file, "BLOCKS", ()))
        if job.training.checkpoint_activations and not self.blocks:
            raise Unsupported(f"checkpoint_activations needs BLOCKS in {self.name}: a list of module classes")

    def _seed_everything(self) -> None:
        seed = self.job.training.seed
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def build(self, device: torch.device) -> torch.nn.Module:
        self._seed_everything()
        model = self._file.build_model()
        if not isinstance(model, torch.nn.Module) or not any(param.requires_grad for param in model.parameters()):
            raise Unsupported(f"build_model() of {self.name} must return a torch.nn.Module with a parameter to train")
        return model.to(device, self.dtype)

    def parallelize(self, model: torch.nn.Module, mesh: Any) -> None:
        if not hasattr(self._file, "parallelize"):
            raise Unsupported(f"tp_size needs parallelize(model, mesh) in {self.name}")
        self._file.parallelize(model, mesh)

    def share_start(self, model: torch.nn.Module) -> None:
        """Broadcast rank 0's tensors, in case the file draws from a generator that was not seeded."""
        if self.job.processes > 1:
            for tensor in chain(model.parameters(), model.buffers()):
                shared = tensor.detach().contiguous()
                dist.broadcast(shared.reshape(-1).view(torch.uint8), 0)
                tensor.detach().copy_(shared)

    def batch(self, step: int, index: int) -> Batch:
        seed = self.seed_draws(step, index)
        try:
            arguments = self._file.make_batch(torch.Generator().manual_seed(seed))
        except Exception as error:
            raise Unsupported(f"make_batch() of {self.name} raised {type(error).__name__}: {error}") from error
        if not isinstance(arguments, (tuple, list)):
            got = type(arguments).__name__
            raise Unsupported(f"make_batch() of {self.name} must return a tuple of arguments, but it returned a {got}")
        return Batch(tree_map_only(torch.Tensor, self._to_device, arguments), [_digest(arguments)])

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """Move an input to the device. A floating-point one is rounded to the job's dtype even when calibrating."""
        placed = tensor.to(self.device)
        return placed.to(dtype=self.dtype).to(dtype=self.higher_precision) if placed.is_floating_point() else placed

    def forward(self, module: torch.nn.Module, batch: Batch) -> torch.Tensor:
        with self.watching_forward():
            loss = module(*batch.data)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            got = f"{loss.dtype} of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise Unsupported(f"the model of {self.name} must return a scalar loss, but it returned {got}")
        self.loss_dtype = dtype_name(loss.dtype)
        return loss

    def loss(self, output: torch.Tensor, batch: Batch) -> torch.Tensor:
        return output


def _digest(arguments: Any) -> str:
    """Return a short hash of the tensors, numbers and strings in a batch."""
    digest = hashlib.sha256()
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor):
            digest.update(leaf.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, (int, float, str)):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()[:12]
