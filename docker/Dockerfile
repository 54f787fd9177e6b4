# An image with a software stack and `repro`, both under /opt/repro, which is laid out like a checkout.
#
# To build one by hand, run this in the root of a checkout. It downloads the packages of the stack's lock:
#
#   docker build --file docker/Dockerfile --tag thunder-repro/2024-07:by-hand \
#     --build-arg REPRO_STACK=2024-07 --build-arg BASE=BASE_IMAGE .
#
# `repro image CASE` builds this file several times, each time on the previous image and up to the --target that the
# comments below name. Its contexts already hold the packages, so those builds need no network and no credentials.

# The default is the base image of the default stack.
ARG BASE=nvcr.io/nvidia/pytorch:24.08-py3@sha256:60cc7c9cf24b423c28f621287779ebe5e52cd39cfd284df04983df52566c1e39

# Copy the context into the image. `repro image` stops here when it adds a case.
FROM ${BASE} AS files
USER root
COPY . /opt/repro/

# Turn the packages into virtual environments. `repro image` stops here when it adds a stack.
FROM files AS environments
ARG BASE
# The shipped stack to download, or nothing if the context holds the packages.
ARG REPRO_STACK=2024-07
# A mirror to download from. Build arguments stay in the image's history, so the address must hold no password.
ARG PIP_INDEX_URL
RUN [ -z "$REPRO_STACK" ] || python3 /opt/repro/docker/scripts/download.py "$REPRO_STACK" "$BASE"
# The build fails here if Python would import another torch, Thunder or LitGPT than the planned one.
RUN ["python3", "/opt/repro/docker/scripts/finish.py"]

# Make `repro` the image's command. Its dependencies have their own environment, which the stack cannot see.
FROM environments AS runner
ENV PATH=/opt/repro/bin:/opt/repro/first-stack/bin:${PATH}
# NGC's own images set these too. pyxis mounts the GPU driver only if they are set.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=${NVIDIA_DRIVER_CAPABILITIES:-compute,utility}
WORKDIR /work
ENTRYPOINT ["/opt/repro/bin/entrypoint"]
CMD []
