"""Usage: python -m repro.worker COMMAND PATH

train FOLDER [NODE NODES ADDRESS PORT]   Run FOLDER/job.json, or one node's part of it.
script FOLDER                            Be one rank of a job that runs a script.
virtual-rank FOLDER                      Be one rank of a job on the virtual GPU.
catalogue FILE                           Write the installed LitGPT's configs to FILE.
"""

import sys
from pathlib import Path

from repro.registry import load

# Only the chosen command is imported, because a script must start in an interpreter that has not imported torch.
COMMANDS = {
    "train": "repro.worker.launcher:launch",
    "script": "repro.worker.script.run:run_script",
    "virtual-rank": "repro.worker.launcher:run_virtual_rank",
    "catalogue": "repro.worker.models.litgpt:write_catalogue",
}

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    load(COMMANDS[sys.argv[1]])(Path(sys.argv[2]), *sys.argv[3:])
