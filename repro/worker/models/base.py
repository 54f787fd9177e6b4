"""Defines `ModelAdapter`, through which the worker builds a model of any family, feeds it and computes its loss."""

import random
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from repro.protocol.job import Job
from repro.protocol.shards import ShardSpec
from repro.registry import load
from repro.worker.dtensor import placed_like
from repro.worker.rank_log import Unsupported


@dataclass(frozen=True)
class Batch:
    """One micro-batch."""

    data: Any
    """The inputs and targets, in any form. Only the adapter that made them reads them."""
    digests: list[str]
    """A short text that identifies each sample. The host compares them to tell whether variants saw the same data."""


@dataclass(frozen=True)
class LocalShard:
    """A parameter or a buffer as this rank holds it."""

    spec: ShardSpec
    tensor: torch.Tensor

    def elements(self, tensor: torch.Tensor | None = None) -> torch.Tensor:
        """Return this rank's elements, flat and without padding, possibly as a view. Any holes in them are zeros.

        If `tensor` is given, it is read instead. It must be sharded like the gradient, and read on all ranks.
        """
        local = local_tensor(self.tensor if tensor is None else placed_like(tensor, self.tensor))
        if not self.spec.runs:
            return local.reshape(-1)[self.spec.local_slice]
        rows = local.new_zeros(self.spec.spanned_shape)
        for in_rows, in_local in self.spec.blocks() if local.shape == self.spec.held_shape else ():
            rows[in_rows] = local[in_local]
        return rows.view(-1)

    def overwrite(self, values: torch.Tensor) -> None:
        """Set this rank's elements in place, from a value for each of `spec.indices`."""
        local = local_tensor(self.tensor)
        if not self.spec.runs:
            local.view(-1)[self.spec.local_slice] = values
        for in_rows, in_local in self.spec.blocks() if self.spec.runs else ():
            local[in_local] = values.view(self.spec.spanned_shape)[in_rows]


class ModelAdapter(ABC):
    """A family of models, together with their data and their loss.

    To add a family, subclass this in a new file of this package, implement `build`, `batch`, `forward` and `loss`,
    and name the class as the `adapter` of a new row in `repro/registry/models.py`. Every parallel strategy, compiler
    and check then works with it. `self.job.model` has the name, config and dtype that the case asks for, and
    `self.device` is the device to train on.

    Variants are comparable only if they start from the same weights. torch is seeded alike on every rank of every
    variant before `build`, which is enough for most models. Otherwise override `share_start` or `load_start`.
    """

    blocks: tuple[type, ...] = ()
    """The module classes that FSDP makes units of, and whose activations are checkpointed."""
    package = "repro.worker.models"
    """The package that defines the model's classes. A memory breakdown attributes tensors to those classes."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        self.dtype: torch.dtype | None = job.model.dtype and getattr(torch, job.model.dtype)
        """The dtype that `build` must convert the model to, or None to leave it as it is."""
        self.higher_precision: torch.dtype | None = None
        """Set during calibration to the dtype that floating-point inputs, and tensors made in the forward, need."""
        self.loss_dtype = "float32"
        """The dtype in which the recorded loss was computed. Change it if `forward` itself returns the loss."""
        self.draws_random = False
        """Set this if the forward draws random numbers, as dropout does."""
        self.draw_checksum = 0
        """Add a checksum of the generators' state after such a forward. It shows when two runs drew differently."""
        self.may_choose = job.model.family.has_any_modules
        """Whether the model may make discrete choices, as ReLUs and routers do. The calibration then watches them."""

    @property
    def recorded_draws(self) -> int:
        """`draw_checksum`, or 0 if another rank with the same batches speaks for this one."""
        return self.draw_checksum if self.job.records_batches(torch.distributed.get_rank()) else 0

    @abstractmethod
    def build(self, device: torch.device) -> torch.nn.Module:
        """Return a new model on `device`. This is called again for calibration and for the `reload` check."""

    @abstractmethod
    def batch(self, step: int, index: int) -> Batch:
        """Return micro-batch `index` of a step's global batch.

        It must depend only on the job's seed, `step` and `index`, and never on the rank, so that the global batch
        is the same however ranks and gradient accumulation divide it.
        """

    @abstractmethod
    def forward(self, module: torch.nn.Module, batch: Batch) -> torch.Tensor:
        """Call `module`, which is the model inside its wrappers, and return one tensor, such as the logits."""

    @abstractmethod
    def loss(self, output: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return the scalar loss. To record it, the worker calls this again with `output` in at least float32."""

    def generators(self) -> list[torch.Generator]:
        """Return the global generators that the model can draw from."""
        on_gpu = [torch.cuda.default_generators[self.device.index]] if self.device.type == "cuda" else []
        return [torch.default_generator, *on_gpu]

    def seed_draws(self, step: int, index: int) -> int:
        """Seed the global generators for a micro-batch, so that dropout does not depend on which rank has it.

        Return another seed for the data of that micro-batch.
        """
        training = self.job.training
        seeds = np.random.SeedSequence([training.seed, step, index % training.distinct_samples]).generate_state(2)
        for generator in self.generators():
            generator.manual_seed(int(seeds[1]))
        random.seed(int(seeds[1]))
        np.random.seed(seeds[1])
        return int(seeds[0])

    @contextmanager
    def watching_forward(self) -> Iterator[None]:
        """Note whether the block draws random numbers. During calibration, its new tensors get the higher precision."""
        before = [generator.get_state() for generator in self.generators()]
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(self.higher_precision or default_dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(default_dtype)
        after = [generator.get_state() for generator in self.generators()]
        if not all(map(torch.equal, before, after)):
            self.draws_random = True
            self.draw_checksum += zlib.crc32(torch.cat(after).numpy().tobytes())

    def parallelize(self, model: torch.nn.Module, mesh: Any) -> None:
        """Apply tensor parallelism to the model in place, over a mesh of one dimension."""
        raise Unsupported(f"{self.job.model.family.noun} has no plan for tensor parallelism")

    def outer_units(self, model: torch.nn.Module) -> list[torch.nn.Module]:
        """Return the modules besides the blocks that FSDP2 may make units of."""
        return []

    def initialize(self, model: torch.nn.Module) -> None:
        """Initialize a model after `to_empty`. Only families that can be built on the meta device need this."""
        raise NotImplementedError

    def share_start(self, model: torch.nn.Module) -> None:  # noqa: B027
        """Give the model the shared initial weights, once, before any wrapper has seen it."""

    def load_start(self, model: torch.nn.Module, parameters: list[LocalShard], buffers: list[LocalShard]) -> None:  # noqa: B027
        """Overwrite this rank's shards with the shared initial weights, before each pass that starts from them."""


def make_adapter(job: Job, device: torch.device) -> ModelAdapter:
    """Return an adapter of the job's model family. Its module is imported only now, as a stack may lack others."""
    adapter: ModelAdapter = load(str(job.model.family.adapter))(job, device)
    return adapter


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's dense part of a tensor. DTensors are never gathered, which crashes over gloo on a GPU."""
    detached = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()
    local = detached.to_local() if hasattr(detached, "to_local") else detached
    return local.wait() if hasattr(local, "wait") else local  # The result of a collective may still be on its way.


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name as the records spell it, such as `bfloat16`."""
    return str(dtype).removeprefix("torch.")
