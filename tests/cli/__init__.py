"""Tests that start `repro` as a program, with no torch, browser or daemon."""
