"""What the release of format 1 stored still opens, and its JSON still has every key and value."""

import json
import re
import shutil
import tarfile

import pytest
from typer.testing import CliRunner

from repro.cli.commands import app
from tests.support import FORMAT_1, GPU_RUNS

PROSE_KEYS = {
    *("summary", "reason", "notes", "message"),
    *("runs_on", "models", "stacks", "cannot_run", "a_pass_is_inconclusive_because"),
}
BUDGETS = {"history_rows", "calibrate_up_to"}
"""A job may be told to record and to calibrate more than it was."""
SITE_OPTIONS = {"cpu": [], "one-gpu": ["--site", "sites/hosts.yaml"], "full": ["--site", "sites/slurm.yaml"]}


def printed_json(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return json.loads(result.stdout)


def numbers_in(text):
    return set(re.findall(r"(?<![\w.])\d+(?:\.\d+)?(?:e[-+]\d+)?", text))


def losses(released, current, path=()):
    """Yield what `released` has and `current` lacks. Prose may be reworded, but it must keep its numbers."""
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            yield from losses(value, current.get(key, "(no such key)"), (*path, key))
    elif isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        for old, new in zip(released, current, strict=True):
            yield from losses(old, new, path)
    elif isinstance(released, str) and isinstance(current, str) and path[-1] in PROSE_KEYS:
        if not numbers_in(released) <= numbers_in(current):
            yield path, released, current
    elif path[-1] in BUDGETS and isinstance(current, int) and released:
        if current < released:
            yield path, released, current
    elif current != (pytest.approx(released, rel=1e-6) if isinstance(released, float) else released):
        yield path, released, current


def test_a_lost_key_value_or_figure_is_noticed_and_a_rewording_is_not():
    released = {"status": "reproduced", "findings": [{"summary": "off by 0.25", "value": 0.25}]}
    reworded = {"status": "reproduced", "added": 1, "findings": [{"summary": "The error is 0.25.", "value": 0.25}]}
    assert not list(losses(released, reworded))
    for change in (
        {"status": "inconclusive"},
        {"findings": []},
        {"findings": [{"summary": "off by 0.25"}]},
        {"findings": [{"summary": "off by 0.5", "value": 0.25}]},
    ):
        assert len(list(losses(released, released | change))) == 1


def stored_run(name):
    archive = FORMAT_1 / "runs" / f"{name}.tar.xz"
    if not archive.exists():
        return next(path for path in (GPU_RUNS / f"{name}.tar.gz", FORMAT_1 / f"{name}.tar.gz") if path.exists())
    with tarfile.open(archive) as folder:
        folder.extractall(filter="data")
    return name


@pytest.mark.parametrize("saved", sorted(FORMAT_1.glob("verdicts/*.json")), ids=lambda path: path.stem)
def test_a_stored_run_gets_the_verdict_that_it_got(saved):
    verdict = printed_json("judge", stored_run(saved.stem), "--json")
    assert list(losses(json.loads(saved.read_text()), verdict)) == []


@pytest.mark.parametrize("saved", sorted(FORMAT_1.glob("plans/*.json")), ids=lambda path: path.stem)
def test_a_stored_case_and_site_get_the_plan_that_they_got(saved):
    case, scale = saved.stem.split(".")
    for folder in ("cases", "sites"):
        shutil.copytree(FORMAT_1 / folder, folder)
    plan = printed_json("show", f"cases/{case}.yaml", "--json", "--scale", scale, *SITE_OPTIONS[scale])
    assert list(losses(json.loads(saved.read_text()), plan)) == []


@pytest.mark.parametrize("site", sorted(FORMAT_1.glob("sites/*.yaml")), ids=lambda path: path.stem)
def test_a_stored_site_file_opens(site):
    plan = printed_json("show", "thunder-866", "--json", "--scale", "cpu", "--site", site)
    assert f"runtime: {plan['runtime']}" in site.read_text()


def test_a_stored_bundle_is_planned_with_the_options_that_it_was_run_with():
    plan = printed_json("show", FORMAT_1 / "doubled-gradient.tar.gz", "--json")
    ranks = {label: variant["jobs"]["values"]["ranks"] for label, variant in plan["variants"].items()}
    assert ranks == {"ddp/healthy": 2, "ddp/doubled": 2}


def without_prose(schema, definitions):
    """Return a schema with its references expanded and its titles and descriptions removed."""
    if isinstance(schema, list):
        return [without_prose(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        rest = {key: value for key, value in schema.items() if key != "$ref"}
        return without_prose(definitions[schema["$ref"].rpartition("/")[2]] | rest, definitions)
    prose = {key for key in ("title", "description") if isinstance(schema.get(key), str)}
    return {
        key: dict.fromkeys(value, "allowed") if key == "enum" else without_prose(value, definitions)
        for key, value in schema.items()
        if key not in {"$defs", *prose}
    }


def test_the_schema_of_a_case_has_only_gained_keys_and_choices():
    schemas = json.loads((FORMAT_1 / "case.schema.json").read_text()), printed_json("schema")
    assert list(losses(*(without_prose(schema, schema["$defs"]) for schema in schemas))) == []
