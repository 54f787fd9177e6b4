"""Tests that install real stacks and start real ranks."""

from tests.support import ROOT


def planted(fault, **settings):
    """Return the `env` that gives a variant a fault from tests/plant."""
    return {"PYTHONPATH": str(ROOT / "tests" / "plant"), "PLANT": fault, **settings}
