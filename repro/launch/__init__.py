"""Starts ranks and watches them."""
