# The public builds nearest to 24 July 2024. The date also gives the lightning,
# lightning-utilities and torchmetrics releases of that day's image.
as_of: 2024-07-29
python: ">=3.10,<3.13"
packages:
  - torch==2.4.0
  - lightning-thunder==0.2.0.dev20240721
  - litgpt==0.4.5
# The digest is from a third party's record, and has not been checked against the registry.
base: nvcr.io/nvidia/pytorch:24.08-py3@sha256:60cc7c9cf24b423c28f621287779ebe5e52cd39cfd284df04983df52566c1e39
stands_in_for: the private image pjnl-20240724
gpu:
  packages: [nvfuser-cu121-torch24==0.2.8.dev20240723, nvidia-cudnn-frontend==1.5.2]
  python: "3.10"
