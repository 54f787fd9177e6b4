"""The checks. Each is a function from a `CheckContext` to a `CheckResult`.

A row of `repro/registry/checks.py` names each check and says how it is applied. A check only reads records.
"""
