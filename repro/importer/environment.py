"""Reads the reporter's environment: the date, the versions of packages, the container image and the size of the GPU.

Many reports use private builds. The draft then has the nearest stack of public builds, and says that it is approximate.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, partial
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from repro.importer.questions import Questions
from repro.importer.report import Line, leading_date
from repro.models.litgpt.catalogue import Catalogue, known_catalogue
from repro.protocol.virtual_gpu import GPUS, GpuName
from repro.stack.pin_sources import Releases, shipped_releases
from repro.stack.spec import StackSpec, package_name, pinned_version, shipped_stack
from repro.utils import paths
from repro.utils.text import listing

_PACKAGE_ALIASES = {"pytorch": "torch", "thunder": "lightning-thunder"}
_PACKAGE_VERSION = re.compile(
    r"(?<!to build )(?:(?<![\w./-])|(?<=pip\.)|(?<=pytorch/))(lightning[-_]thunder|thunder|litgpt|(?:py)?torch)"
    r"(?: \(?(?:nightly|stable|release)\)?(?: build)?)?(?:\.__version__| version(?: \([^)]{0,30}\))?)?"
    r"[\s=:|`*\"']{0,80}(?:>= ?)?v?(\d{1,3}\.\d{1,3}(?:\.?\w{1,14}){0,3}(?:\+[\w.]{0,60}\w)?)",
    re.IGNORECASE,
)
"""Matches a package (group 1) and its version (group 2), as pip, collect_env, a table or a sentence gives them.

The number after collect_env's "CUDA used to build PyTorch" is not a version of torch.
"""
_DATED_IMAGE = re.compile(
    r"(?:(?<![\w.-])pjnl[-_]?|(?<=[\w/]):(?:[a-z][\w.]{0,30}-)?)(20\d\d-?\d\d-?\d\d)(?!\d|[ T]\d\d:)"
)
"""Matches an image tag that ends in a date (group 1), such as pjnl-20240919, but not a timestamp in a log."""
_TRIED_ON = re.compile(
    r"\b(?:tried|tested|built|pulled|as|nightly|main|container)\W{1,3}(?:on|of|from)? ?(20\d\d-\d\d-\d\d)\b"
)
_NGC_IMAGE = re.compile(r"nvcr\.io[/#]nvidia/pytorch:(\d\d)\.(0[1-9]|1[0-2])-py3")
_PYTHON_VERSION = re.compile(r"^\W{0,4}python(?: version)?[\s:=|]{1,80}(3\.\d\d)\b", re.IGNORECASE)
_GPU_MEMORY = (r"total capacity of (\d{1,3}(?:\.\d{1,3})? GiB)", r"MiB / +([1-9]\d{3,5}MiB)")
"""Patterns for the size of a GPU in PyTorch's out-of-memory message, and in the output of nvidia-smi."""
_GPU_NAMES: dict[str, GpuName] = {"A100-SXM4-40GB": "A100-40GB", **{name: name for name in GPUS}, "A100": "A100-80GB"}
"""The names that a report may give a GPU. The first that occurs is taken, so the most specific come first."""


@dataclass(frozen=True)
class ReleaseIndex:
    """What the importer knows to be published, from the files that ship with this project."""

    releases: Releases
    """The release date of each public version of torch, Thunder and LitGPT."""
    stacks: dict[str, StackSpec]
    """The shipped stacks by name, the oldest first."""
    catalogue: Callable[[str], Catalogue | None]
    """Returns the model configs of a version of LitGPT, if they are known."""

    @property
    def shipped_catalogues(self) -> list[Catalogue | None]:
        """The model configs of each shipped stack, in the order of `stacks`."""
        return [self.catalogue(pinned_versions_of(stack).get("litgpt", "")) for stack in self.stacks.values()]

    def limited_to_models(self, models: list[str]) -> "ReleaseIndex":
        """Return the index without the stacks after the last that has these models, since LitGPT drops old ones."""
        wanted = {model.rpartition("/")[2].lower() for model in models}
        positions = [
            position
            for position, catalogue in enumerate(self.shipped_catalogues, 1)
            if catalogue and wanted <= set(map(str.lower, catalogue.models))
        ]
        return replace(self, stacks=dict(list(self.stacks.items())[: positions[-1]])) if positions else self


@dataclass(frozen=True)
class DraftEnvironment:
    """The date and the software of a draft."""

    day: date
    stack: str | dict[str, Any]
    """The name of a shipped stack, or the keys of an inline one."""
    versions: dict[str, str]
    """The version of each package that the stack pins."""


