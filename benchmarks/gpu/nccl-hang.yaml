# Run it at scale full on one GPU, with a site that has `runtime: current` and `gpus_per_node: 3`.
title: Ranks that spin in NCCL
stack: "2026-07"
gpus_per_node: 3
timeout: 60
variants: {only: {}}
matrix:
  healthy: {script: {file: nccl_hang.py, args: [healthy]}}
  asleep: {script: {file: nccl_hang.py, args: [asleep]}}
  working: {script: {file: nccl_hang.py, args: [working]}}
  different: {script: {file: nccl_hang.py, args: [different]}}
  crossed: {script: {file: nccl_hang.py, args: [crossed]}}
invariants: [completes]
bug: {hangs: true}
