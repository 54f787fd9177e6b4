"""Shows verdicts, plans and progress, and packs runs for other people."""
