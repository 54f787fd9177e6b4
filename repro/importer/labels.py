"""Which run a table's figure is of, by its labels and its caption."""

import re
from dataclasses import replace
from datetime import date
from typing import Any

from repro.case.resolve_flags import THUNDERFX_DEFAULT
from repro.importer.arguments import typed_flags
from repro.importer.questions import Questions
from repro.importer.runs import Run
from repro.importer.tables import Figure

_FAMILIES = {"thunder": r"thunder", "inductor": r"inductor|torch[ ._-]?compile", "eager": r"eager"}
_SPELT = re.compile(r"(?:(?:thunder|dynamo|jit|inductor|cat|cudnn)[_+-]){1,6}(?:thunder|dynamo|jit|inductor|cat|cudnn)")
_THUNDER_FSDP = re.compile(r"thunder(?:'s| |\.|_|distributed){1,4}fsdp(?![12])")
_WORD = r"[\w.-]{0,80}\w"
_UNDERSTOOD = re.compile(
    r"(?:(?:thunder|fx|dynamo|jit|inductor|cat|cudnn|torch|py|compile|eager|mode|distributed|fsdp|v?[123]|ddp|hybrid|zero"
    r"|s|peak|max|gpu|mem|ory|vram|used|usage|allocated|in|[gm]i?b)[._-]?){1,10}"
)
"""Any other word in a label may mean another run than the command's."""
_SEQUENCE = re.compile(
    r"(?:seq\w{0,8}(?:[ _]len\w{0,3})?|block[ _]size|context(?: length)?)\W{1,4}(?:of |is )?(\d{2,6})\b"
)


def run_of(figure: Figure, runs: list[Run], models: dict[str, str], day: date, questions: Questions) -> Run | None:
    """`models` has LitGPT's names, by their folded spellings."""
    if not figure.labels:
        before = [each for each in runs if each.line < figure.line]
        families = [name for name, words in _FAMILIES.items() if re.search(words, figure.caption.lower())]
        if len(families) == 1:
            before = [each for each in runs if each.family == families[0]]
        if before or len(families) != 1:
            return before[-1] if before else None
        figure = replace(figure, labels=families)
    labels = [each.lower() for each in figure.labels]
    if any(
        each not in models and not _UNDERSTOOD.fullmatch(each)
        for each in re.findall(_WORD, _SEQUENCE.sub("", " ".join(labels)))
    ):
        return None
    compilers = [_THUNDER_FSDP.sub("", each) for each in labels] + labels
    named = ((name, each) for each in compilers for name, words in _FAMILIES.items() if re.search(words, each))
    family, label = next(named, (None, ""))
    if family is None and len({each.family for each in runs}) > 1:
        return None
    flags = _sizes(figure, models, questions)
    like = [each for each in runs if each.family == (family or each.family)]
    # Another compiler's command serves if that is the one with these sizes, or the only distributed one.
    base = max([*like, *runs], key=lambda each: ("distributed_mode" in each.flags, flags.items() <= each.flags.items()))
    spelt = _SPELT.search(label)
    text = spelt[0] if spelt and family == "thunder" else like[0].compile if like else str(family)
    wrapper = _wrapper(" ".join(labels))
    if (family or base.family) == "thunder":
        if any(map(_THUNDER_FSDP.search, labels)) or "jit" in label:
            text = _with_only("jit" * (day >= THUNDERFX_DEFAULT), text)
        elif re.search(r"fx|dynamo", label) or re.search(r"fsdp ?v?[12]", " ".join(labels)):
            text = _with_only("dynamo", text)
    run = base.but(**flags, **wrapper, compile=text)
    return run if flags or wrapper or family or len(runs) == 1 else None


def _with_only(frontend: str, text: str) -> str:
    words = re.split(r"[_+-]", text)
    wanted = [each for each in words if each not in {"jit", "dynamo"} - {frontend}]
    wanted += [frontend] * bool(frontend and frontend not in words)
    return text if wanted == words else "_".join(wanted)


def _wrapper(text: str) -> dict[str, str]:
    flags = {}
    if mode := re.search(r"fsdp ?v?2|fsdp|ddp", text):
        flags["distributed_mode"] = "fsdp2" if mode[0].endswith("2") else mode[0]
    if zero := re.search(r"(hybrid_)?zero-?([23])", text):
        flags["shard_mode"] = f"{zero[1] or ''}zero{zero[2]}"
    return flags


def _sizes(figure: Figure, models: dict[str, str], questions: Questions) -> dict[str, Any]:
    stated: dict[str, str] = {}
    for text in (figure.caption.lower(), " ".join(figure.labels).lower()):  # The nearer one wins.
        for word in re.findall(_WORD, text):
            stated |= {"model_name": models[word]} if word in models else {}
        for length in _SEQUENCE.findall(text):
            stated["block_size"] = length
    return typed_flags(stated | figure.flags, figure.line, questions)
