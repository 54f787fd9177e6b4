"""What a result from the virtual GPU leaves out, and how near a limit it can still decide."""

from dataclasses import replace

from repro.checks.finding import Answer
from repro.checks.subject import Subject
from repro.contract.gpus import VirtualGpu

ACCURACY = 0.005
"""The share by which a virtual GPU's allocated memory may differ from a real one's. docs/virtual-gpu.md has figures."""

_NCCL_MARGIN_BYTES = 3 * 10**9
"""What NCCL's buffers may take of a real GPU, beyond all that a virtual GPU sets aside."""


def uncounted_bytes(subject: Subject) -> int:
    """Return how much more of a real GPU the variant might need than was measured or set aside."""
    return _NCCL_MARGIN_BYTES if subject.virtual_gpu and subject.memory.job.ranks > 1 else 0


def labelled_as_virtual(answer: Answer, gpu: VirtualGpu) -> Answer:
    not_counted = "NCCL's buffers, the CUDA context and cuDNN's workspaces are not counted"
    return replace(answer, summary=f"{answer.summary} [virtual {gpu.name}: {not_counted}]")
