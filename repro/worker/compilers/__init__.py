"""Ways to compile a model. A new one is a subclass of `Compiler` and a line in `COMPILERS`."""

from repro.protocol.job import CompilerKind
from repro.worker.compilers.compiler import Compiler
from repro.worker.compilers.inductor import Inductor
from repro.worker.compilers.thunder import ThunderFx, ThunderJit

__all__ = ["COMPILERS", "Compiler"]

COMPILERS: dict[CompilerKind, type[Compiler]] = {
    "eager": Compiler,
    "inductor": Inductor,
    "thunder_jit": ThunderJit,
    "thunder_fx": ThunderFx,
}
