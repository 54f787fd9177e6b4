"""What the Dockerfile and the stages must agree on. tests/cluster/test_images.py builds real images."""

import re

from repro.container.build import tags
from repro.container.stages import CaseStage, OwnStackStage, RunnerStage
from repro.stack.spec import shipped_stack
from tests.support import ROOT

DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text()


def stage_tags(base="sha256:1", key="first", case="title: one", arguments=()):
    return tags(base, [OwnStackStage(key), RunnerStage(), CaseStage("My_Case", {"case.yaml": case}, list(arguments))])


def test_the_default_base_is_that_of_the_default_stack():
    defaults = dict(re.findall(r"^ARG (\w+)=(.+)", DOCKERFILE, re.MULTILINE))

    assert defaults["BASE"] == shipped_stack(defaults["REPRO_STACK"]).spec.base


def test_every_stage_stops_at_a_target_of_the_dockerfile():
    targets = re.findall(r"^FROM \S+ AS (\w+)", DOCKERFILE, re.MULTILINE)

    assert targets == [CaseStage.target, OwnStackStage.target, RunnerStage.target]


def test_a_change_renames_its_own_stage_and_the_later_ones():
    before = stage_tags()

    def renamed(**change):
        return [old != new for old, new in zip(before, stage_tags(**change), strict=True)]

    assert [tag.partition(":")[0] for tag in before] == [
        f"thunder-repro/{name}" for name in ("stack", "runner", "my-case")
    ]
    assert renamed(base="mirror.example/base@sha256:1") == [False, False, False]
    assert renamed(base="sha256:2") == renamed(key="second") == [True, True, True]
    assert renamed(case="title: two") == renamed(arguments=["--fixed"]) == [False, False, True]
