"""The files that the host and the worker exchange: the job that goes in, and the records that come out.

This package runs inside the stack under test too, so it uses only the standard library of Python 3.10 and later.
The field names of its dataclasses are the keys of JSON files that users have stored, and must never change.
"""
