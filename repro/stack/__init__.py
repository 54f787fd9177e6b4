"""Turns pins into a lock, and a lock into an interpreter or an image."""
