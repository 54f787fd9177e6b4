from pathlib import Path
from typing import get_args

import pytest

from repro.case.flags import Flags
from repro.case.invariants import Bug, CheckName, Claim, Invariant
from repro.case.schema import Case, OptimizerChoice
from repro.checks.failure import Kind
from repro.checks.finding import Cause, Finding
from repro.checks.verdict import Verdict
from repro.launch.site import Deadlines, Host, Options, Site
from repro.search.builds import Bisected, Probed
from repro.search.smallest import Kept, Smallest
from repro.stack.spec import StackSpec
from tests.support import ROOT, example, repro

DOCS = ROOT / "docs"


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("cases.md", [*Case.model_fields, *Bug.model_fields, *Claim.model_fields, *OptimizerChoice.model_fields]),
        ("flags.md", Flags.model_fields),
        ("stacks.md", StackSpec.model_fields),
        ("sites.md", [key for each in (Site, Host, Options, Deadlines) for key in each.model_fields]),
        ("checks.md", [*get_args(CheckName), *get_args(Kind), *Invariant.model_fields.keys() - {"check"}]),
        ("searches.md", [key for each in (Bisected, Probed, Smallest, Kept) for key in each.__dataclass_fields__]),
        ("run-folder.md", [key for each in (Verdict, Finding, Cause) for key in each.__dataclass_fields__]),
    ],
)
def test_the_reference_names_every_key(page, names):
    text = (DOCS / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_example_cases_and_the_benchmarks_are_valid():
    Path("example.yaml").write_text(example("cases.md", "yaml"))
    Path("workload.yaml").write_text(example("workloads.md", "yaml"))
    Path("bug.py").write_text(example("workloads.md", "python"))
    assert repro("validate", "example.yaml", "workload.yaml", *ROOT.glob("benchmarks/**/*.yaml")).returncode == 0