def choose_environment(
    lines: list[Line],
    user_day: date | None,
    filed: date | None,
    index: ReleaseIndex,
    questions: Questions,
    is_about_memory: bool,
) -> DraftEnvironment:
    """Return the date and the stack of a draft. `user_day` comes from `--date`, and `filed` from the issue."""
    stated = first_mentions(version_mentions(lines), questions)
    image, image_day, ngc_image = find_images(lines, questions)
    day = user_day or image_day or day_in_prose(lines) or guess_day(stated, ngc_image, filed, index, questions)
    if user_day and image and image_day != user_day:
        questions.ask(f"the image {image} was not built on {user_day}; the draft has that date because --date gives it")
    exact = {name: public for name in stated if (public := public_version(stated[name], index.releases[name]))}
    # Without nvFuser, Thunder's memory says nothing. So a stack that has a GPU group stands in first.
    for name, spec in sorted(index.stacks.items(), key=lambda stack: is_about_memory and stack[1].gpu is None):
        if image and image in (spec.stands_in_for or "") and exact.items() <= pinned_versions_of(spec).items():
            questions.ask(f"{image} is a private image; the stack {name} stands in for it, and is only approximate")
            return DraftEnvironment(day, name, pinned_versions_of(spec))

    shipped = [pinned_versions_of(spec) for spec in index.stacks.values()]
    oldest, newest = shipped[0], shipped[-1]
    versions = {
        name: exact.get(name) or nearest_version(releases, stated.get(name), day, oldest[name], newest[name])
        for name, releases in index.releases.items()
    }
    replaced = []
    approximation = f"as an approximation for {day}"
    if missing := [name for name in versions if name not in stated]:
        picks = listing(versions[name] for name in missing)
        questions.ask(f"which versions of {listing(missing)} ran? The draft has {picks}, {approximation}")
    for name, version in versions.items():
        if name in stated and name not in exact:
            replaced.append(f"{name} {stated[name]}")
            questions.ask(f"{name} {stated[name]} is not a public build; the draft has {version}, {approximation}")
    for name, version in exact.items():
        if Version(version) < Version(oldest[name]):
            questions.ask(f"{name} {version} is older than {oldest[name]}, the oldest version that is known to work")
    _ask_about_python(lines, questions)
    if missing:
        replaced.append("versions that the report does not give")
    if image:
        replaced = [f"the private image {image}"]
    as_of = max(day, *(index.releases[name].get(version, day) for name, version in versions.items()))
    stack = _write_stack(versions, as_of, ngc_image, listing(replaced) if replaced else None, index)
    return DraftEnvironment(day, stack, versions)


def find_images(lines: list[Line], questions: Questions) -> tuple[str | None, date | None, str | None]:
    """Return the report's image that has a date in its tag, that date, and the report's NGC image."""
    images = first_mentions(_image_mentions(lines), questions)
    date_in_tag = re.search(r"20\d\d-?\d\d-?\d\d$", images.get("image", ""))
    return images.get("image"), leading_date(date_in_tag[0]) if date_in_tag else None, images.get("NGC image")


def day_in_prose(lines: list[Line]) -> date | None:
    """Return the day in a phrase such as "tried on 2024-04-22" or "main as of 2024-04-22"."""
    phrases = (_TRIED_ON.search(line.text.lower()) for line in lines if not line.is_code)
    return next((leading_date(phrase[1]) for phrase in phrases if phrase), None)


def ask_about_versions_in_comments(comments: list[Line], questions: Questions) -> None:
    """Ask about each version that a comment names. None is used, since it may well be the build with the fix."""
    for name, value, line in [*version_mentions(comments), *_image_mentions(comments)]:
        questions.ask(f"a comment names {name} {value}; did the reporter use it? The draft ignores it", line)


def find_gpu_memory(lines: list[Line], questions: Questions) -> str | None:
    """Return the memory of the reporter's GPU, as the report states it or as the name of the GPU implies it."""
    text = "\n".join(line.text for line in lines)
    for pattern in _GPU_MEMORY:
        if (match := re.search(pattern, text)) and not match[1].startswith("0"):
            return match[1]
    for name, gpu in _GPU_NAMES.items():
        if name in text:
            size = f"{GPUS[gpu].memory_mib} MiB"
            questions.ask(f"how much memory does the reporter's {name} have? The draft has gpu_memory: {size}")
            return size
    questions.ask("how large is the reporter's GPU? Without `gpu_memory`, running out of memory is inconclusive")
    return None


def _ask_about_python(lines: list[Line], questions: Questions) -> None:
    for line in lines:
        if match := _PYTHON_VERSION.match(line.text):
            questions.ask(f"does the report's Python {match[1]} matter? If so, set `python` in the stack", line.number)
            return


def _write_stack(
    versions: dict[str, str], as_of: date, base: str | None, stands_in_for: str | None, index: ReleaseIndex
) -> str | dict[str, Any]:
    """Return the draft's `stack`: a shipped stack's name if that says all there is to say, or else an inline stack."""
    stack: dict[str, Any] = {"as_of": as_of, "packages": [f"{name}=={version}" for name, version in versions.items()]}
    for name, spec in index.stacks.items():
        if pinned_versions_of(spec) == versions:
            if spec.stands_in_for == stands_in_for and base is None:
                return name
            stack = spec.model_dump(exclude_none=True, exclude={"stands_in_for", "wheels_only"})
    return stack | {key: value for key, value in (("base", base), ("stands_in_for", stands_in_for)) if value}


