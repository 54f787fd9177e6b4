"""`python -m repro.worker train FOLDER [NODE NODES ADDRESS PORT]` runs FOLDER/job.json, or one node's part of it.

`catalogue FILE` lists LitGPT's models. `script FOLDER` is one rank of a job that runs a script, and
`virtual-rank FOLDER` the one rank of a job on the virtual GPU.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    command, path = sys.argv[1], Path(sys.argv[2])
    if command == "train":
        from repro.worker.launcher import launch

        launch(path, *sys.argv[3:])
    elif command == "virtual-rank":
        from repro.worker.launcher import be_virtual_rank

        be_virtual_rank(path)
    elif command == "script":
        from repro.worker.script import run_script

        run_script(path)
    elif command == "catalogue":
        from repro.worker.catalogue import write_catalogue

        write_catalogue(path)
    else:
        sys.exit(__doc__)
