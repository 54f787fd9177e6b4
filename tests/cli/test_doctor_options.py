"""What `repro doctor --site` says before it starts any job."""

from pathlib import Path

import pytest

from tests.support import repro, write_site


@pytest.mark.parametrize(
    ("options", "says"), [(["--ranks-per-node=3"], "a node of the site has 2 GPUs"), (["--out=."], "is in use")]
)
def test_bad_options_are_refused_before_anything_is_installed(options, says):
    result = repro("doctor", "--site", write_site(gpus_per_node=2), *options)
    assert (result.returncode, says in result.stderr) == (2, True)


@pytest.mark.parametrize(("options", "code"), [([], 0), (["--rehearse"], 3)])
def test_a_site_that_cannot_be_reached_gets_no_job(options, code):
    result = repro("doctor", "--site", write_site(runtime="docker"), *options)
    assert (result.returncode, "No job was run, since" in result.stdout, Path("runs").exists()) == (code, True, False)
