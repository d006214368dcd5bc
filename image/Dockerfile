# The default dev image. Any Debian or Ubuntu image can be the base:
#   docker build --build-arg BASE=ubuntu:24.04 --build-arg PYTHON_PACKAGES=jupyterlab \
#     --build-arg EFA_VERSION= image/
# torch compiles extensions only with the major version of CUDA that it was built for, so change
# BASE and torch's pin together.
ARG BASE=nvidia/cuda:13.0.2-cudnn-devel-ubuntu24.04

# Every box runs its sshd and its start-up scripts from this, also in users' own images.
FROM debian:bookworm-slim AS toolkit
COPY toolkit.sh /
RUN /toolkit.sh

FROM ${BASE}
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bash-completion build-essential ca-certificates ccache cmake curl gdb git htop jq less \
        nano ninja-build openssh-client python3-dev python3-venv rsync sudo tmux unzip vim zsh \
    && rm -rf /var/lib/apt/lists/* \
    && touch /etc/skel/.zshrc

ARG EFA_VERSION=1.47.0
COPY efa.sh /tmp/
RUN if [ -n "${EFA_VERSION}" ]; then /tmp/efa.sh "${EFA_VERSION}"; fi && rm /tmp/efa.sh

# Owned by dev (1081), so that pip needs no sudo.
ARG PYTHON_PACKAGES="gpu-dev==0.7.16 jupyterlab==4.7.0 numpy==2.6.0 torch==2.12.1 uv==0.14.0"
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir ${PYTHON_PACKAGES} \
    && chown -R 1081:1081 /opt/venv
ENV PATH=/opt/venv/bin:${PATH}:/opt/amazon/efa/bin LANG=C.UTF-8

COPY --from=toolkit /opt/gpuslice /opt/gpuslice