def pinned_versions_of(spec: StackSpec) -> dict[str, str]:
    """Return the version of each package that a shipped stack pins."""
    return {package_name(requirement): pinned_version(requirement) or "" for requirement in spec.packages}


def version_mentions(lines: list[Line]) -> Iterator[tuple[str, str, int]]:
    """Yield the package, the version and the line number wherever the lines give a version."""
    for line, following in zip(lines, [*lines[1:], *lines[-1:]], strict=True):
        text = line.text
        if text.startswith("Name: "):  # `pip show` prints the version on the next line.
            text += following.text.removeprefix("Version")
        for spelling, version in _PACKAGE_VERSION.findall(text):
            name = canonicalize_name(spelling)
            # A table of results has "Thunder" before a number too.
            if name != "thunder" or re.match(r"0\.\d+\.", version):
                with suppress(InvalidVersion):
                    yield _PACKAGE_ALIASES.get(name, name), str(Version(version.removesuffix(".whl"))), line.number


def _image_mentions(lines: list[Line]) -> Iterator[tuple[str, str, int]]:
    """Yield the kind of image, its name and the line number wherever the lines name a container image."""
    for line in lines:
        for match in _DATED_IMAGE.finditer(line.text):
            if leading_date(match[1]):
                yield "image", match[0].lstrip(":"), line.number
        for match in _NGC_IMAGE.finditer(line.text):
            yield "NGC image", match[0].replace("#", "/"), line.number


def first_mentions(mentions: Iterator[tuple[str, str, int]], questions: Questions) -> dict[str, str]:
    """Return the first value for each name, and ask about later ones that differ in more than a suffix like +cu128."""
    first: dict[str, str] = {}
    for name, value, line in mentions:
        if first.setdefault(name, value).partition("+")[0] != value.partition("+")[0]:
            questions.ask(f"which {name} was used? The report also names {value}; the draft takes {first[name]}", line)
    return first


def public_version(stated: str, releases: dict[str, date]) -> str | None:
    """Return the published version that a stated one amounts to, or None for a private build.

    A release that was built for one CUDA version or for the CPU is that release, but a build from source is not. A
    final release that is newer than all the known ones is assumed to be published.
    """
    version = Version(stated)
    if version.local and not re.fullmatch(r"cu\d+|cpu", version.local):
        return None
    public = Version(version.public)
    is_newer = not public.is_prerelease and len(public.release) == 3 and public > max(map(Version, releases))
    return next((release for release in releases if Version(release) == public), str(public) if is_newer else None)


def nearest_version(releases: dict[str, date], stated: str | None, day: date, oldest: str, newest: str) -> str:
    """Return the last version from `oldest` to `newest` that was out by `day`, since a later one may have the fix."""
    versions = [version for version in releases if Version(oldest) <= Version(version) <= Version(newest)]
    if stated:  # A source tree has the number of the release that it leads up to, and 2.6 allows any 2.6.x.
        ceiling = (*Version(stated).release, 99)[:3]
        versions = [version for version in versions if Version(version).release[:3] <= ceiling]
    published = [version for version in versions if releases[version] <= day]
    return max(published, key=lambda version: (releases[version], Version(version)), default=oldest)


def guess_day(
    stated: dict[str, str], ngc_image: str | None, filed: date | None, index: ReleaseIndex, questions: Questions
) -> date:
    """Return the best guess at the date of a report that names no dated image, and ask whether it is right."""
    nightly_days = [day for version in stated.values() if (day := leading_date(str(Version(version).dev)))]
    release_days = {name: day for name, version in stated.items() if (day := index.releases[name].get(version))}
    ngc_tag = _NGC_IMAGE.match(ngc_image or "")
    guesses = {
        "the release date of the report's Thunder": release_days.get("lightning-thunder"),
        "the date of the report's nightly build": max(nightly_days, default=None),
        "the day on which the report was filed": filed,
        "in the month of the report's NGC image": date(2000 + int(ngc_tag[1]), int(ngc_tag[2]), 28)
        if ngc_tag
        else None,
        "the date of the newest release that the report names": max(release_days.values(), default=None),
        "the date of the newest shipped stack that can run it": list(index.stacks.values())[-1].as_of,
    }
    basis, day = next((basis, day) for basis, day in guesses.items() if day)
    questions.ask(
        f"which date? It decides versions and what flags mean. The draft has {day}, {basis}; --date sets another"
    )
    return day


def load_release_index() -> ReleaseIndex:
    """Read the shipped releases, stacks and model catalogues. These are the only files that the importer reads."""
    stacks = sorted(map(shipped_stack, paths.shipped(paths.STACKS)), key=lambda stack: stack.spec.as_of)
    specs = {stack.name: stack.spec for stack in stacks}
    return ReleaseIndex(shipped_releases(), specs, cache(partial(known_catalogue, None)))
