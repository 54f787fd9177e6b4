"""Reads the records that a run left, and defines the findings that are made from them."""
