# A Slurm cluster of 8-GPU nodes with pyxis. Run from a folder that the nodes share with the login node.
format: 1
runtime: pyxis              # or docker, where the nodes have engines; or venv
launcher: slurm
gpus_per_node: 8
# Images are built on this machine's Docker and pushed here. With no Docker on the login node, run
# `repro image CASE --push NAME:TAG` elsewhere and pass `--image NAME:TAG`; an older enroot takes no digest.
registry: registry.example/team/repro
options:
  sbatch: [--partition=gpu, --time=01:00:00, --exclusive, --mem=0, --cpus-per-task=64]
# env: {NCCL_SOCKET_IFNAME: ib0}
