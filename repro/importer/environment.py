"""The report's date and versions, and the nearest stack of public builds."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from repro.importer.lines import Line
from repro.importer.questions import Questions
from repro.importer.report import day_in
from repro.stack.releases import Releases
from repro.stack.spec import StackSpec, package_name, pinned_version
from repro.utils.text import listing

_SPELLINGS = {"pytorch": "torch", "thunder": "lightning-thunder"}
_STATED = re.compile(
    r"(?:(?<![\w./-])|(?<=pip\.)|(?<=pytorch/))(lightning[-_]thunder|thunder|litgpt|(?:py)?torch)"
    r"(?:\.__version__| version(?: \([^)]{0,30}\))?)?"
    r"[\s=:|`*\"']{1,80}v?(\d{1,3}\.\d{1,3}(?:\.?\w{1,14}){0,3}(?:\+[\w.]{0,60}\w)?)",
    re.IGNORECASE,
)
_DATED_IMAGE = re.compile(
    r"(?:(?<![\w.-])pjnl-?|(?<=[\w/]):(?:[a-z][\w.]{0,30}-)?)(20\d\d-?\d\d-?\d\d)(?!\d|[ T]\d\d:)"
)
_NGC = re.compile(r"nvcr\.io[/#]nvidia/pytorch:(\d\d)\.(0[1-9]|1[0-2])-py3")
_PYTHON = re.compile(r"^\W{0,4}python(?: version)?[\s:=|]{1,80}(3\.\d\d)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Environment:
    day: date
    stack: str | dict[str, Any]
    versions: dict[str, str]


def environment_of(
    lines: list[Line],
    asked: date | None,
    filed: date | None,
    releases: Releases,
    shipped: dict[str, StackSpec],
    questions: Questions,
) -> Environment:
    """`asked` is the user's date. `shipped` has the oldest stack first."""
    stated = _first_of_each(_stated_versions(lines), questions)
    images = _first_of_each(_images(lines), questions)
    image, base = images.get("image"), images.get("NGC image")
    day = asked or _day(stated, image, base, filed, releases, shipped, questions)
    if asked and image and _day_of(image) != asked:
        questions.ask(f"the image {image} is of another day than --date {asked}, which the draft has")
    oldest, newest = (_versions(each) for each in (next(iter(shipped.values())), next(reversed(shipped.values()))))
    exact = {name: public for name, each in stated.items() if (public := _public(each, releases[name]))}
    for name, spec in shipped.items():
        if image and image in (spec.stands_in_for or "") and exact.items() <= _versions(spec).items():
            questions.ask(f"{image} is private; stack {name} stands in for it, and is approximate")
            return Environment(day, name, _versions(spec))
    versions = {
        name: exact.get(name) or _nearest(releases[name], stated.get(name), day, oldest[name], newest[name])
        for name in releases
    }
    guessed = {name: each for name, each in versions.items() if name not in exact}
    if missing := [name for name in guessed if name not in stated]:
        picks = listing(guessed[name] for name in missing)
        questions.ask(
            f"which versions of {listing(missing)}? None is given; the draft has {picks}, as of {day}: approximate"
        )
    for name in (name for name in guessed if name in stated):
        questions.ask(
            f"{name} {stated[name]} is no public build; the draft has {guessed[name]}, as of {day}: approximate"
        )
    for name in (name for name in exact if Version(exact[name]) < Version(oldest[name])):
        questions.ask(f"{name} {exact[name]} is older than {oldest[name]}, the oldest that is known to run here")
    for line in lines:
        if python := _PYTHON.match(line.text):
            questions.ask(f"does the report's Python {python[1]} matter? If so, give the stack a `python`", line.number)
            break
    used = [f"{name} {stated[name]}" for name in guessed if name in stated]
    used += ["versions that the report does not give"] * bool(missing)
    stands_in_for = f"the private image {image}" if image else listing(used) if used else None
    days = [day, *(releases[name].get(each, day) for name, each in versions.items())]
    return Environment(day, _stack(versions, max(days), base, stands_in_for, shipped), versions)


def ask_about_versions(comments: list[Line], questions: Questions) -> None:
    """A comment is as likely to name the build with the fix."""
    for name, value, line in [*_stated_versions(comments), *_images(comments)]:
        questions.ask(f"a comment names {name} {value}; is it the reporter's? The draft does not go by it", line)


