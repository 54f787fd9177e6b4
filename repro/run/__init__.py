"""Plans a run, launches it, judges it and stores it."""
