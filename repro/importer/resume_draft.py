"""Drafts the case of a report that has no code, and says that training goes on differently from a checkpoint."""

import re
from typing import Any

from repro.importer.claims import CLAUSE_BOUNDARY, affirms
from repro.importer.questions import Questions
from repro.importer.report import Line
from repro.importer.runs import prose_of
from repro.importer.topology import hints_in_prose

_RESUMES = r"\bresum\w+"
_GOES_WRONG = r"differ|diverg|inconsistent|changes?\b|jumps?\b|spikes?\b|(?:not|n't) (?:the same|match|continue)"
_INDIVISIBLE = re.compile(r"(?i)indivisible|(?:not|n't) (?:\w+ )?(?:divisible|divide|a multiple)")
_RANK_VARIABLE = re.compile(r"\b(?:NGPUS?|NUM_GPUS|WORLD_SIZE|nproc.per.node)[= ](\d\d?)\b")
_MAX_RANKS = 16
_STAND_IN = """\
import torch

VOCABULARY = {vocabulary}


class LanguageModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(VOCABULARY, 48), torch.nn.Linear(48, VOCABULARY, bias=False)

    def forward(self, tokens):
        logits = self.head(self.embedding(tokens[:-1]).tanh())
        return torch.nn.functional.cross_entropy(logits, tokens[1:])


def build_model():
    return LanguageModel()


def make_batch(generator):
    return (torch.randint(VOCABULARY, (33,), generator=generator),)
"""


def is_about_resuming(lines: list[Line]) -> bool:
    """Return whether some clause of the prose says that something differs after resuming."""
    clauses = (part for line in prose_of(lines) for part in CLAUSE_BOUNDARY.split(line.text.lower()))
    return any(re.search(_RESUMES, clause) and affirms(clause, _GOES_WRONG) for clause in clauses)


def resume_keys(lines: list[Line], questions: Questions) -> dict[str, Any]:
    """Return the keys of a case that resumes a small language model under FSDP2, with the traits that the text has."""
    text = "\n".join(line.text for line in lines)
    stated = [int(count) for count in _RANK_VARIABLE.findall(text)]
    stated += [hint.value for hint in hints_in_prose(prose_of(lines)) if hint.quantity == "ranks"]
    ranks = min(next((count for count in stated if count > 1), 2), _MAX_RANKS)
    vocabulary = 64 * ranks + (1 if _INDIVISIBLE.search(text) else 0)
    questions.ask(
        f"will a stand-in do? The report has no code, so the draft resumes a small model on {ranks} FSDP2 ranks"
    )
    invariant: dict[str, Any] = {"check": "resume"}
    if "torchtitan" in text:
        questions.ask("does this torchtitan take the model's state dict once, before training? The draft does")
        invariant["reuse_state_dict"] = True
    return {
        "gpus_per_node": ranks,
        "workload": "model.py",
        "flags": {"distributed_mode": "fsdp2", "max_iters": 4},
        "variants": {"reported": {}},
        "invariants": [invariant],
        "bug": {"violates": [invariant["check"]]},
        "texts": {"model.py": _STAND_IN.format(vocabulary=vocabulary)},
    }
