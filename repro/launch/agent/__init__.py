"""Ranks that are not the host's children: an agent on each node runs them, and streams their records to the host."""
