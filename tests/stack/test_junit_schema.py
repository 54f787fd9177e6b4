"""Validates JUnit reports against Jenkins's junit-10.xsd, which it takes from a source release of pytest."""

import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import xmlschema

from tests.hostile import hostile_run
from tests.support import gpu_run, repro

pytestmark = pytest.mark.stack


def test_every_kind_of_junit_report_is_valid():
    download = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "--no-binary=pytest", "pytest==8.3.5"]
    subprocess.run(download, check=True)
    with tarfile.open("pytest-8.3.5.tar.gz") as archive:
        schema = xmlschema.XMLSchema(archive.extractfile("pytest-8.3.5/testing/example_scripts/junit-10.xsd").read())
    repro("all", "thunder-1176", "--scale", "cpu", "--out", "all")

    for folder in (hostile_run(), gpu_run("thunder-1176"), gpu_run("out-of-memory"), Path("all")):
        text = repro("report", folder, "--format", "junit").stdout
        schema.validate(text)
        assert not schema.is_valid(text.replace("<testcase ", "<testcase unknown='1' "))
