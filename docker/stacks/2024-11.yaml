# The Thunder of September 2024 on torch 2.5, as in the images of that month. The date is that of
# the first public nvFuser for this torch.
as_of: 2024-11-02
python: ">=3.10,<3.13"
packages:
  - torch==2.5.0
  - lightning-thunder==0.2.0.dev20240922
  - litgpt==0.4.11
  - numpy<2
# The digest is from a third party's record, and has not been checked against the registry.
base: nvcr.io/nvidia/pytorch:24.09-py3@sha256:0603cdfa7c20c77a2cb3e87e5112ecbd68f8af2e45945aae4779ccc513c45446
stands_in_for: the private image pjnl-20240919
gpu:
  packages: [nvfuser-cu124-torch25==0.2.22.dev20241101, nvidia-cudnn-frontend==1.6.1]
  python: "3.10"
