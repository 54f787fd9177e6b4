# The newest stack in which all parts work together: the last builds of Thunder and LitGPT,
# on the last torch for which nvFuser was published.
as_of: 2026-07-04
python: ">=3.10,<3.14"
packages:
  - torch==2.10.0
  - lightning-thunder==0.2.7.dev20260201
  - litgpt==0.5.13
base: nvcr.io/nvidia/pytorch:25.12-py3
gpu:
  packages: [nvfuser-cu128-torch210==0.2.36.dev20260301, nvidia-cudnn-frontend==1.16.0]
  python: "3.12"
