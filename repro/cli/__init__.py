"""The command line: options, printing and exit codes.

Each command imports what it needs when it starts, which keeps `repro --help` and shell completion quick.
"""
