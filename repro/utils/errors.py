"""The two errors with which a command ends without an answer."""

CACHE_DISK_FULL = "the disk is full; make room, as with `repro cache prune`"


class BadInput(Exception):
    """The user must change a file or an argument. The command exits with code 2."""


class CannotRun(Exception):
    """This machine or the stack cannot do what was asked. The command exits with code 3."""
