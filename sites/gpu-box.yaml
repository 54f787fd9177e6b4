# One machine with eight GPUs, Docker and the NVIDIA Container Toolkit. A case of one node runs in one container;
# `--nodes 2 --ranks-per-node 4` makes two, with four GPUs each.
format: 1
runtime: docker
launcher: local
# ulimits: {memlock: null}    # Use this if the Docker daemon refuses an unlimited memlock.
