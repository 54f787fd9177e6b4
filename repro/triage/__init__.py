"""Takes a report from its text to a reply: `run` drafts and runs its case, and `reply` words the answer."""
