"""The commands that build or inspect what cases run on: `lock`, `releases`, `image`, `cache` and `node`."""

import signal
import sys
import tempfile
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from repro.cli.options import JsonFlag, json_text, plan_from, progress_display, stack_names, with_run_options
from repro.registry.scales import CPU_SCALE
from repro.run.options import RunOptions
from repro.utils.errors import BadInput
from repro.utils.paths import cache_folder
from repro.utils.text import size

_LICENCE = (
    "If its base is an NGC image, read the NVIDIA Deep Learning Container License, which the base's page in the NGC "
    "catalog links to, before you pass it on. `repro bundle` shares the recipe alone."
)


def lock(
    stack: Annotated[
        str, typer.Argument(metavar="STACK", help="A stack, or a case that has one inline.", autocompletion=stack_names)
    ],
) -> None:
    """Resolve a stack into a lock with hashes and LitGPT's model catalogue, and pin its base image by digest."""
    from repro.run.locking import lock_stacks

    with progress_display() as display:
        written = list(lock_stacks(stack, display.say))
    print(*written, sep="\n")


def releases() -> None:
    """Print the table of releases that `import` goes by, as the index has it today."""
    from repro.stack.pin_sources import fetch_releases_json

    with progress_display() as display:
        table = fetch_releases_json(display.say)
    print(table)


@with_run_options("case", "site", "nodes", "ranks_per_node", "pins", "fixed", "cells")
def image(
    options: RunOptions,
    push: Annotated[str | None, typer.Option(metavar="REF", help="Push it, and print its name by digest.")] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it to a file for `docker load`.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Build an image that runs the case on its own, and print its name."""
    from repro.container import docker_client
    from repro.run.images import case_image

    _check_destinations(push, save)
    plan = plan_from(replace(options, scale=CPU_SCALE.name))
    with progress_display() as display:
        daemon, built = case_image(plan, display.say)
        if save:
            docker_client.save(daemon, built.tag, save, display.say)
        pushed = docker_client.push(daemon, built.tag, push, display.say) if push else None
    if push or save:
        print(_LICENCE, file=sys.stderr)
    data = {"tag": built.tag, "id": built.id, "base": built.base, "pushed": pushed, "saved": save and str(save)}
    print(json_text(data) if as_json else pushed or built.tag)


def _check_destinations(push: str | None, save: Path | None) -> None:
    """Raise BadInput if `--push` or `--save` cannot work. This comes before the build, which takes minutes."""
    from repro.container.reference import check_reference

    try:
        if push is not None and "@" in check_reference(push):
            raise ValueError("the registry chooses the digest; leave it out")
    except ValueError as error:
        raise BadInput(f"--push: {error}") from None
    if save and save.exists():
        raise BadInput(f"--save: {save} exists, and is never overwritten")
    try:
        if save:
            tempfile.NamedTemporaryFile(dir=save.parent).close()
    except OSError as error:
        raise BadInput(f"--save: {save} cannot be written: {error.strerror}") from None


class CacheAction(str, Enum):
    """What `repro cache` can do."""

    size = "size"
    prune = "prune"


_Days = Annotated[float, typer.Option(min=0, metavar="DAYS", help="Prune only what no run has used for so long.")]
_Downloads = Annotated[bool, typer.Option("--downloads", help="Prune the stacks' packages from uv's cache too.")]


def cache(
    action: Annotated[CacheAction, typer.Argument(metavar="[size|prune]")] = CacheAction.size,
    older_than: _Days = 0,
    downloads: _Downloads = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the size of the cache, or remove what it holds. A run makes it again, but a local pin needs its source."""
    if action == CacheAction.size and (older_than or downloads):
        raise BadInput("--older-than and --downloads go with `repro cache prune`")
    if older_than and downloads:
        raise BadInput("uv's cache does not tell when a package was used: give --older-than or --downloads, not both")
    data, lines = _prune_cache(older_than, downloads) if action == CacheAction.prune else _measure_cache()
    print(json_text(data) if as_json else "\n".join(lines))


def _prune_cache(older_than: float, downloads: bool) -> tuple[object, list[str]]:
    """Prune the cache, and return what was removed, both as data for `--json` and as lines of text."""
    from repro.stack.prune import prune

    with progress_display() as display:
        removed = prune(older_than, downloads, display.say)
    freed = size(removed.bytes - removed.shared_bytes)
    lines = [f"Removed {removed.entries} of the entries in {cache_folder()}, which freed {freed}"]
    if removed.shared_bytes:
        holder = "Other environments hold" if downloads else "uv's cache, which --downloads prunes, holds"
        lines.append(f"{holder} another {size(removed.shared_bytes)} of theirs")
    return removed, lines


def _measure_cache() -> tuple[object, list[str]]:
    """Return the sizes of the cache's parts and of uv's cache, both as data for `--json` and as lines of text."""
    from repro.stack.prune import usage_by_part, usage_of
    from repro.stack.uv import downloads_folder

    parts, uv_cache = usage_by_part(), downloads_folder()
    total = sum(part.bytes for part in parts.values())
    shared = sum(part.shared_bytes for part in parts.values())
    downloaded = usage_of([uv_cache.resolve()]).bytes
    data = {"folder": str(cache_folder()), "bytes": total, "parts": parts}
    data |= {"downloads_folder": str(uv_cache), "downloads_bytes": downloaded}
    lines = [f"{size(total)} in {cache_folder()}"]
    lines += [f"  {name:<14}{part.entries:>5}{size(part.bytes):>11}" for name, part in parts.items() if part.entries]
    overlap = f"; {size(shared)} is in both" if shared else ""
    return data, [*lines, f"{size(downloaded)} in uv's cache, {uv_cache}{overlap}"]


def node(number: int) -> None:
    """Run the agent of one node. Launchers start this command."""
    from repro.launch.agent.serve import serve

    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # If the host stops listening, the agent must still end its ranks.
    serve(number)
