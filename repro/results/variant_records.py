"""The records of all the launches of one variant in one cell."""

from contextlib import suppress
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

from repro.protocol import records
from repro.protocol.virtual_gpu import VirtualGpu
from repro.results.failures import Failure, first_failure
from repro.results.finding import FindingRole, Inconclusive
from repro.results.reader import LaunchRecords, PassRecords
from repro.results.run_spec import FLOAT32, MEMORY, RERUN, RESUMED, SAVED, UNLIMITED, VALUES, VariantRef, shallow_launch
from repro.results.script_records import ScriptRecords


class VariantRecords:
    """The launches of one variant. `run_spec.py` says what `values`, `rerun`, `float32` and the others are for.

    `planned` lists the launches that the plan had. `shallow` lists those that measure memory at a reduced depth,
    whether they were planned or were added after the full depth ran out of memory or time.
    """

    def __init__(self, ref: VariantRef, records_folder: Path, gpu_memory: int | None) -> None:
        """Take the run's folder of records, and the memory of the reporter's GPU in bytes."""
        self.ref, self.name, self.gpu_memory = ref, ref.variant, gpu_memory
        folder, shallow_pattern = records_folder / ref.label, shallow_launch("*")
        names = {VALUES, RERUN, FLOAT32, SAVED, RESUMED, MEMORY, UNLIMITED, *ref.launches}
        names |= {path.name for path in folder.glob(shallow_pattern)}
        called = {RERUN: f"the rerun of {self.name}", RESUMED: f"the resumed run of {self.name}"}
        launches = {name: LaunchRecords(called.get(name, self.name), folder / name) for name in sorted(names)}
        self.saved, self.resumed = launches[SAVED], launches[RESUMED]
        self.values, self.rerun, self.float32 = launches[VALUES], launches[RERUN], launches[FLOAT32]
        self.memory, self.unlimited = launches[MEMORY], launches[UNLIMITED]
        self.planned = [launches[name] for name in ref.launches]
        self.shallow = [launch for name, launch in launches.items() if fnmatch(name, shallow_pattern)]

    def training(self, role: FindingRole) -> PassRecords:
        """Return the pass that the findings of a role are about."""
        if role == "main":
            return self._main
        return self.float32.main if role == "float32" else self.values.passes[role]

    @cached_property
    def _main(self) -> PassRecords:
        return training_in(self.values)

    @property
    def is_profiled(self) -> bool:
        """Whether a launch that measures memory and time was planned, at any depth."""
        return any(launch is self.memory or launch in self.shallow for launch in self.planned)

    @property
    def profile(self) -> PassRecords:
        """The pass that memory and time are read from: the one at full depth, or else the deepest that finished."""
        if self.memory.main.finished or not self.shallow:
            return self.memory.main
        finished = [launch.main for launch in self.shallow if launch.main.finished]
        return max(finished, key=depth, default=self.shallow[0].main)

    @cached_property
    def virtual_gpu(self) -> VirtualGpu | None:
        """The virtual GPU on which its memory was measured, or None if there was none."""
        with suppress(Inconclusive):
            return self.memory.job.virtual_gpu
        return None

    @cached_property
    def executors_missing(self) -> list[str]:
        """The Thunder executors that were asked for and are not installed.

        They are recorded before training, so a launch that failed has them too. With a virtual GPU only that launch
        counts, because the CPU ranks beside it lack the GPU's executors, as they do at scale `cpu`.
        """
        for launch in [self.memory] if self.virtual_gpu else self.planned:
            with suppress(Inconclusive):
                return launch.read(list[str], launch.rank_folders[0] / records.EXECUTORS_MISSING)
        return []

    @cached_property
    def out_of_memory(self) -> Failure | None:
        """The failure with which the full-size model ran out of GPU memory, or None if it did not."""
        if self.memory not in self.planned or self.memory.main.finished:
            return None
        failure = first_failure(self.memory)
        return failure if failure.kind == "device_oom" else None


def training_in(launch: LaunchRecords) -> PassRecords:
    """Return the records of a launch's main training, which for a script are those of what it was seen to do."""
    with suppress(Inconclusive):  # The first check that reads the job will say so.
        if launch.job.observes_script:
            return ScriptRecords(launch)
    return launch.main


def depth(pass_records: PassRecords) -> int:
    """Return the number of layers of the model in a launch at a reduced depth."""
    model = pass_records.job.model
    if model.family.depth_key not in model.config:
        raise pass_records.parent.damaged(pass_records.parent.folder / records.JOB)
    return int(model.config[model.family.depth_key])
