# Two machines with Docker, reached by ssh with no password. They share no files.
format: 1
runtime: docker
launcher: hosts
gpus_per_node: 8
hosts:
  - ssh://gpu-a.example
  - {engine: "ssh://gpu-b.example", address: 192.0.2.12}   # `address` is where the other nodes reach it.
# options: {docker: [--device=/dev/infiniband]}
