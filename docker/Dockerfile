# `repro image CASE` builds these stages one at a time, each on the one before, and tags each by its content.
# It writes their contexts, with packages installed from the hashed locks, so no stage needs a network or a secret.
ARG BASE

# Once for each stack of the case. The build fails here if Python would import another torch than the planned one.
FROM ${BASE} AS stack
USER root
COPY stack/ /opt/repro/
RUN ["python3", "/opt/repro/scripts/finish.py"]

# `repro` itself. Its dependencies have an environment of their own, which the stack under test cannot see.
FROM stack AS runner
COPY runner/ /opt/repro/
RUN ["python3", "/opt/repro/scripts/finish.py"]
ENV PATH=/opt/repro/bin:/opt/repro/first-stack/bin:${PATH}
# As NGC's own images have them. pyxis mounts the driver only if they are set.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=${NVIDIA_DRIVER_CAPABILITIES:-compute,utility}
WORKDIR /work
ENTRYPOINT ["/opt/repro/bin/entrypoint"]
CMD []

FROM runner AS case
COPY case/ /opt/repro/
