"""The former names of `repro.cli.options`, kept until the last tests have moved off them."""

from enum import Enum
from typing import TYPE_CHECKING

from repro.cli import options
from repro.run.options import RunOptions

if TYPE_CHECKING:
    from repro.run.plan import Plan


class ScaleName(str, Enum):
    cpu = "cpu"
    virtual_gpu = "virtual-gpu"
    one_gpu = "one-gpu"
    full = "full"


def plan_from(case: str, scale: ScaleName) -> "Plan":
    return options.plan_from(RunOptions(case, scale.value))
