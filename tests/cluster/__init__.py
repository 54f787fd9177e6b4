"""Tests on real Docker daemons, a real registry and a real Slurm cluster, all of which the tests start themselves."""

import pytest

# One pytest worker runs all of these tests, so that the large image is built only once.
MARKS = [pytest.mark.stack, pytest.mark.cluster, pytest.mark.xdist_group("cluster")]
BASE = "test/base:1"
