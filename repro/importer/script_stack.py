"""Chooses the packages for a reporter's script: those that it imports, in the versions of the report."""

import re
import sys
from dataclasses import replace
from datetime import date
from typing import Any

from packaging.utils import canonicalize_name

from repro.importer import environment
from repro.importer.environment import ReleaseIndex
from repro.importer.outcomes import outcome_in
from repro.importer.questions import Questions
from repro.importer.report import Line
from repro.importer.script_source import ReportedScript
from repro.utils.text import listing

_OLDEST_TORCH = "2.4.0"
"""The worker does not run on earlier releases."""
_FIRST_WITHOUT_PYTHON_3_10 = date(2026, 9, 1)
_PACKAGE_OF_MODULE = {
    "thunder": "lightning-thunder",
    "sklearn": "scikit-learn",
    "PIL": "pillow",
    "yaml": "pyyaml",
    "functorch": "torch",
    **{
        name: str(canonicalize_name(name))
        for names in (
            ("torch", "torchvision", "torchaudio", "torchao", "torchdata", "torchmetrics", "torchtitan", "tensordict"),
            ("bitsandbytes", "torchtune"),
            ("litgpt", "lightning", "lightning_fabric", "pytorch_lightning", "timm", "einops", "safetensors"),
            ("transformers", "accelerate", "peft", "trl", "diffusers", "datasets", "tokenizers"),
            ("numpy", "scipy", "pandas", "matplotlib", "tqdm", "psutil", "packaging", "pytest", "expecttest", "fire"),
        )
        for name in names
    },
}
"""The packages that an import is taken to mean. The name of any other module may belong to a stranger on the index."""
_BUILT_FOR_ONE_TORCH = ("torchvision", "torchaudio")


def python_range(day: date) -> dict[str, str]:
    """Return the `python` key for a stack of this day, or nothing if the default will do."""
    return {"python": ">=3.11,<3.14"} if day >= _FIRST_WITHOUT_PYTHON_3_10 else {}


def script_stack(
    script: ReportedScript,
    all_lines: list[Line],
    user_day: date | None,
    filed: date | None,
    index: ReleaseIndex,
    questions: Questions,
) -> dict[str, Any]:
    """Return the draft's `date`, `stack` and `pins`."""
    lines = _without_working_versions(all_lines)
    packages = _packages(script, lines, questions)
    stated = environment.first_mentions(environment.version_mentions(lines), questions)
    stated = {name: version for name, version in stated.items() if name in packages}
    exact = {
        name: public for name in stated if (public := environment.public_version(stated[name], index.releases[name]))
    }
    _, image_day, ngc_image = environment.find_images(lines, questions)
    known_day = user_day or image_day or environment.day_in_prose(lines)
    day = known_day or environment.guess_day(stated | exact, ngc_image, filed, index, questions)
    is_dated = day in (known_day, filed) or day != list(index.stacks.values())[-1].as_of
    newest_shipped = environment.pinned_versions_of(list(index.stacks.values())[-1])
    versions, replaced = {}, []
    for name in (name for name in index.releases if name in packages):
        releases = index.releases[name]
        oldest = _OLDEST_TORCH if name == "torch" else min(releases, key=releases.__getitem__)
        # Thunder and LitGPT have no builds for a later torch than that of the newest shipped stack.
        is_free = is_dated and packages.keys() & index.releases.keys() == {"torch"}
        newest = max(releases, key=releases.__getitem__) if is_free or name in stated else newest_shipped[name]
        is_usable = name in exact and releases.get(exact[name], date.max) >= releases[oldest]
        versions[name] = (
            exact[name] if is_usable else environment.nearest_version(releases, stated.get(name), day, oldest, newest)
        )
        if not is_usable:
            replaced.append(
                f"{name} {stated[name]}" if name in stated else f"the reporter's unstated version of {name}"
            )
            is_capped = versions[name] == newest_shipped[name] == newest
            basis = "that of the newest shipped stack" if is_capped else f"the nearest for {day}"
            questions.ask(f"will {name} {versions[name]} do in place of {replaced[-1]}? It is {basis}")
    # A torch from after the report is a pin, which leaves the other packages as they were, without any later fix.
    torch_days = index.releases["torch"]
    is_torch_later = min(torch_days.values()) <= day < torch_days.get(versions["torch"], day)
    pins = [f"torch=={versions.pop('torch')}"] if is_torch_later and len(packages) > len(versions) == 1 else []
    as_of = max([day, *(index.releases[name].get(version, day) for name, version in versions.items())])
    stack = {
        "as_of": as_of,
        "packages": [f"{name}=={versions[name]}" if name in versions else name for name in packages],
    }
    stack |= python_range(as_of) | {"wheels_only": True} | ({"stands_in_for": listing(replaced)} if replaced else {})
    others = {name: version for name, version in packages.items() if version and name not in index.releases}
    pins += [f"{name}=={version}" for name, version in others.items() if name not in _BUILT_FOR_ONE_TORCH]
    return {"date": day, "stack": stack, "pins": pins}


def _without_working_versions(lines: list[Line]) -> list[Line]:
    """Return the lines without the clauses that say on which version the script still works."""

    def kept(text: str) -> str:
        clauses = re.split(r"(\.\s|[;,]\s|\bbut\b|\bwhile\b|\band\b)", text)
        return "".join(clause for clause in clauses if outcome_in(clause) != "works")

    def without_in_comment(text: str) -> str:
        code, sign, comment = text.partition("# ")
        return code + sign + kept(comment)

    return [replace(line, text=(without_in_comment if line.is_code else kept)(line.text)) for line in lines]


def _packages(script: ReportedScript, lines: list[Line], questions: Questions) -> dict[str, str | None]:
    """Return the packages that the script needs, each with the version that the report gives it."""
    text = "\n".join(line.text for line in lines)
    installed = " ".join(re.findall(r"pip3? install ([^\n`]*)", text)).lower().replace("_", "-")
    packages: dict[str, str | None] = {"torch": None}
    for module in (name for name in script.imported if name not in sys.stdlib_module_names):
        name = str(canonicalize_name(module))
        is_named = re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", name) and name in re.split(
            r"[\s=<>\[\"']+", installed
        )
        if not (package := _PACKAGE_OF_MODULE.get(module, name if is_named else None)):
            questions.ask(f"where does the module {module} come from? Add its package to the stack, or its file")
            continue
        short_names = re.findall(rf"(?m)^import {module} as (\w{{3,}})$", script.text)
        spelling = "(?:" + "|".join([package.replace("-", "[-_]"), *short_names]) + ")"
        release = (
            rf"(?i)(?<![\w./-]){spelling}`?(?: version)?[\s=:|`]{{1,80}}v?(\d{{1,4}}(?:\.\d{{1,4}}){{1,2}})(?![.\w]?\w)"
        )
        packages[package] = version[1] if (version := re.search(release, text)) else None
    if "transformers" in packages and "Trainer" in script.text:  # It does not declare that it needs this.
        packages.setdefault("accelerate", None)
    if "torch.testing._internal" in script.text:
        packages.setdefault("expecttest", None)
    return packages
