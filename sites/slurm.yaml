# A Slurm cluster of 8-GPU nodes with pyxis. Run from a folder that the nodes share with the login node.
format: 1
runtime: pyxis              # Or use docker, if the nodes have Docker daemons, or venv.
launcher: slurm
gpus_per_node: 8
# Images are built by this machine's Docker and pushed to `registry`. If the login node has no Docker, run
# `repro image CASE --push NAME` elsewhere and pass the name that it prints as `--image`.
registry: registry.example/team/repro
# squashfs_folder: /shared/repro-images   # Import each image once, and not for every launch.
options:   # Put in your own partitions, and the number of CPUs that one of your nodes has.
  sbatch: [--partition=gpu, --time=01:00:00, --exclusive, --mem=0, --cpus-per-task=64]
  rehearsal: [--partition=cpu]   # With --rehearse, this follows and so overrides the partition above.
# env: {NCCL_SOCKET_IFNAME: ib0}
