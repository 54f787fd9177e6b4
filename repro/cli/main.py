"""The entry point, which turns every way of ending into a documented exit code."""

import errno
import io
import signal
import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import NoReturn

from repro.cli.commands import app
from repro.utils.errors import CACHE_DISK_FULL, BadInput, CannotRun
from repro.utils.paths import cache_folder

INTERRUPTED = 130
"""The exit code after a signal. Typer gives the same for a KeyboardInterrupt that leaves a command."""
_ABORT_BISECT = 128
"""The exit code that stops `git bisect run`, which would take 2 or 3 to mean a bad commit."""
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
    try:
        _handle_signals()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # A title must not fail a run in an ASCII locale.
        _run_command()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except SystemExit as ending:
        if sys.argv[1:2] == ["probe"] and ending.code in (2, 3):
            sys.exit(_ABORT_BISECT)
        raise


def _handle_signals() -> None:
    """Make the signals that end a program raise KeyboardInterrupt, so that ranks and containers are cleaned up."""
    for number in _ENDING_SIGNALS:
        # Under nohup, SIGHUP is ignored, and the user wants the run to outlive the terminal.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Otherwise `| head` ends in exit code 1, which is a verdict.


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    """Raise KeyboardInterrupt and ignore further signals, so that a second one cannot cut the clean-up short."""
    for ending_signal in _ENDING_SIGNALS:
        signal.signal(ending_signal, signal.SIG_IGN)
    raise KeyboardInterrupt


def _run_command() -> None:
    """Run the command. Bad input exits with 2, and any other error with 3."""
    try:
        app(prog_name="repro")
    except BadInput as error:
        _exit(2, str(error))
    except (CannotRun, OSError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            _exit(3, f"repro: {_advice_on_full_disk(error.filename)} ({error})")
        _exit(3, f"repro: {error}")
    except Exception:  # Python's own exit code, 1, would read as a verdict.
        _exit(3, f"{traceback.format_exc()}repro: internal error; nothing was decided")


def _advice_on_full_disk(file: str | None) -> str:
    """Return what to do about a full disk. Pruning the cache helps only if the file lies on the cache's disk."""

    def disk_of(path: Path) -> int:
        return next(folder for folder in path.absolute().parents if folder.exists()).stat().st_dev

    if file and disk_of(Path(file)) == disk_of(cache_folder() / "entry"):
        return CACHE_DISK_FULL
    return "the disk is full; make room on it, or name a folder on another disk with --out"


def _exit(code: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(code)
