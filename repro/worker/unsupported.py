"""The worker's one error of its own."""


class Unsupported(Exception):
    """The stack or the machine lacks something that the job needs. Never the bug."""
