"""The parts of a case that say what should hold (`invariants`) and what the report says went wrong (`bug`)."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    ByteSize,
    Discriminator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Tag,
    WithJsonSchema,
    model_validator,
)

from repro.registry.checks import CHECKS, COMPLETES, OUTPUT, CheckSpec
from repro.registry.scales import SCALES
from repro.stack.spec import Pins
from repro.utils.schema import OneOf, Schema, key_error
from repro.utils.text import suggest

CheckName = Annotated[str, OneOf(CHECKS)]
ScaleName = Annotated[str, OneOf(SCALES)]
_NonEmptyText = Annotated[str, Field(min_length=1)]


def _as_lines(value: Any) -> Any:
    """Split a text into those of its lines that are not blank."""
    return [line for line in value.splitlines() if line.strip()] or [""] if isinstance(value, str) else value


_PrintedLine = Annotated[str, Field(pattern=r"\S", max_length=1000)]
_PrintedLines = Annotated[
    list[_PrintedLine], Field(max_length=100), BeforeValidator(_as_lines, json_schema_input_type=str | list[str])
]


def _check_size(value: Any) -> Any:
    """Refuse a size without a unit, because 80 GB and 80 GiB differ by more than many limits allow."""
    if isinstance(value, str) and not re.fullmatch(r"\d+(\.\d+)? *([kmgt]i?)?b", value.strip(), re.IGNORECASE):
        raise ValueError(f"{value!r} is not a size; write it with a unit, like 80 GB or 80 GiB")
    return value


_SIZE_SCHEMA = WithJsonSchema({"type": "string", "examples": ["80 GB"]})
Size = Annotated[ByteSize, BeforeValidator(_check_size), _SIZE_SCHEMA]
PositiveSize = Annotated[ByteSize, Field(gt=0), BeforeValidator(_check_size), _SIZE_SCHEMA]


class Invariant(Schema):
    """A check that should hold for every variant, with its limits."""

    shorthand: ClassVar[str] = "check"

    check: CheckName
    """The name of the check."""
    rtol: NonNegativeFloat | None = None
    """The relative tolerance. Giving only one of rtol and atol sets the other to 0. With neither, it is calibrated."""
    atol: NonNegativeFloat | None = None
    """The absolute tolerance."""
    max: Size | None = None
    """The limit on allocated GPU memory. For memory_growth, it is the limit on the bytes gained in a step."""
    max_ratio: PositiveFloat | None = None
    """The limit as a multiple of the reference's peak memory or step time."""
    max_objects: NonNegativeFloat | None = None
    """The limit on the number of Python objects gained in a step."""
    at_step: PositiveInt | None = None
    """The step after which the checkpoint is saved. The default is half way."""
    ranks: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The number of ranks that load the checkpoint. The default is that of the ranks that saved it."""
    reuse_state_dict: bool | None = None
    """Take the model's state dict once, before training, and save that, as some trainers do."""

    @model_validator(mode="after")
    def _check_options(self) -> "Invariant":
        allowed = self.spec.options
        for name, value in self:
            if name != "check" and value is not None and name not in allowed:
                takes = " and ".join(allowed) or "no options"
                raise key_error(name, f"'{name}' does not apply to {self.check}, which takes {takes}")
        if "max_ratio" in allowed and self.max is None and self.max_ratio is None:
            raise key_error("check", f"{self.check} needs {' or '.join(allowed)}, or it could never fail")
        return self

    @property
    def spec(self) -> CheckSpec:
        """The row of its check."""
        return CHECKS[self.check]

    @property
    def compares(self) -> bool:
        """Whether it needs a reference beside the variant."""
        return self.spec.compares or self.max_ratio is not None

    @property
    def states_tolerance(self) -> bool:
        """Whether the case gives the tolerance, so that it is neither calibrated nor a default."""
        return self.rtol is not None or self.atol is not None


