"""What the commands share: the options that `repro.run.options` declares, the plan that they make, and `--json`."""

import json
from collections.abc import Callable
from dataclasses import fields, replace
from enum import Enum
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from repro.protocol.io import to_jsonable
from repro.protocol.virtual_gpu import GPUS, gpu_named
from repro.registry.scales import SCALES
from repro.run.options import FLAGS, RunOptions
from repro.utils import paths
from repro.utils.errors import BadInput

if TYPE_CHECKING:
    from repro.report.console import ProgressDisplay
    from repro.run.plan import Plan

CommandFunction = Callable[..., None]


def case_names(incomplete: str) -> list[str]:
    """Return the shipped cases and local YAML files that complete a word. Given none, the shell offers any file."""
    local = sorted(path.name for path in Path().glob("*.y*ml"))
    return [name for name in [*paths.shipped(paths.CASES), *local] if name.startswith(incomplete)]


def stack_names(incomplete: str) -> list[str]:
    """Return the shipped stacks, and the cases, that complete a word."""
    return [name for name in paths.shipped(paths.STACKS) if name.startswith(incomplete)] + case_names(incomplete)


JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
_CaseArgument = Annotated[
    str, typer.Argument(metavar="CASE", help="A shipped case's name, a file or a bundle.", autocompletion=case_names)
]
_ScaleChoice = Enum("_ScaleChoice", {name: name for name in SCALES}, type=str)  # type: ignore[misc]


def json_text(data: object) -> str:
    """Return what `--json` prints for the data, which may hold dataclasses."""
    return json.dumps(to_jsonable(data), indent=2)


def progress_display() -> "ProgressDisplay":
    """Return a new progress display. Its module is imported only now, so that `repro --help` starts quickly."""
    from repro.report.console import ProgressDisplay

    return ProgressDisplay()


def with_run_options(*names: str) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that gives a command the named fields of `RunOptions` as command-line options.

    The command has a parameter `options`, in which it receives their values as one `RunOptions`. Typer reads a
    command's options from its signature, so the decorator replaces that parameter with one for each name.
    """

    def decorate(command: CommandFunction) -> CommandFunction:
        @wraps(command)
        def call(**arguments: Any) -> None:
            options = _run_options({name: arguments.pop(name) for name in names})
            command(options=options, **arguments)

        parameters = []
        for parameter in signature(command).parameters.values():
            replacements = map(_parameter, names) if parameter.name == "options" else [parameter]
            parameters += [replacement.replace(kind=Parameter.KEYWORD_ONLY) for replacement in replacements]
        call.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call

    return decorate


def _parameter(name: str) -> Parameter:
    """Return the parameter that makes Typer offer a field of `RunOptions` on the command line."""
    if name == "case":
        return Parameter(name, Parameter.KEYWORD_ONLY, annotation=_CaseArgument)
    declared = next(get_args(field.type)[0] for field in fields(RunOptions) if field.name == name)
    # A GPU's name is taken as text, because it may be spelt loosely.
    parsed_as = {"scale": _ScaleChoice | None, "gpu": str | None}.get(name, declared)
    flag = FLAGS[name]
    option = typer.Option(
        flag.name,
        help=flag.help,
        metavar=flag.metavar,
        min=1 if flag.max else None,
        max=flag.max,
        autocompletion=(lambda: list(GPUS)) if name == "gpu" else None,
    )
    default = False if declared is bool else None
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[parsed_as, option])


def _run_options(parsed: dict[str, Any]) -> RunOptions:
    """Return the options for the values that Typer parsed. The case is empty for a command that takes none."""
    given: dict[str, Any] = {"case": ""} | {name: value for name, value in parsed.items() if value is not None}
    if "scale" in given:
        given["scale"] = given["scale"].value
    if "gpu" in given:
        try:
            given["gpu"] = gpu_named(given["gpu"])
        except ValueError as error:
            raise BadInput(f"--gpu: {error}") from None
    return RunOptions(**given)


def plan_from(options: RunOptions) -> "Plan":
    """Return the plan for this machine, after building any pin that names a checkout and opening any bundle."""
    from repro.launch.machine import this_machine
    from repro.run.planner import make_plan

    if options.pins:
        options = replace(options, pins=_build_local_pins(options.pins))
    if options.may_name_a_bundle:
        from repro.bundle.read import apply_bundle

        options = apply_bundle(options)
    return make_plan(options, this_machine())


def _build_local_pins(pins: list[str]) -> list[str]:
    """Return the pins, with each path of a checkout or a wheel replaced by the pin of the wheel in the cache."""
    from repro.stack.pin_sources import local_pin, names_a_path

    # A shell does not expand the tilde of `--pin=~/thunder`.
    as_path = {pin: Path(pin).expanduser() if pin.startswith("~/") else Path(pin) for pin in pins}
    with progress_display() as display:
        return [local_pin(as_path[pin], display.say) if names_a_path(pin) else pin for pin in pins]
