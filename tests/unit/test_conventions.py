"""Rules about the source that no linter has. docs/architecture.md gives the reasons."""

import ast
import re
from collections import defaultdict
from functools import cache

import pytest

from repro.registry.checks import CHECKS
from repro.registry.launchers import LAUNCHERS, RUNTIMES
from repro.registry.models import MODEL_FAMILIES
from repro.registry.scales import SCALES
from tests.support import ROOT

# For each table: its names, what the source calls a value that holds one of them, and where they may be compared.
TABLES = [
    (CHECKS, r"check(s|\.name|_names?)?\b|claimed|\.spec\.name", ["registry/checks.py"]),
    (SCALES, r"scale|shows_at|only_at", ["registry/scales.py"]),
    (MODEL_FAMILIES, r"(model|source)\.kind|^kind$|family", ["registry/models.py"]),
    (LAUNCHERS, r"launcher", ["registry/launchers.py"]),
    (RUNTIMES, r"runtime", ["registry/launchers.py"]),
]
VAGUE_NAMES = {"each", "found"}
pytestmark = pytest.mark.xdist_group("conventions")  # One process parses the source, once.


@cache
def source_trees(folder):
    paths = [path for path in (ROOT / folder).rglob("*.py") if "data" not in path.parts]
    return {str(path.relative_to(ROOT)): ast.parse(path.read_text()) for path in sorted(paths)}


@cache
def source_nodes(folder):
    return [(path, node) for path, tree in source_trees(folder).items() for node in ast.walk(tree)]


def literals_in(node):
    """Return the strings that a node spells out, alone or in a tuple, list or set."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return {text for item in node.elts for text in literals_in(item)}
    return {node.value} if isinstance(node, ast.Constant) and isinstance(node.value, str) else set()


def compared_operands(node):
    if isinstance(node, ast.Compare):
        return [node.left, *node.comparators]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.Sub):
        return [node.left, node.right]
    if isinstance(node, ast.Match):
        patterns = (part for case in node.cases for part in ast.walk(case.pattern))
        return [node.subject, *(part.value for part in patterns if isinstance(part, ast.MatchValue))]
    return []


def compares_a_name_from_a_table(node, path=""):
    operands = compared_operands(node)
    literals = {text for operand in operands for text in literals_in(operand)}
    return bool(literals) and any(
        literals & set(names)
        and not path.endswith(tuple(owners))
        and any(
            re.search(holder, ast.unparse(operand)) for operand in operands if not isinstance(operand, ast.Constant)
        )
        for names, holder, owners in TABLES
    )


def multiplies_by_a_boolean(node, path=""):
    """Without types, only repeating something by a number, a length or a name like a count passes."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
        return False
    is_sequence = isinstance(node.left, ast.JoinedStr | ast.List | ast.Tuple) or literals_in(node.left)
    is_count = re.fullmatch(r"\d+|len\(.*\)|[\w.]*(count|ranks|processes|steps|layers|size)", ast.unparse(node.right))
    return bool(is_sequence and not is_count)


def loops_only_to_raise(node, path=""):
    return isinstance(node, ast.For) and isinstance(node.body[-1], ast.Raise | ast.Return) and not node.orelse


def binds_a_vague_name(node, path=""):
    if isinstance(node, ast.Name):
        return node.id in VAGUE_NAMES and isinstance(node.ctx, ast.Store)
    return isinstance(node, ast.arg) and node.arg in VAGUE_NAMES


RULES = [compares_a_name_from_a_table, multiplies_by_a_boolean, loops_only_to_raise, binds_a_vague_name]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_no_source_file_breaks_a_rule(rule):
    folders = (
        ("repro", "benchmarks", "docker")
        if rule is compares_a_name_from_a_table
        else ("repro", "benchmarks", "docker", "tests")
    )
    nodes = (pair for folder in folders for pair in source_nodes(folder))
    assert [f"{path}:{node.lineno}" for path, node in nodes if rule(node, path)] == []


@pytest.mark.parametrize(
    ("rule", "broken", "sound"),
    [
        (compares_a_name_from_a_table, 'finding.check == "loss"', 'stage == "gradients"'),
        (compares_a_name_from_a_table, 'checks & {"finite", "replicas"}', "check in checks"),
        (compares_a_name_from_a_table, 'plan.scale in ("cpu", "full")', 'job.device == "cpu"'),
        (compares_a_name_from_a_table, 'job.model.kind != "script"', 'failure.phase == "script"'),
        (compares_a_name_from_a_table, 'match site.launcher:\n case "slurm": pass', "site.launcher_spec.is_remote"),
        (compares_a_name_from_a_table, 'site.runtime == "docker"', 'program == "docker"'),
        (multiplies_by_a_boolean, '"s" * (number > 1)', '"-" * len(title)'),
        (multiplies_by_a_boolean, '["--fixed"] * options.fixed', "[0] * ranks"),
        (loops_only_to_raise, "for key in wrong: raise KeyError(key)", "for key in keys:\n if key: raise KeyError"),
        (binds_a_vague_name, "[each for each in ranks]", "[rank for rank in ranks]"),
    ],
)
def test_a_rule_tells_what_breaks_it_from_what_does_not(rule, broken, sound):
    assert [any(map(rule, ast.walk(ast.parse(code)))) for code in (broken, sound)] == [True, False]


def test_no_two_types_share_a_name():
    places = defaultdict(list)
    for path, tree in source_trees("repro").items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(path)
            elif isinstance(node, ast.Assign) and re.fullmatch(
                r"_?([A-Z][a-z]+)+", name := ast.unparse(node.targets[0])
            ):
                places[name.lstrip("_")].append(path)
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
