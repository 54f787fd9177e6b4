"""Helpers for the whole host: errors, folders, the cache, wording, redaction and reading YAML files."""
