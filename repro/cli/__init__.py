"""Arguments and exit codes. Commands import what they need as they start, which keeps `--help` quick."""