def _stack(
    versions: dict[str, str], as_of: date, base: str | None, stands_in_for: str | None, shipped: dict[str, StackSpec]
) -> str | dict[str, Any]:
    stack: dict[str, Any] = {"as_of": as_of, "packages": [f"{name}=={each}" for name, each in versions.items()]}
    for name, spec in shipped.items():
        if _versions(spec) == versions:
            if spec.stands_in_for == stands_in_for and base is None:
                return name
            stack = spec.model_dump(exclude_none=True, exclude={"stands_in_for"})
    return stack | {key: value for key, value in (("base", base), ("stands_in_for", stands_in_for)) if value}


def _versions(spec: StackSpec) -> dict[str, str]:
    return {package_name(each): pinned_version(each) or "" for each in spec.packages}


def _stated_versions(lines: list[Line]) -> Iterator[tuple[str, str, int]]:
    for line, following in zip(lines, [*lines[1:], *lines[-1:]], strict=True):
        text = line.text
        if text.startswith("Name: "):  # pip show
            text += following.text.removeprefix("Version")
        for found in _STATED.finditer(text):
            name = canonicalize_name(found[1])
            # A table of results has "Thunder" before a number too.
            if name != "thunder" or re.match(r"0\.\d+\.", found[2]):
                try:
                    yield _SPELLINGS.get(name, name), str(Version(found[2].removesuffix(".whl"))), line.number
                except InvalidVersion:
                    continue


def _images(lines: list[Line]) -> Iterator[tuple[str, str, int]]:
    for line in lines:
        for found in _DATED_IMAGE.finditer(line.text):
            if day_in(found[1]):
                yield "image", found[0].lstrip(":"), line.number
        for found in _NGC.finditer(line.text):
            yield "NGC image", found[0].replace("#", "/"), line.number


def _first_of_each(found: Iterator[tuple[str, str, int]], questions: Questions) -> dict[str, str]:
    first: dict[str, str] = {}
    for name, value, line in found:
        if first.setdefault(name, value).partition("+")[0] != value.partition("+")[0]:
            questions.ask(f"which {name}? The report has {value} too; the draft goes by {first[name]}", line)
    return first


def _public(stated: str, known: dict[str, date]) -> str | None:
    """A build of a release for one CUDA or for the CPU is that release. One from source is not."""
    version = Version(stated)
    if version.local and not re.fullmatch(r"cu\d+|cpu", version.local):
        return None
    public = Version(version.public)
    is_later = not public.is_prerelease and len(public.release) == 3 and public > max(map(Version, known))
    return next((each for each in known if Version(each) == public), str(public) if is_later else None)


def _nearest(known: dict[str, date], stated: str | None, day: date, oldest: str, newest: str) -> str:
    """The last build by that day, since a later one may have the fix; among those that run here."""
    usable = [each for each in known if Version(oldest) <= Version(each) <= Version(newest)]
    if stated:  # A source tree bears the number of the release that it leads up to.
        usable = [each for each in usable if Version(each).release[:3] <= (*Version(stated).release, 99)[:3]]
    return max(
        (each for each in usable if known[each] <= day), key=lambda each: (known[each], Version(each)), default=oldest
    )


def _day(
    stated: dict[str, str],
    image: str | None,
    base: str | None,
    filed: date | None,
    releases: Releases,
    shipped: dict[str, StackSpec],
    questions: Questions,
) -> date:
    if image and (day := _day_of(image)):
        return day
    nightly = [day for each in stated.values() if (day := day_in(str(Version(each).dev)))]
    released = [releases[name][each] for name, each in stated.items() if each in releases[name]]
    ngc = _NGC.match(base or "")
    thunder = stated.get("lightning-thunder", "")
    guesses = {
        "that of the report's Thunder": releases["lightning-thunder"].get(thunder),
        "that of the report's nightly build": max(nightly, default=None),
        "the day it was filed": filed,
        "the month of the report's NGC image": date(2000 + int(ngc[1]), int(ngc[2]), 28) if ngc else None,
        "that of the report's newest release": max(released, default=None),
        "that of the newest shipped stack with its model": next(reversed(shipped.values())).as_of,
    }
    basis, day = next((basis, day) for basis, day in guesses.items() if day)
    questions.ask(f"which date? It decides what the flags mean; the draft has {day}, {basis}. --date sets it")
    return day


def _day_of(image: str) -> date | None:
    found = re.search(r"20\d\d-?\d\d-?\d\d$", image)
    return day_in(found[0]) if found else None
