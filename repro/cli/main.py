"""The entry point: turns every way of ending into an exit code."""

import atexit
import errno
import gc
import io
import signal
import sys
import traceback
from types import FrameType
from typing import NoReturn

from repro.cli.commands import app
from repro.utils.errors import DISK_FULL, BadInput, CannotRun


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    """Only the first signal interrupts: a second must not cut the clean-up short."""
    for each in _ENDING:
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt


_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main() -> None:
    atexit.register(gc.freeze)  # A last collection frees nothing that the exit does not, and takes 40 ms.
    try:
        _run()
    except SystemExit as ending:
        if sys.argv[1:2] == ["probe"] and ending.code in (2, 3):
            sys.exit(128)  # `git bisect run` stops at this, and would take those for a bad commit.
        raise


def _run() -> None:
    for each in _ENDING:
        if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN:  # nohup means to outlive it.
            signal.signal(each, _interrupt)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Otherwise `| head` ends in exit code 1, which is a verdict.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A title must not fail a run in an ASCII locale.
    try:
        app(prog_name="repro")
    except BadInput as error:
        _leave(2, str(error))
    except (CannotRun, OSError) as error:
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        _leave(3, f"repro: {DISK_FULL} ({error})" if full else f"repro: {error}")
    except Exception:  # Python's own exit code, 1, would read as a verdict.
        _leave(3, f"{traceback.format_exc()}repro: internal error; nothing was decided")


def _leave(code: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(code)
