"""The text of a draft."""

from repro.case.write import case_text
from repro.intake.draft import Draft

NO_COMMAND = "no command of benchmark_litgpt.py was found, so there is nothing to run yet"
_WORKLOAD = """\
import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)  # The modules of the report.

    def forward(self, inputs):
        return self.layer(inputs).square().mean()  # A scalar loss.


def build_model():
    return Model()


def make_batch(generator):
    return (torch.randn(8, 16, generator=generator),)
"""


def draft_text(draft: Draft) -> str:
    comments = ["A draft by `repro import`." if draft.runnable else f"A skeleton by `repro import`: {NO_COMMAND}."]
    comments += ["Open questions:"] * bool(draft.questions) + [f"- {each}" for each in draft.questions]
    text = case_text(draft.case, comments)
    if draft.runnable:
        return text
    python = "".join(f"# {line}".rstrip() + "\n" for line in _WORKLOAD.splitlines())
    return f"{text}\n# Save this beside the case as {draft.case['workload']}, with the report's model:\n#\n{python}"
