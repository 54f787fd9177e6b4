import re
from pathlib import Path
from typing import get_args

import pytest
from typer.main import get_command

from repro.case.flags import Flags
from repro.case.invariants import Bug, Claim, Invariant
from repro.case.schema import Case, OptimizerChoice, Overrides
from repro.cli.commands import app
from repro.launch.site import CommandOptions, Deadlines, Host, Site
from repro.registry.checks import CHECKS
from repro.results.failures import Kind
from repro.results.finding import Cause, Finding
from repro.search.bisect import Bisected, Probed
from repro.search.minimize import RequiredSetting, Smallest
from repro.stack.spec import StackSpec
from repro.verdict.judge import Verdict
from tests.support import ROOT, example, repro

DOCS = ROOT / "docs"


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("cases.md", [*Case.model_fields, *Bug.model_fields, *Claim.model_fields, *OptimizerChoice.model_fields]),
        ("flags.md", Flags.model_fields),
        ("stacks.md", StackSpec.model_fields),
        ("sites.md", [key for schema in (Site, Host, CommandOptions, Deadlines) for key in schema.model_fields]),
        ("checks.md", [*CHECKS, *get_args(Kind), *Invariant.model_fields.keys() - {"check"}]),
        (
            "searches.md",
            [key for record in (Bisected, Probed, Smallest, RequiredSetting) for key in record.__dataclass_fields__],
        ),
        ("run-folder.md", [key for record in (Verdict, Finding, Cause) for key in record.__dataclass_fields__]),
    ],
)
def test_the_reference_names_every_key(page, names):
    text = (DOCS / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_example_cases_and_the_benchmarks_are_valid():
    Path("example.yaml").write_text(example("writing-a-case.md", "yaml"))
    Path("workload.yaml").write_text(example("workloads.md", "yaml"))
    Path("bug.py").write_text(example("workloads.md", "python"))
    assert repro("validate", "example.yaml", "workload.yaml", *ROOT.glob("benchmarks/**/*.yaml")).returncode == 0


@pytest.mark.parametrize(
    ("heading", "schema", "less"),
    [
        ("Keys of the case", Case, Overrides),
        ("Keys of the case, a cell or a variant", Overrides, None),
        ("Keys of `bug`", Bug, None),
    ],
)
def test_the_case_reference_has_the_schemas_keys_and_defaults_and_no_others(heading, schema, less):
    section = (DOCS / "cases.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1:3] for line in section.splitlines() if line.startswith("| `")]
    stated = {key: second.strip(" `") for keys, second in rows for key in re.findall(r"`(\w+)`", keys)}

    assert stated.keys() == schema.model_fields.keys() - (less.model_fields.keys() if less else set())
    defaults = {key: schema.model_fields[key].default for key in stated}
    plain = {key: str(default) for key, default in defaults.items() if isinstance(default, str | int | float)}
    assert {key: stated[key] for key in plain} == plain


def test_every_command_is_in_the_manual_and_every_page_in_the_readme():
    commands = {name for name, command in get_command(app).commands.items() if not command.hidden}
    assert set(re.findall(r"`repro ([a-z]+)", (DOCS / "commands.md").read_text())) == commands
    assert [page.name for page in DOCS.iterdir() if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(DOCS.iterdir())], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
