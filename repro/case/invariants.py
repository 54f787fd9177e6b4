"""What a case expects to hold, and what its report claims does not."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Discriminator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    Tag,
    WithJsonSchema,
    model_validator,
)

from repro.registry.checks import CHECKS, CheckSpec
from repro.registry.scales import SCALES
from repro.stack.spec import Pins
from repro.utils.schema import OneOf, Schema, key_error

CheckName = Annotated[str, OneOf(CHECKS)]
ScaleName = Annotated[str, OneOf(SCALES)]


def _check_size(value: Any) -> Any:
    if isinstance(value, str) and not re.fullmatch(r"\d+(\.\d+)? *([kmgt]i?)?b", value.strip(), re.IGNORECASE):
        raise ValueError(f"{value!r} is not a size; write it with a unit, like 80 GB or 80 GiB")
    return value


Size = Annotated[ByteSize, BeforeValidator(_check_size), WithJsonSchema({"type": "string", "examples": ["80 GB"]})]


def _check_positive(size: int) -> int:
    if size <= 0:
        raise ValueError("must be above 0")
    return size


PositiveSize = Annotated[Size, AfterValidator(_check_positive)]


class Invariant(Schema):
    """Something that should hold for every variant."""

    shorthand: ClassVar[str] = "check"

    check: CheckName
    rtol: NonNegativeFloat | None = None
    """The relative tolerance. Giving one of rtol and atol sets the other to 0; with neither, it is calibrated."""
    atol: NonNegativeFloat | None = None
    """The absolute tolerance."""
    max: Size | None = None
    """The ceiling on allocated device memory; for memory_growth, on the bytes gained in a step."""
    max_ratio: PositiveFloat | None = None
    """The ceiling as a multiple of the reference's figure."""
    max_objects: NonNegativeFloat | None = None
    """The ceiling on the Python objects gained in a step."""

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
        """It needs a reference beside the variant."""
        return self.spec.compares or self.max_ratio is not None


class Claim(Schema):
    """An invariant that the report says is violated."""

    shorthand: ClassVar[str] = "check"

    check: CheckName
    variant: str | None = None
    """Left out, any variant but the reference meets the claim."""
    cell: str | None = None
    """Left out, any cell of the matrix does."""
    says: Annotated[str, Field(min_length=1)] | None = None
    """Text that the finding must contain. Any other violation of the check is a different failure."""

    @property
    def spec(self) -> CheckSpec:
        """The row of its check."""
        return CHECKS[self.check]


class Reported(Schema):
    """A figure from the report."""

    cell: str | None = None
    variant: str
    peak_memory: Annotated[
        Annotated[Literal["OOM"], Tag("<word>")] | Annotated[PositiveSize, Tag("<size>")],
        Discriminator(lambda value: "<word>" if str(value).upper() == "OOM" else "<size>"),
        BeforeValidator(lambda value: value.upper() if str(value).upper() == "OOM" else value),
    ]
    """A size, or OOM."""


class Bug(Schema):
    """What the report claims."""

    violates: list[Claim] = []
    error: Annotated[str, Field(min_length=1)] | None = None
    """For a crash: text that its message contains. It implies a claim on `completes`, unless `reload` is claimed."""
    shows_at: list[ScaleName] = []
    """Scales smaller than full that are known to show the bug. A pass at any other is inconclusive."""
    only_at: list[ScaleName] = []
    """For a bug that no other scale has, such as one of gloo: a run gets the largest of these by default."""
    fixed_in: Pins = []
    """The pins that `--fixed` applies."""

    @model_validator(mode="after")
    def _check_claims(self) -> "Bug":
        if not self.violates and not self.error:
            raise key_error("violates", "a bug needs 'violates' or 'error'")
        return self

    @property
    def claims_out_of_memory(self) -> bool:
        """Of a GPU: a kill by the host's kernel is never the bug."""
        return re.search(r"(?i:out ?of ?memory)|\bOOM\b", self.error or "") is not None

    @property
    def claims(self) -> list[Claim]:
        checks = [claim.check for claim in self.violates]
        if not self.error or "completes" in checks:
            return self.violates
        if "reload" in checks:  # A load that is refused does not end the ranks.
            signed = {"says": self.error}
            return [e.model_copy(update=signed) if e.check == "reload" and not e.says else e for e in self.violates]
        return [*self.violates, Claim(check="completes")]