class Claim(Schema):
    """An invariant that the report says is violated."""

    shorthand: ClassVar[str] = "check"

    check: CheckName
    """The name of the check that is violated."""
    variant: str | None = None
    """The variant that violates it. If this is left out, any variant but the reference meets the claim."""
    cell: str | None = None
    """The cell of the matrix in which it is violated. If this is left out, any cell meets the claim."""
    code: str | None = None
    """The kind of violation, as one of the check's codes. A violation with another code is a different failure."""
    tensor: _NonEmptyText | None = None
    """The full name of the parameter or module that the finding must be about."""
    says: _NonEmptyText | None = None
    """Text that the finding must contain, in any letter case. Prefer `code`, which does not depend on wording."""

    @model_validator(mode="after")
    def _check_code(self) -> "Claim":
        if self.code is not None and self.code not in self.spec.codes:
            hint = suggest(self.code, self.spec.codes)
            raise key_error("code", f"{self.check} has no code {self.code!r:.80}; {hint}")
        return self

    @property
    def spec(self) -> CheckSpec:
        """The row of its check."""
        return CHECKS[self.check]


class Reported(Schema):
    """A peak of GPU memory that the report states."""

    cell: str | None = None
    """The cell of the matrix that it belongs to."""
    variant: str
    """The variant that it belongs to."""
    peak_memory: Annotated[
        Annotated[Literal["OOM"], Tag("<word>")] | Annotated[PositiveSize, Tag("<size>")],
        Discriminator(lambda value: "<word>" if str(value).upper() == "OOM" else "<size>"),
        BeforeValidator(lambda value: value.upper() if str(value).upper() == "OOM" else value),
    ]
    """A size, or OOM if the variant ran out of memory."""


class Bug(Schema):
    """What the report claims."""

    violates: list[Claim] = []
    """The invariants that are violated. The bug is reproduced only if all of them are."""
    error: _NonEmptyText | None = None
    """Text that the message of a crash contains. It implies a claim on `completes`, unless `reload` is claimed."""
    raised_at: _NonEmptyText | None = None
    """A line of source code that the traceback of that crash passes through."""
    prints: _PrintedLines = []
    """Lines that a script prints. A number matches to the digits that are given here, and `[...]` any list of them."""
    hangs: bool = False
    """The ranks hang. A deadlock meets this, and so do ranks whose collectives differ, however they then end."""
    mismatch: bool = False
    """The script's own comparison of two tensors fails, as in `assert torch.allclose(a, b)`."""
    mismatch_size: PositiveFloat | None = None
    """The largest difference that the report gives for that comparison. A far smaller one is not the same failure."""
    unknown: bool = False
    """What goes wrong is not known yet. The case runs and says what happened, but its status is inconclusive."""
    shows_at: list[ScaleName] = []
    """The scales smaller than full that are known to show the bug. A pass at any other is inconclusive."""
    only_at: list[ScaleName] = []
    """The only scales that have the bug, as for a bug in gloo. A run gets the largest of these by default."""
    fixed_in: Pins = []
    """The pins that `--fixed` applies."""

    @model_validator(mode="after")
    def _check_claims(self) -> "Bug":
        if not (self.violates or self.prints or self.signature or self.unknown):
            raise key_error("violates", "a bug needs 'violates' or 'error'; or 'hangs', 'prints' or 'mismatch'")
        if self.raised_at and not self.error:
            raise key_error("raised_at", "raised_at needs 'error', which may be just the type of the exception")
        return self

    @property
    def signature(self) -> str | None:
        """The ways in which the report says that the ranks fail, as words to follow "the report says"."""
        error = f"'{self.error}'" + (f" at '{self.raised_at}'" if self.raised_at else "")
        ways = {error: self.error, "that it hangs": self.hangs, "that a comparison fails": self.mismatch}
        return " or ".join(words for words, is_claimed in ways.items() if is_claimed) or None

    @property
    def claims_out_of_memory(self) -> bool:
        """Whether the error is a lack of GPU memory. A kill by the host's kernel never counts as the bug."""
        return re.search(r"(?i:out ?of ?memory)|\bOOM\b", self.error or "") is not None

    @property
    def claims(self) -> list[Claim]:
        """The claims under `violates`, together with those that the other keys imply."""
        claims = self.violates
        if self.prints and all(claim.spec is not OUTPUT for claim in claims):
            claims = [*claims, Claim(check=OUTPUT.name)]
        if not self.signature or any(claim.spec is COMPLETES for claim in claims):
            return claims
        # A refused state dict or checkpoint does not end the training, so the error is looked for in its own finding.
        if self.error and (on_export := [claim for claim in claims if {"export", "checkpoint"} & {*claim.spec.needs}]):
            return [
                claim.model_copy(update={"says": claim.says or self.error}) if claim in on_export else claim
                for claim in claims
            ]
        return [*claims, Claim(check=COMPLETES.name)]
