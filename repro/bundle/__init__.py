"""Writes and reads bundles: run folders packed into one archive that can be posted."""
