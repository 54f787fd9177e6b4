"""Tests that install real stacks and start real ranks."""

from tests.support import ROOT


def planted(fault, **settings):
    """The `env` of a variant with a fault from tests/plant."""
    return {"PYTHONPATH": str(ROOT / "tests" / "plant"), "PLANT": fault, **settings}
