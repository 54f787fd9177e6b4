"""The adapters of the model families. A new family is one file here and one row in `repro/registry/models.py`."""
