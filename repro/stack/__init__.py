"""Resolves a stack's pins into a lock, and installs the lock into a cached virtual environment."""
