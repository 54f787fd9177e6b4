"""`repro cache`."""

import json
from enum import Enum
from typing import Annotated

import typer

from repro.cli.arguments import Json
from repro.utils.errors import BadInput


class Action(str, Enum):
    size = "size"
    prune = "prune"


Days = Annotated[float, typer.Option(min=0, metavar="DAYS", help="Prune only what no run has used for so long.")]
Downloads = Annotated[bool, typer.Option("--downloads", help="Prune the stacks' packages from uv's cache too.")]


def cache(
    action: Annotated[Action, typer.Argument(metavar="[size|prune]")] = Action.size,
    older_than: Days = 0,
    downloads: Downloads = False,
    as_json: Json = False,
) -> None:
    """Show the size of the cache, or remove what it holds. A run makes it again, but a local pin needs its source."""
    from repro.protocol.io import to_jsonable
    from repro.report.console import ProgressDisplay
    from repro.stack.prune import prune, usage_by_part, usage_of
    from repro.stack.uv import downloads_folder
    from repro.utils.paths import cache_folder
    from repro.utils.text import size

    if action == Action.size and (older_than or downloads):
        raise BadInput("--older-than and --downloads go with `repro cache prune`")
    if older_than and downloads:
        raise BadInput("uv's cache does not tell when a package was used: give --older-than or --downloads, not both")
    if action == Action.prune:
        with ProgressDisplay() as display:
            removed = prune(older_than, downloads, display.say)
        found, freed = to_jsonable(removed), size(removed.bytes - removed.shared_bytes)
        lines = [f"Removed {removed.entries} of the entries in {cache_folder()}, which freed {freed}"]
        if removed.shared_bytes:
            holder = "Other environments hold" if downloads else "uv's cache, which --downloads prunes, holds"
            lines.append(f"{holder} another {size(removed.shared_bytes)} of theirs")
    else:
        parts, uv = usage_by_part(), downloads_folder()
        total, shared = (sum(getattr(each, key) for each in parts.values()) for key in ("bytes", "shared_bytes"))
        downloaded = usage_of([uv.resolve()]).bytes
        found = {"folder": str(cache_folder()), "bytes": total, "parts": to_jsonable(parts)}
        found |= {"downloads_folder": str(uv), "downloads_bytes": downloaded}
        lines = [f"{size(total)} in {cache_folder()}"]
        lines += [f"  {name:<14}{e.entries:>5}{size(e.bytes):>11}" for name, e in parts.items() if e.entries]
        lines.append(f"{size(downloaded)} in uv's cache, {uv}" + f"; {size(shared)} is in both" * bool(shared))
    print(json.dumps(found, indent=2) if as_json else "\n".join(lines))
