"""Python imports this in every process of a variant whose PYTHONPATH has this folder. FAULT names what to plant."""

import os
import sys


def plant() -> None:
    """Ranks are forked once the stack is imported."""
    if "RANK" in os.environ and "litgpt" in sys.modules and "planted_faults" not in sys.modules:
        import planted_faults

        planted_faults.plant(os.environ["FAULT"])


os.register_at_fork(after_in_child=plant)
