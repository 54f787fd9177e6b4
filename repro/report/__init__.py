"""Shows verdicts, plans and progress."""
