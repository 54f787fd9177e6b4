"""The two ways in which a command ends without an answer."""

DISK_FULL = "the disk is full; make room, as with `repro cache prune`"


class BadInput(Exception):
    """The user must change a file or an argument. Exit code 2."""


class CannotRun(Exception):
    """A limit of this machine or of a stack. Exit code 3."""
