"""Tests that need neither torch nor a network."""
