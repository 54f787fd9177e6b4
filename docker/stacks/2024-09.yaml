# The public builds nearest to 19 September 2024, on the torch of stack 2024-07. No public nvFuser
# matches, so there is no GPU group: nvFuser comes with the base image or not at all.
as_of: 2024-09-19
python: ">=3.10,<3.13"
packages:
  - torch==2.4.0
  - lightning-thunder==0.2.0.dev20240915
  - litgpt==0.4.11
# The digest is from a third party's record, and has not been checked against the registry.
base: nvcr.io/nvidia/pytorch:24.09-py3@sha256:0603cdfa7c20c77a2cb3e87e5112ecbd68f8af2e45945aae4779ccc513c45446
stands_in_for: the private image pjnl-20240919
