"""Shows verdicts, plans and progress in the terminal, and renders the reports that are made for posting."""
