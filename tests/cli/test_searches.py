"""What bisect, probe, shrink and local pins refuse before any rank runs."""

import pytest

from tests.support import ROOT, repro

ENDS = ["--from", "1", "--to", "2"]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRO_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["bisect", "thunder-2543"], 2, "give either"),
        (["bisect", "thunder-2543", "--package", "torch", "--from", "1"], 2, "give either"),
        (["bisect", "thunder-2543", "--package", "a b", *ENDS], 2, "not the name of a package"),
        (["bisect", "thunder-2543", "--package", "torch", "--from", "old", "--to", "2"], 2, "Invalid version"),
        (["bisect", "thunder-2543", "--package", "torch", "--from", "2.0", "--to", "2"], 2, "the same version"),
        (["bisect", "thunder-2543", "--image", "one:1"], 2, "two or more"),
        (["bisect", "thunder-2543", "--image", "one:1", "--image", "two:1"], 3, "does not answer"),
        (["bisect", "thunder-1176", "--scale", "cpu", "--package", "torch", *ENDS], 3, "CPU ranks cannot decide"),
        (["shrink", "thunder-1176", "--scale", "cpu"], 3, "nothing to shrink"),
        (["shrink", "thunder-2543", "--out", ROOT / "cases" / "thunder-866.yaml"], 2, "never overwritten"),
        (["probe", "thunder-1176", "--scale", "cpu"], 125, "CPU ranks cannot decide"),
        (["probe", "thunder-2543", "--layers", "2"], 128, "--layers applies to scale virtual-gpu"),
        (["probe", "no-such-case"], 128, "no case"),
        (["probe", "thunder-2543", "--scale", "large"], 128, "Invalid value"),
        (["probe", "thunderfx-fsdp2-memory"], 128, "needs a `bug`"),
        (["run", "thunder-2543", "--pin", "."], 2, "no pyproject.toml"),
        (["run", "thunder-2543", "--pin", "a-1-py3-none-any.whl"], 2, "there is no"),
        (["run", "thunder-2543", "--pin", ROOT / "README.md"], 2, "neither a folder nor a valid wheel"),
        (["run", "thunder-2543", "--pin", "torch==1+local.0123456789ax"], 3, "was never published"),
        (["run", "thunder-2543", "--inside", "one:1", "--fixed"], 2, "takes no pins"),
    ],
)
def test_what_cannot_be_searched_is_named(arguments, code, message):
    result = repro(*arguments)
    assert (result.returncode, message in " ".join((result.stdout + result.stderr).split())) == (code, True)
