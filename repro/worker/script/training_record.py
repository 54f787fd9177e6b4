"""Records the steps that one rank of a script takes. It writes its own files, and needs no other rank for that."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from repro.protocol import records
from repro.protocol.io import append_json, to_jsonable
from repro.protocol.job import Job
from repro.protocol.shards import ShardSpec
from repro.protocol.sketches import ZERO_SKETCH, ShardSketch, StepSketches
from repro.worker.capture.aggregate import write_indexed_arrays
from repro.worker.capture.finite_watch import FiniteWatch
from repro.worker.capture.norm_error import norm_error
from repro.worker.capture.sketch import sketch_of
from repro.worker.capture.snapshot import sample_of, write_samples
from repro.worker.script.parameters import WatchedParameter
from repro.worker.script.perturbation import Perturbation

_MOST_STEPS = 200
_UNCOMPRESSED = 0
"""The compression level of the samples. Compressing them would add seconds to the script's own time."""


class TrainingRecord:
    """Writes the gradients and the weights of each step, for as many steps as fit in the job's history."""

    def __init__(self, job: Job, folder: Path, parameters: list[WatchedParameter], perturbation: Perturbation) -> None:
        """Record the initial weights."""
        self._job, self.folder, self._parameters, self._perturbation = job, folder, parameters, perturbation
        self._step_began = time.perf_counter()
        self._most_steps = min(_MOST_STEPS, max(1, job.history_rows // (2 * len(parameters))))
        self.steps, self.watch = 0, FiniteWatch()
        self._norm_error = 0.0
        self._sketches: StepSketches = {}
        self._samples: dict[records.Snapshot, dict[ShardSpec, NDArray[np.float32]]] = {
            name: {} for name in ("buffers", "gradients", "end", "gradient_rms")
        }
        self._states: dict[tuple[str, str], torch.Tensor] = {}
        self._add_weights(parameters)
        write_samples(folder, "start", self._samples["end"], _UNCOMPRESSED)
        self._write_sketches()

    @property
    def is_full(self) -> bool:
        """Whether no further step is recorded."""
        return self.steps >= self._most_steps

    def add_gradients(self, optimizer: Any) -> None:
        """Add the gradients that an optimizer is about to use. A fused one has yet to divide them by the loss scale."""
        scale = getattr(optimizer, "grad_scale", None)
        self._norm_error = max(self._norm_error, norm_error(optimizer))
        for parameter in self._stepped_by(optimizer):
            spec, gradient = parameter.spec, parameter.owner.grad
            flat = None if gradient is None else self._readable(parameter.elements(gradient))
            if flat is not None and scale is not None:
                flat = flat / float(scale)
            sketch = None if flat is None else sketch_of(torch, flat, spec.indices)
            self._sketches.setdefault(("gradients", spec.name), ShardSketch(spec.replica, spec.held_elements, sketch))
            if self.steps == 0 and (flat is not None or not spec.indices):
                self._samples["gradients"].setdefault(spec, sample_of(spec, torch.zeros(0) if flat is None else flat))

    def add_update(self, optimizer: Any) -> None:
        """Add the weights that an optimizer has just stepped, and its state."""
        self._add_weights(stepped := self._stepped_by(optimizer))
        for parameter in stepped:
            spec = parameter.spec
            for key, value in optimizer.state.get(parameter.owner, {}).items():
                if torch.is_tensor(value) and value.is_floating_point() and value.shape == parameter.owner.shape:
                    self._states[spec.name, key] = flat = self._readable(parameter.elements(value))
                    if key == "exp_avg_sq":
                        self._samples["gradient_rms"][spec] = np.sqrt(sample_of(spec, flat))
            if not spec.indices:
                self._samples["gradient_rms"][spec] = np.zeros(0, np.float32)

    def end_step(self, losses: list[float], digests: list[str], buffers: Mapping[str, torch.Tensor]) -> None:
        """Write the step, now that every optimizer has had its turn."""
        self.steps += 1
        began, self._step_began = self._step_began, time.perf_counter()
        loss, seconds = sum(losses or [math.nan]), self._step_began - began
        step = records.Step(self.steps, loss, digests, seconds, norm_error=self._norm_error)
        append_json(self.folder / records.STEPS, step)
        self.watch.look(self.steps, buffers, self._states)
        self._states = {}
        self._write_sketches()

    def finish(self) -> None:
        """Write the snapshots. Buffers have none, since a forward has changed them before the first step is seen."""
        for name, samples in self._samples.items():
            write_samples(self.folder, name, samples, _UNCOMPRESSED)

    def _stepped_by(self, optimizer: Any) -> list[WatchedParameter]:
        stepped = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        return [parameter for parameter in self._parameters if id(parameter.owner) in stepped]

    def _readable(self, flat: torch.Tensor) -> torch.Tensor:
        """Return the elements where it is quickest to compute with them, which on a virtual GPU is the CPU."""
        return flat.cpu() if self._job.virtual_gpu else flat

    def _add_weights(self, parameters: Sequence[WatchedParameter]) -> None:
        for parameter in parameters:
            spec, flat = parameter.spec, self._readable(self._perturbation.undone(parameter))
            sketch = sketch_of(torch, flat, spec.indices)
            self._sketches["update", spec.name] = ShardSketch(spec.replica, spec.held_elements, sketch)
            self._samples["end"][spec] = sample_of(spec, flat)

    def _write_sketches(self) -> None:
        """Write this step's sketches, and keep those of the weights for any that the next step leaves alone."""
        index = [(*key, row.replica, row.elements, row.sketch is not None) for key, row in self._sketches.items()]
        sketches = np.array([ZERO_SKETCH if row.sketch is None else row.sketch for row in self._sketches.values()])
        write_indexed_arrays(
            self.folder / records.STEP_SKETCHES.format(self.steps), to_jsonable(index), sketches=sketches
        )
        self._sketches = {key: row for key, row in self._sketches.items() if key[0] == "update"}
