"""Runs a reporter's own script unchanged, and observes it from outside."""
