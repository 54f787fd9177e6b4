"""The ways to compile a model. A new one is a subclass of `Compiler` and a row here."""

from repro.protocol.job import CompilerKind
from repro.worker.compilers.base import Compiler, Inductor
from repro.worker.compilers.thunder import ThunderFx, ThunderJit

COMPILERS: dict[CompilerKind, type[Compiler]] = {
    "eager": Compiler,
    "inductor": Inductor,
    "thunder_jit": ThunderJit,
    "thunder_fx": ThunderFx,
}
