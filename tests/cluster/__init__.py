"""Tests on real Docker engines, a real registry and a real Slurm, all started here."""

import pytest

# One worker takes them all, so that the large image is built once.
MARKS = [pytest.mark.stack, pytest.mark.cluster, pytest.mark.xdist_group("cluster")]
BASE = "test/base:1"
