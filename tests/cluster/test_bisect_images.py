"""Bisecting nightly images, each with the packages that it has."""

import json

from tests.cluster import MARKS
from tests.support import WORKLOAD, repro, write_workload_case

pytestmark = MARKS
WRITE = "import pathlib, site; pathlib.Path(site.getsitepackages()[0], 'gate.py').write_text('FACTOR = {}')"


def test_a_break_is_found_between_two_images_with_one_between_that_cannot_be_had(dockerd, pushed, registry):
    old, new = (
        dockerd.derive(f"test/nightly:{day}", f'FROM {pushed["tag"]}\nRUN python3 -c "{WRITE.format(factor)}"')
        for day, factor in ((1, "1"), (3, "1e999"))
    )
    keys = {"variants": {"only": {}}, "invariants": ["finite"], "bug": {"violates": ["finite"]}}
    case = write_workload_case(f"{WORKLOAD}\nimport gate\nchange = lambda hidden: hidden * gate.FACTOR", **keys)
    lost = f"{registry}/nightly:2"

    result = repro("bisect", case, "--image", old, "--image", lost, "--image", new, "--json", "--fresh")

    bisected = json.loads(result.stdout)
    assert (result.returncode, bisected["kind"]) == (3, "break"), bisected["text"]
    assert (bisected["before"], bisected["untested"], bisected["after"]) == (old, [lost], new)
    assert "The 1 build between could not be judged" in bisected["text"] and bisected["after_date"]
