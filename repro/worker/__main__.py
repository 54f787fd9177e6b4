"""`python -m repro.worker train FOLDER` runs FOLDER/job.json; `catalogue FILE` lists LitGPT's models."""

import sys
from pathlib import Path

if __name__ == "__main__":
    command, path = sys.argv[1], Path(sys.argv[2])
    if command == "train":
        from repro.worker.launcher import launch

        launch(path)
    elif command == "catalogue":
        from repro.worker.catalogue import write_catalogue

        write_catalogue(path)
    else:
        sys.exit(__doc__)
