"""Quick tests that run in this process, with no torch, browser or daemon."""
