"""The launchers. Each one starts the ranks of a launch somewhere, and watches them until they end."""
