# docs/guides/docker.md explains the arguments. From the repository's root:
#   P800: docker build -f docker/Dockerfile -t fleet-harness .
#   CPU:  docker build -f docker/Dockerfile -t fleet-harness:cpu \
#           --build-arg BASE=debian:bookworm-slim --build-arg EXTRAS=cpu,paddleformers .
ARG BASE=ccr-2vdh3abv-pub.cnc.bj.baidubce.com/device/paddle-xpu:ubuntu20-x86_64-gcc84-py310
FROM ${BASE}

ARG APT_MIRROR
ARG SYSTEM_PACKAGES=yes
RUN --mount=type=bind,source=docker,target=/tmp/docker sh /tmp/docker/install-system.sh

ARG EXTRAS=xpu,paddleformers,monitor
ARG PADDLE_XPU=paddlepaddle-xpu==3.3.0
ARG PADDLE_INDEX=https://www.paddlepaddle.org.cn/packages/stable/xpu-p800/
ARG PIP_INDEX_URL
ARG PIP_TRUSTED_HOST
ARG WHEELHOUSE
# Mounted, not copied: a wheelhouse would stay in the image as a layer.
RUN --mount=type=bind,target=/tmp/source sh /tmp/source/docker/install-harness.sh

ENV PATH=/opt/fleet-harness/bin:${PATH}
WORKDIR /workspace
ENTRYPOINT ["/opt/fleet-harness/bin/entrypoint"]
