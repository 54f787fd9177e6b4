"""Groups of check names that `repro/run` has yet to take from the rows of `repro/registry/checks.py`."""

from repro.registry.checks import CHECKS

VALUE_CHECKS = {name: check for name, check in CHECKS.items() if check.compares_values}
MEASURED_CHECKS = {name: check for name, check in CHECKS.items() if "profile" in check.needs}
OWN_CHECKS = {name: CHECKS[name] for name in ("finite", "reload", "replicas")}
